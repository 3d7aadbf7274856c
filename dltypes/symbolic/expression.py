"""Read dims and constraints from text.

The text is parsed as Python and walked against a list of allowed forms. It is never evaluated.
"""

from __future__ import annotations

import ast
import keyword
import re
import threading
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, TypeVar

from dltypes.errors import SpecError, excerpt
from dltypes.symbolic import constraint as logic
from dltypes.symbolic.constraint import Constraint
from dltypes.symbolic.dim import MAX_TEXT, Dim, from_terms, maximum, minimum, product, symbol, total

MAX_NESTING = 64
MAX_LIMITS = 10_000
_MAX_POWER = 16

_PARSING = threading.RLock()

T = TypeVar("T")

_COMPARISONS: dict[type[ast.cmpop], Callable[[Dim, Dim], Constraint]] = {
    ast.Eq: logic.equal,
    ast.NotEq: logic.unequal,
    ast.LtE: logic.at_most,
    ast.GtE: logic.at_least,
    ast.Lt: lambda left, right: logic.at_most(left, right - 1),
    ast.Gt: lambda left, right: logic.at_least(left, right + 1),
}


def is_symbol_name(text: str) -> bool:
    """Whether the text can stand for a size in a Python expression."""
    return (
        text.isidentifier()
        and not keyword.iskeyword(text)
        and text not in ("min", "max", "_", "null")
        and unicodedata.normalize("NFKC", text) == text
    )


def parse_python(text: str) -> ast.expr:
    # Before 3.11.8, CPython counts the depth of all threads' trees in one variable.
    with _PARSING:
        return ast.parse(text, mode="eval").body


def syntax_tree(text: str, max_length: int = MAX_TEXT) -> ast.expr:
    if len(text) > max_length:
        raise SpecError(f"it is longer than {max_length} characters")
    # Python would drop a comment silently, and warn about the other two.
    if re.search(r"[#\\]|\b\d[\w.]*?(?:and|or|if|in|is|not|for|else)", text):
        raise SpecError("it is not an expression")
    try:
        tree = parse_python(" ".join(text.split()))
    except (SyntaxError, ValueError) as error:
        if "too many nested" in str(error):
            raise _too_deep() from None
        hint = "write `==` to compare" if re.search(r"(?<![<>=!])=(?!=)", text) else ""
        hint = hint or ("write `2*n` for a product" if re.search(r"\b\d+[^\W\d]", text) else "")
        raise SpecError("it is not an expression", hint) from None
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    if _is_too_deep(tree) and _is_too_deep(tree := _regrouped(tree, 0)):
        raise _too_deep()
    return tree


def _is_too_deep(tree: ast.AST) -> bool:
    level = [tree]
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return bool(level)


def _regrouped(node: Any, depth: int) -> Any:
    """Python nests a sum or a product one level for each term. This groups them in halves."""
    if depth > MAX_NESTING:
        raise _too_deep()
    if isinstance(node, list):
        return [_regrouped(item, depth) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.Mult)):
        return type(node)(**{k: _regrouped(v, depth + 1) for k, v in ast.iter_fields(node)})
    kinds = (ast.Mult,) if isinstance(node.op, ast.Mult) else (ast.Add, ast.Sub)
    terms: list[ast.expr] = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, kinds):
        term = _regrouped(node.right, depth + 1)
        terms.append(ast.UnaryOp(ast.USub(), term) if isinstance(node.op, ast.Sub) else term)
        node = node.left
    return _in_halves([_regrouped(node, depth + 1), *reversed(terms)], kinds[0]())


def _in_halves(terms: list[ast.expr], op: ast.operator) -> ast.expr:
    if not (half := len(terms) // 2):
        return terms[0]
    return ast.BinOp(_in_halves(terms[:half], op), op, _in_halves(terms[half:], op))


def _too_deep() -> SpecError:
    return SpecError(f"it is nested more than {MAX_NESTING} levels deep")


def _power(base: Dim, exponent: Dim) -> Dim:
    if not isinstance(exponent, int) or not 0 <= exponent <= (64 if base == 2 else _MAX_POWER):
        raise SpecError(f"a power must be a number from 0 to {_MAX_POWER}")
    return product([base] * exponent)


class Grammar:
    """The dims and constraints that users write."""

    max_length = MAX_TEXT
    functions: ClassVar[Mapping[str, Callable[..., Dim]]] = {"min": minimum, "max": maximum}

    def parse_dim(self, text: str) -> Dim:
        return self._parse(text, self.dim, "dim")

    def parse_constraint(self, text: str) -> Constraint:
        return self._parse(text, self.constraint, "constraint")

    def _parse(self, text: str, read: Callable[[ast.expr], T], noun: str) -> T:
        try:
            return read(syntax_tree(text, self.max_length))
        except ZeroDivisionError:
            raise SpecError(f"bad {noun} `{excerpt(text)}`: it divides by zero") from None
        except SpecError as error:
            raise error.at(f"bad {noun} `{excerpt(text)}`") from None

    def dim(self, node: ast.expr) -> Dim:
        match node:
            case ast.Constant(value=int(value)) if not isinstance(value, bool):
                return from_terms({(): value})
            case ast.Name(id=name) if is_symbol_name(name):
                return symbol(name)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                return self.dim(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(op=ast.Div()):
                raise SpecError("`/` does not give an integer", "write `//`")
            case ast.BinOp(op=op, left=left, right=right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self.dim(left), self.dim(right))
            case ast.Call(func=ast.Name(id=name), args=[_, *_] as args, keywords=[]) if (
                name in self.functions
            ):
                try:
                    return self.functions[name](*map(self.dim, args))
                except TypeError:
                    raise SpecError(f"`{name}` does not take {len(args)} arguments") from None
        raise SpecError(
            f"`{excerpt(ast.unparse(node))}` is not a size",
            "use integers, names, + - * // %, min and max",
        )

    def constraint(self, node: ast.expr) -> Constraint:
        match node:
            case ast.Constant(value=bool(value)):
                return logic.TRUE if value else logic.FALSE
            case ast.BoolOp(op=op, values=values):
                word = logic.all_of if isinstance(op, ast.And) else logic.any_of
                return word(map(self.constraint, values))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return logic.negate(self.constraint(operand))
            case ast.Compare(
                ops=[ast.In()], comparators=[ast.List() | ast.Tuple() | ast.Set() as choices]
            ):
                size = self.dim(node.left)
                return logic.any_of(logic.equal(size, self.dim(item)) for item in choices.elts)
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(
                type(op) in _COMPARISONS for op in ops
            ):
                dims = [self.dim(operand) for operand in (left, *rest)]
                return logic.all_of(
                    _COMPARISONS[type(op)](a, b)
                    for op, a, b in zip(ops, dims, dims[1:], strict=False)
                )
        raise SpecError("it compares nothing", "write one such as `seq <= 512` or `h % 16 == 0`")


_ARITHMETIC: dict[type[ast.operator], Callable[[Dim, Dim], Dim]] = {
    ast.Add: lambda a, b: total((a, b)),
    ast.Sub: lambda a, b: total((a, -b)),
    ast.Mult: lambda a, b: product((a, b)),
    ast.FloorDiv: lambda a, b: a // b,
    ast.Mod: lambda a, b: a % b,
    ast.Pow: _power,
}

_FLOORS = ("floor", "math.floor", "FloorToInt")
_CEILINGS = ("ceiling", "ceil", "math.ceil", "CeilToInt")


class ExporterGrammar(Grammar):
    """Also the forms in which SymPy, torch and JAX print dims."""

    max_length = 16 * MAX_TEXT
    functions: ClassVar[Mapping[str, Callable[..., Dim]]] = {
        **dict.fromkeys(("min", "Min"), minimum),
        **dict.fromkeys(("max", "Max"), maximum),
        **dict.fromkeys(("floordiv", "FloorDiv", "CleanDiv"), _ARITHMETIC[ast.FloorDiv]),
        **dict.fromkeys(("mod", "Mod", "PythonMod"), _ARITHMETIC[ast.Mod]),
        **dict.fromkeys(("Pow", "PowByNatural"), _power),
        **dict.fromkeys(("Integer", "Identity"), lambda a: a),
        "Add": lambda *dims: total(dims),
        "Mul": lambda *dims: product(dims),
        "CeilDiv": lambda a, b: -(-a // b),
        "ModularIndexing": lambda a, b, c: a // b % c,
        "abs": lambda a: maximum(a, -a),
    }

    def dim(self, node: ast.expr) -> Dim:
        match node:
            case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))]) if (
                is_symbol_name(name)
            ):
                return symbol(name)
            case ast.Call(func=func, args=[arg]) if ast.unparse(func) in _FLOORS + _CEILINGS:
                top, bottom = self._fraction(arg)
                return top // bottom if ast.unparse(func) in _FLOORS else -(-top // bottom)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="torch"), attr=name), args=args) if (
                name in ("sym_min", "sym_max") and args
            ):
                return self.functions[name[4:]](*map(self.dim, args))
        return super().dim(node)

    def _fraction(self, node: ast.expr) -> tuple[Dim, Dim]:
        match node:
            case (
                ast.BinOp(op=ast.Div(), left=left, right=right)
                | ast.Call(func=ast.Name(id="IntTrueDiv"), args=[left, right])
            ):
                (a, b), (c, d) = self._fraction(left), self._fraction(right)
                return a * d, b * c
            case ast.BinOp(op=ast.Add() | ast.Sub() as op, left=left, right=right):
                (a, b), (c, d) = self._fraction(left), self._fraction(right)
                return _ARITHMETIC[type(op)](a * d, c * b), b * d
        return self.dim(node), 1


parse_dim = Grammar().parse_dim
parse_constraint = Grammar().parse_constraint


def parse_limits(texts: Collection[str]) -> tuple[Constraint, ...]:
    if len(texts) > MAX_LIMITS:
        raise SpecError(f"it states {len(texts):,} limits, and the limit is {MAX_LIMITS:,}")
    return logic.conjuncts(map(parse_constraint, texts))


def parse_exported_dim(text: str) -> Dim | None:
    """A dim as an exporter printed it, or None if it is outside integer arithmetic."""
    try:
        return ExporterGrammar().parse_dim(text)
    except SpecError:
        return None

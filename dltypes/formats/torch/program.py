"""The signature of a torch.export program, whether it is in a .pt2 file or in memory."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dltypes.core.ports import MAX_NESTING, Path, Ports, port_at
from dltypes.core.signature import (
    TRACED_MINIMUM,
    Provenance,
    Signature,
    name_by_position,
    symbols_in,
)
from dltypes.core.spec import TensorSpec
from dltypes.errors import SpecError, excerpt
from dltypes.symbolic.constraint import (
    Constraint,
    all_of,
    any_of,
    at_least,
    at_most,
    conjuncts,
    negate,
)
from dltypes.symbolic.dim import Dim, Expr, symbol
from dltypes.symbolic.expression import ExporterGrammar, parse_exported_dim
from dltypes.symbolic.solve import simplify

# torch writes "no upper limit" as a number near 2**63, or half of it for a doubled dim.
UNBOUNDED = 1 << 53

_RELATIONS: dict[str, ast.cmpop] = {
    "Equality": ast.Eq(),
    "Unequality": ast.NotEq(),
    "LessThan": ast.LtE(),
    "StrictLessThan": ast.Lt(),
    "GreaterThan": ast.GtE(),
    "StrictGreaterThan": ast.Gt(),
}


@dataclass(frozen=True)
class Tree:
    """A pytree's shape. A leaf has no `children`, and an empty container has an empty list."""

    children: Sequence[Tree] | None = None
    context: Any = None

    def paths(self, path: Path = ()) -> Iterator[Path]:
        if len(path) > MAX_NESTING:
            raise SpecError(f"its arguments are nested more than {MAX_NESTING} levels deep")
        if self.children is None:
            yield path
        for key, child in zip(self._keys(), self.children or (), strict=True):
            yield from child.paths((*path, key))

    def _keys(self) -> Sequence[str | int]:
        count = len(self.children or ())
        # Dicts and model outputs keep their keys as the context; dataclasses, as its first item.
        nested = self.context[:2] if isinstance(self.context, list) else []
        for keys in (self.context, *nested):
            plain = isinstance(keys, list) and all(isinstance(key, str | int) for key in keys)
            if plain and len(keys) == count:
                return list(keys)
        return range(count)


@dataclass(frozen=True)
class Leaf:
    """One argument or result: its node's name and its spec, or else the constant that it is."""

    node: str | None
    spec: TensorSpec | None
    constant: object = None


@dataclass(frozen=True)
class Program:
    in_tree: Tree
    out_tree: Tree
    argument_names: Sequence[str]
    inputs: Sequence[Leaf]
    outputs: Sequence[Leaf]
    # By expression, as SymPy prints it.
    ranges: Mapping[str, tuple[int | None, int | None]]
    guards: Sequence[str]
    assertions: Sequence[str]
    parameters: Ports
    tied: frozenset[str] = field(default=frozenset())


def input_paths(in_tree: Tree, argument_names: Sequence[str]) -> list[Path]:
    """The tree is `(args, kwargs)`; a positional argument takes the name of its parameter."""
    return [
        (argument_names[key], *rest)
        if group == 0 and isinstance(key, int) and key < len(argument_names)
        else (key, *rest)
        for group, key, *rest in in_tree.paths()
    ]


def signature_of(program: Program, name: str | None = None) -> Signature:
    paths = input_paths(program.in_tree, program.argument_names)
    arguments = list(zip(paths, program.inputs, strict=True))
    inputs = _ports(arguments, "input")
    outputs = _ports(zip(program.out_tree.paths(), program.outputs, strict=True), "output")
    symbols = {*symbols_in(inputs), *symbols_in(outputs)}
    enforced, assumed = _range_limits(program.ranges, inputs)
    grammar = _GuardGrammar(arguments)
    unread = []
    for text in (*program.guards, *program.assertions):
        try:
            enforced.append(grammar.parse_constraint(text))
        except SpecError:
            if ".size()" in text or any(f"'{name}'" in text for name in symbols_in(inputs)):
                unread.append(excerpt(text, 200))
    positive = [at_least(symbol(name), 1) for name in symbols_in(inputs)]
    kept = simplify((part for part in conjuncts(enforced) if part.symbols <= symbols), positive)
    fixed = {".".join(map(str, p)): repr(leaf.constant) for p, leaf in arguments if not leaf.spec}
    signature = Signature(
        inputs,
        outputs,
        program.parameters,
        kept,
        simplify([*assumed, *positive], kept),
        format="pt2",
        name=name,
        notes=tuple(f"the argument `{name}` is fixed to {excerpt(v)}" for name, v in fixed.items()),
        provenance=Provenance(
            tied=program.tied,
            derived=True,
            skipped_small_sizes=True,
            fixed=fixed,
            unread_limits=tuple(unread),
        ),
    )
    return name_by_position(signature, {name: name for name in symbols})


def _ports(leaves: Iterable[tuple[Path, Leaf]], stem: str) -> Ports:
    return Ports(port_at(path, leaf.spec, stem, leaf.node) for path, leaf in leaves if leaf.spec)


def _range_limits(
    ranges: Mapping[str, tuple[int | None, int | None]], inputs: Ports
) -> tuple[list[Constraint], list[Constraint]]:
    """The limits that torch checks on a call, and those that it only assumed."""
    enforced: list[Constraint] = []
    assumed: list[Constraint] = []
    input_symbols = set(symbols_in(inputs))
    for text, (low, high) in ranges.items():
        dim = parse_exported_dim(text)
        if not isinstance(dim, Expr):
            continue
        if high is not None and high < UNBOUNDED:
            enforced.append(at_most(dim, high))
        if low is not None and low > 0:
            # torch checks no minimum up to the one that its tracer assumes.
            unchecked = low <= TRACED_MINIMUM and dim.symbols <= input_symbols
            (assumed if unchecked else enforced).append(at_least(dim, low))
    return enforced, assumed


class _GuardGrammar(ExporterGrammar):
    """Guards such as `L['x'].size()[1] % 2 == 0`, and SymPy's form of asserted conditions."""

    def __init__(self, arguments: Sequence[tuple[Path, Leaf]]) -> None:
        self.specs: dict[Path, TensorSpec] = {}
        for index, (path, leaf) in enumerate(arguments):
            if leaf.spec:
                self.specs[path] = self.specs["flat_args", index] = leaf.spec

    def dim(self, node: ast.expr) -> Dim:
        match node:
            case ast.Subscript(
                value=ast.Call(func=ast.Attribute(value=source, attr="size"), args=[]),
                slice=ast.Constant(value=int(axis)),
            ):
                size = dict(enumerate(self._spec(_source_path(source)).shape or ())).get(axis)
                if isinstance(size, int | Expr):
                    return size
        return super().dim(node)

    def constraint(self, node: ast.expr) -> Constraint:
        match node:
            case ast.Call(func=ast.Name(id=name), args=[left, right]) if name in _RELATIONS:
                return super().constraint(ast.Compare(left, [_RELATIONS[name]], [right]))
            case ast.Call(func=ast.Name(id="And" | "Or" as name), args=args):
                return (all_of if name == "And" else any_of)(map(self.constraint, args))
            case ast.Call(func=ast.Name(id="Not"), args=[arg]):
                return negate(self.constraint(arg))
        return super().constraint(node)

    def _spec(self, path: Path) -> TensorSpec:
        # A guard may reach an argument through `*args` or `**kwargs`.
        for candidate in (path, ("_".join(map(str, path[:2])), *path[2:]), path[1:]):
            if candidate in self.specs:
                return self.specs[candidate]
        raise SpecError("it is about no input")


def _source_path(node: ast.expr) -> Path:
    match node:
        case ast.Name(id="L"):
            return ()
        case ast.Subscript(value=parent, slice=ast.Constant(value=str(key) | int(key))):
            return (*_source_path(parent), key)
        case ast.Attribute(value=parent, attr=attribute):
            return (*_source_path(parent), attribute)
    raise SpecError("it is about no input")

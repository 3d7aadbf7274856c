"""Symbolic dims: integer polynomials over symbols and `//`, `%`, `min` and `max`.

Every operation returns a normal form, and a plain `int` where no symbol is left. A rewrite here
must hold for all integers at which the expression is defined, so none depends on a range; what
does is the solver's job. `//` and `%` round as Python's do.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from dltypes.errors import SpecError

MAX_TEXT = 4096
MAX_TERM_PRODUCTS = 4096
MAX_COEFFICIENT_BITS = 512

Operator = Literal["//", "%", "min", "max"]


@dataclass(frozen=True)
class Call:
    """An operation that polynomials cannot express. To them it is one more variable."""

    text: str
    op: Operator = field(compare=False)
    args: tuple[Dim, ...] = field(compare=False)

    def __str__(self) -> str:
        return self.text


Atom: TypeAlias = "str | Call"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "Mapping[Monomial, int]"


@dataclass(frozen=True, repr=False)
class Expr:
    """A dim that depends on at least one symbol. Its text is a Python expression."""

    text: str
    terms: Terms = field(compare=False)
    symbols: frozenset[str] = field(compare=False)

    @property
    def symbol(self) -> str | None:
        """The name, if this is a bare symbol."""
        return self.text if self.text in self.symbols else None

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        if missing := self.symbols - sizes.keys():
            raise SpecError(f"`{self}` needs a size for {', '.join(sorted(missing))}")
        return evaluate(self, sizes)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Dim) -> Dim:
        return total((self, other))

    def __radd__(self, other: int) -> Dim:
        return total((self, other))

    def __sub__(self, other: Dim) -> Dim:
        return total((self, -other))

    def __rsub__(self, other: int) -> Dim:
        return total((-self, other))

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    def __rmul__(self, other: int) -> Dim:
        return _multiply(self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return _modulo(self, other)

    def __rmod__(self, other: int) -> Dim:
        return _modulo(other, self)


Dim: TypeAlias = int | Expr


def symbol(name: str) -> Expr:
    return Expr(name, {(name,): 1}, frozenset((name,)))


def terms_of(dim: Dim) -> Terms:
    if isinstance(dim, Expr):
        return dim.terms
    return {(): operator.index(dim)} if dim else {}


def symbols_of(dim: object) -> frozenset[str]:
    return dim.symbols if isinstance(dim, Expr) else frozenset()


def calls_in(dim: Dim) -> Iterator[Call]:
    """Every `//`, `%`, `min` and `max` in the dim, innermost first."""
    for monomial in terms_of(dim):
        for atom in monomial:
            if isinstance(atom, Call):
                for arg in atom.args:
                    yield from calls_in(arg)
                yield atom


def from_terms(terms: Terms) -> Dim:
    kept = {monomial: terms[monomial] for monomial in sorted(terms, key=_order) if terms[monomial]}
    if any(value.bit_length() > MAX_COEFFICIENT_BITS for value in kept.values()):
        raise SpecError("a number in the expression is too large")
    if not any(kept):
        return kept.get((), 0)
    text = _polynomial_text(kept)
    if len(text) > MAX_TEXT:
        raise _too_large()
    names: set[str] = set()
    for monomial in kept:
        for atom in monomial:
            if isinstance(atom, str):
                names.add(atom)
            else:
                names.update(*map(symbols_of, atom.args))
    return Expr(text, kept, frozenset(names))


def total(dims: Iterable[Dim]) -> Dim:
    summed: Counter[Monomial] = Counter()
    for dim in dims:
        summed.update(terms_of(dim))
    return from_terms(summed)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = _multiply(result, dim)
    return result


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", dims)


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of the dim. Raises ZeroDivisionError where Python would."""
    if isinstance(dim, int):
        return dim
    result = 0
    for monomial, value in dim.terms.items():
        for atom in monomial:
            if isinstance(atom, str):
                value *= sizes[atom]
            else:
                value *= _ON_INTEGERS[atom.op](*(evaluate(arg, sizes) for arg in atom.args))
        result += value
    return result


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace symbols, all at once."""
    if not any(name in values for name in symbols_of(dim)):
        return dim

    def replace(atom: Atom) -> Dim:
        if isinstance(atom, str):
            return values[atom] if atom in values else symbol(atom)
        return _ON_DIMS[atom.op](*(substitute(arg, values) for arg in atom.args))

    return map_atoms(dim, replace)


def map_atoms(dim: Dim, replace: Callable[[Atom], Dim]) -> Dim:
    return total(
        product((value, *map(replace, monomial))) for monomial, value in terms_of(dim).items()
    )


def split_linear(dim: Dim, name: str) -> tuple[int, Dim] | None:
    """`(c, rest)` where the dim is `c*name + rest` and `rest` is free of the symbol."""
    coefficient = terms_of(dim).get((name,), 0)
    rest = dim - coefficient * symbol(name)
    return (coefficient, rest) if coefficient and name not in symbols_of(rest) else None


def _too_large() -> SpecError:
    return SpecError(f"the expression is too large: over {MAX_TEXT} characters when multiplied out")


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    # Graded lexicographic order, which exact division relies on.
    return -len(monomial), [str(atom) for atom in monomial]


def _multiply(left: Dim, right: Dim) -> Dim:
    left_terms, right_terms = terms_of(left), terms_of(right)
    if len(left_terms) * len(right_terms) > MAX_TERM_PRODUCTS:
        raise _too_large()
    result: Counter[Monomial] = Counter()
    for first, a in left_terms.items():
        for second, b in right_terms.items():
            result[tuple(sorted(first + second, key=str))] += a * b
    return from_terms(result)


def _floor_divide(numerator: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Expr):
        quotient = _exact_quotient(numerator, divisor)
        if quotient is not None:
            return quotient
        _, numerator, divisor = _cancel(numerator, divisor)
        return numerator // divisor if isinstance(divisor, int) else _call("//", numerator, divisor)
    if divisor < 0:
        return -numerator // -divisor
    whole, rest = _split_multiples(numerator, divisor)
    if isinstance(rest, int):
        return whole
    if all(value < 0 for monomial, value in rest.terms.items() if monomial):
        return whole - (divisor - 1 - rest) // divisor  # So `-(-n//2)` is `(n + 1)//2`.
    common = math.gcd(divisor, *(value for monomial, value in rest.terms.items() if monomial))
    if common > 1:
        return whole + _scale_down(rest, common) // (divisor // common)
    for monomial, value in rest.terms.items():
        match monomial:
            case (Call(op="//", args=(inner, int(step))),) if value == 1:
                others = rest - from_terms({monomial: 1})
                return whole + (inner + others * step) // (step * divisor)
    return whole + _call("//", rest, divisor)


def _modulo(numerator: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Expr):
        if _exact_quotient(numerator, divisor) is not None:
            return 0
        factor, numerator, divisor = _cancel(numerator, divisor)
        if isinstance(divisor, int):
            return factor * (numerator % divisor)
        return factor * _call("%", numerator, divisor)
    if divisor < 0:
        return -(-numerator % -divisor)
    _, rest = _split_multiples(numerator, divisor)
    if isinstance(rest, int):
        return rest
    common = math.gcd(divisor, *(value for monomial, value in rest.terms.items() if monomial))
    if common > 1:
        reduced = _scale_down(rest, common) % (divisor // common)
        return common * reduced + rest.terms.get((), 0) % common
    return _call("%", rest, divisor)


def _split_multiples(dim: Dim, divisor: int) -> tuple[Dim, Dim]:
    """`(whole, rest)` with `dim == whole*divisor + rest`, and rest's constant below it."""
    if divisor == 0:
        raise ZeroDivisionError("a dim is divided by zero")
    terms = terms_of(dim)
    whole = from_terms({m: v // divisor for m, v in terms.items() if not m or v % divisor == 0})
    return whole, dim - whole * divisor


def _scale_down(dim: Dim, divisor: int) -> Dim:
    return from_terms({monomial: value // divisor for monomial, value in terms_of(dim).items()})


def _without(monomial: Monomial, factors: Counter[Atom]) -> Monomial:
    return tuple((Counter(monomial) - factors).elements())


def _cancel(numerator: Dim, divisor: Expr) -> tuple[Dim, Dim, Dim]:
    """The factor that all terms of both share, and both without it."""
    both = [*terms_of(numerator).items(), *divisor.terms.items()]
    common = math.gcd(*(value for _, value in both))
    shared = Counter(both[0][0])
    for monomial, _ in both:
        shared &= Counter(monomial)

    def reduced(dim: Dim) -> Dim:
        return from_terms({_without(m, shared): v // common for m, v in terms_of(dim).items()})

    return from_terms({tuple(shared.elements()): common}), reduced(numerator), reduced(divisor)


def _exact_quotient(numerator: Dim, divisor: Expr) -> Dim | None:
    lead, lead_value = next(iter(divisor.terms.items()))
    quotient: Dim = 0
    for _ in range(4 * len(terms_of(numerator)) + 1):
        if numerator == 0:
            return quotient
        monomial, value = next(iter(terms_of(numerator).items()))
        if value % lead_value or not Counter(lead) <= Counter(monomial):
            break
        step = from_terms({_without(monomial, Counter(lead)): value // lead_value})
        quotient, numerator = quotient + step, numerator - step * divisor
    return None


def _extreme(op: Literal["min", "max"], dims: Iterable[Dim]) -> Dim:
    # Of arguments that differ by a constant, only one can ever win.
    offsets: dict[Dim, int] = {}
    for dim in dims:
        match list(terms_of(dim).items()):
            case [((Call(op=inner_op, args=nested),), 1)] if inner_op == op:
                candidates = nested
            case [((Call(op=inner_op, args=nested),), 1), ((), shift)] if inner_op == op:
                candidates = tuple(arg + shift for arg in nested)
            case _:
                candidates = (dim,)
        for candidate in candidates:
            offset = terms_of(candidate).get((), 0)
            base = candidate - offset
            offsets[base] = _ON_INTEGERS[op](offset, offsets.get(base, offset))
    args = sorted(
        (base + offset for base, offset in offsets.items()),
        key=lambda arg: (isinstance(arg, int), str(arg)),
    )
    return args[0] if len(args) == 1 else _call(op, *args)


def _call(op: Operator, *args: Dim) -> Dim:
    if op in ("min", "max"):
        text = f"{op}({', '.join(map(str, args))})"
    else:
        text = ("//" if op == "//" else " % ").join(map(_operand_text, args))
    return from_terms({(Call(text, op, args),): 1})


def _operand_text(dim: Dim) -> str:
    match list(terms_of(dim).items()):
        case [((str() | Call(op="min" | "max"),), 1)]:
            return str(dim)
    return str(dim) if isinstance(dim, int) and dim >= 0 else f"({dim})"


def _polynomial_text(terms: Terms) -> str:
    text = ""
    for monomial, value in sorted(terms.items(), key=lambda term: term[1] < 0):
        alone = len(monomial) == 1 and (value == 1 or (value == -1 and text))
        factors = [
            f"({atom})" if isinstance(atom, Call) and atom.op in ("//", "%") and not alone else atom
            for atom in monomial
        ]
        shown = [abs(value), *factors] if abs(value) != 1 or not factors else factors
        sign = (" - " if value < 0 else " + ") if text else ("-" if value < 0 else "")
        text += sign + "*".join(map(str, shown))
    return text


_ON_INTEGERS: dict[str, Callable[..., int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
_ON_DIMS: dict[str, Callable[..., Dim]] = {**_ON_INTEGERS, "min": minimum, "max": maximum}

"""Restate a constraint as a person would: `h % 16 == 0` for `16*((h + 15)//16) == h`.

Shorter forms are guessed, and one is used only once the solver has proved it equivalent.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache

from dltypes.errors import SpecError
from dltypes.symbolic.constraint import (
    FALSE,
    TRUE,
    Comparison,
    Constraint,
    Junction,
    all_of,
    any_of,
    at_least,
    at_most,
    bounds,
    compare,
    comparisons_in,
    equal,
    join,
    map_comparisons,
    negate,
    simple_bound,
    substituted,
)
from dltypes.symbolic.dim import (
    Atom,
    Call,
    Dim,
    calls_in,
    evaluate,
    from_terms,
    map_atoms,
    maximum,
    symbol,
    symbols_of,
)
from dltypes.symbolic.linear import Budget, OutOfBudget
from dltypes.symbolic.solve import counterexample, prove

_STEPS = 6000
_MAX_PERIOD = 256
_MAX_RANGES = 4
_MAX_GUESSES = 40
_MAX_MERGED = 8
_LARGE = 1 << 20
# Each guess costs two proofs, which seldom succeed over more symbols than this.
_MAX_SYMBOLS = 5


def implies(given: Sequence[Constraint], claim: Constraint) -> bool:
    """The givens before the last must be possible."""
    try:
        either = any_of([claim, negate(given[-1])]) if given else claim
        return counterexample(either, given[:-1], Budget(_STEPS)) is None
    except (OutOfBudget, SpecError):
        return False


@lru_cache(maxsize=1024)
def simplest(constraint: Constraint, given: tuple[Constraint, ...]) -> Constraint:
    """A constraint that holds at the same sizes, among those that meet the givens."""
    if not 0 < len(constraint.symbols) <= _MAX_SYMBOLS or simple_bound(constraint):
        return constraint
    if len(constraint.symbols) == 1 and (found := _of_one_symbol(constraint, given)):
        return found
    if isinstance(constraint, Junction):
        parts = [simplest(part, given) for part in constraint.parts]
        constraint = _pruned(join(constraint.word, parts), given)
    elif (plain := _unclamped(constraint, given)) != constraint:
        return plain
    guesses = sorted(set(_guesses(constraint, given)), key=lambda guess: (_cost(guess), str(guess)))
    for guess in guesses[:_MAX_GUESSES]:
        if _cost(guess) < _cost(constraint) and _is_same(guess, constraint, given):
            return simplest(guess, given)
    return constraint


def _cost(constraint: Constraint) -> int:
    calls = sum(1 for part in comparisons_in(constraint) for _ in calls_in(part.expr))
    return len(str(constraint)) + 10 * calls


def _is_same(a: Constraint, b: Constraint, given: Sequence[Constraint]) -> bool:
    return implies([*given, a], b) and implies([*given, b], a)


def _pruned(constraint: Constraint, given: Sequence[Constraint]) -> Constraint:
    if isinstance(constraint, Comparison):
        return constraint
    parts = list(constraint.parts)
    for part in sorted(parts, key=_cost, reverse=True):
        rest = join(constraint.word, (other for other in parts if other != part))
        premise, conclusion = (rest, part) if constraint.word == "and" else (part, rest)
        if implies([*given, premise], conclusion):
            parts.remove(part)
    return join(constraint.word, parts)


def _guesses(constraint: Constraint, given: tuple[Constraint, ...]) -> Iterator[Constraint]:
    yield FALSE
    yield map_comparisons(constraint, _without_common_factor)
    if isinstance(constraint, Junction) and constraint.word == "and":
        yield _merged(constraint.parts, given)
    calls = dict.fromkeys(c for part in comparisons_in(constraint) for c in calls_in(part.expr))
    for call in itertools.islice(calls, 8):
        if call.op in ("min", "max"):
            for a, b in itertools.permutations(call.args, 2):
                chosen = _replaced(constraint, call, a)
                wins = at_most(a, b) if call.op == "min" else at_least(a, b)
                yield from (chosen, wins, all_of([chosen, wins]), equal(a, b))
        else:
            yield equal(call.args[0] % call.args[1], 0)
    if len(constraint.symbols) > 1:
        # It may be several limits in one, on a symbol each.
        point = prove(negate(constraint), given, _STEPS).witness
        if point:
            names = sorted(constraint.symbols)
            others = ({n: point[n] for n in names if n != name} for name in names)
            yield all_of(simplest(substituted(constraint, fixed), given) for fixed in others)


def _merged(parts: Sequence[Constraint], given: Sequence[Constraint]) -> Constraint:
    """What a graph needs on both sides of a condition, it needs outright."""
    kept = list(parts)
    for a, b in itertools.combinations(parts[:_MAX_MERGED], 2):
        if isinstance(a, Junction) and isinstance(b, Junction) and a in kept and b in kept:
            shared = any_of(choice for choice in a.parts if choice in b.parts)
            if shared != FALSE and implies([*given, all_of([a, b])], shared):
                kept[kept.index(a)] = shared
                kept.remove(b)
    return all_of(kept)


def _when_large(atom: Atom) -> Dim:
    """With each `min` and `max` as large sizes decide it."""
    if isinstance(atom, str):
        return symbol(atom)
    first, *rest = args = [map_atoms(arg, _when_large) for arg in atom.args]
    if atom.op in ("//", "%"):
        return first // rest[0] if atom.op == "//" else first % rest[0]
    pick = min if atom.op == "min" else max
    return pick(args, key=lambda arg: evaluate(arg, dict.fromkeys(symbols_of(arg), _LARGE)))


def _unclamped(limit: Comparison, given: tuple[Constraint, ...]) -> Constraint:
    """For a limit on a product, as on the features after a pool, which no solver decides whole.

    A factor is 0 or at least 1, and in the second case it often has a form with no clamp.
    """
    match [monomial for monomial in limit.expr.terms if monomial]:
        case [factors] if len(factors) > 1:
            calls = [x for x in factors if isinstance(x, Call) and _has_clamp(x)]
        case _:
            return limit
    for call in calls:
        factor = from_terms({(call,): 1})
        if len(symbols_of(factor)) > 1 or not implies([*given, TRUE], at_least(factor, 0)):
            continue
        is_filled, plain = simplest(at_least(factor, 1), given), _when_large(call)
        for form in (plain, maximum(plain, 1)):
            if len(str(form)) < len(call.text) and implies(
                [*given, is_filled], equal(factor, form)
            ):
                rest = simplest(_replaced(limit, call, form), given)
                if _replaced(limit, call, 0) == TRUE:
                    return any_of([rest, simplest(negate(is_filled), given)])
                return all_of([rest] if implies([*given, TRUE], is_filled) else [is_filled, rest])
    return limit


def _has_clamp(call: Call) -> bool:
    inner = [call, *(each for arg in call.args for each in calls_in(arg))]
    divisors = (each.args[1] for each in inner if each.op in ("//", "%"))
    return any(each.op in ("min", "max") for each in inner) and not any(map(symbols_of, divisors))


def _replaced(constraint: Constraint, call: Call, dim: Dim) -> Constraint:
    def rewrite(atom: Atom) -> Dim:
        return dim if atom == call else from_terms({(atom,): 1})

    return map_comparisons(constraint, lambda c: compare(map_atoms(c.expr, rewrite), c.relation))


def _without_common_factor(comparison: Comparison) -> Constraint:
    expr: Dim = comparison.expr
    for name in comparison.symbols:
        if all(name in monomial for monomial in comparison.expr.terms):
            expr //= symbol(name)
    return compare(expr, comparison.relation)


def _of_one_symbol(constraint: Constraint, given: tuple[Constraint, ...]) -> Constraint | None:
    """A few ranges. In the last, the sizes that work may repeat with some period."""
    (name,) = constraint.symbols
    n = symbol(name)
    stated = [part for part in given if part.symbols == {name}]
    # A stack of layers raises the minimum many times, and only the tightest counts.
    low, high = bounds(stated).get(name, (None, None))
    ends = [at_least(n, low or 0), TRUE if high is None else at_most(n, high)]
    own = all_of([*ends, *(part for part in stated if not simple_bound(part))])
    ranges: list[Constraint] = []
    start = 0
    for _ in range(_MAX_RANGES + 1):
        first = prove(negate(constraint), [own, at_least(n, start)], _STEPS)
        if first.status != "refuted":
            return any_of(ranges) if first.status == "proved" else None
        start = first.witness[name]
        window = range(start, start + 3 * _MAX_PERIOD + 1)
        works = {k: constraint.holds({name: k}) for k in window if own.holds({name: k})}
        for pattern in (*_period(n, works), TRUE):
            beyond = prove(constraint, [own, pattern, at_least(n, start)], _STEPS)
            last = _last_before(beyond.witness.get(name), name, pattern, start)
            run = [pattern, at_least(n, start), *([] if last is None else [at_most(n, last)])]
            found = equal(n, start) if last == start else _pruned(all_of(run), [own])
            if _is_same(guess := any_of([*ranges, found]), constraint, [own]):
                return _with_exceptions(guess, name, pattern, (start, last), own)
        if last is None:
            return None
        ranges.append(found)
        start = last + 1
    return None


def _with_exceptions(
    found: Constraint, name: str, pattern: Constraint, run: tuple[int, int | None], own: Constraint
) -> Constraint:
    """`n == 1 or n % 2 == 0`, where the last run's pattern also holds before its start."""
    (start, last), n = run, symbol(name)
    if pattern == TRUE or start > _MAX_PERIOD:
        return found
    earlier = ({name: size} for size in range(start) if own.holds({name: size}))
    odd = [sizes for sizes in earlier if found.holds(sizes) != pattern.holds(sizes)]
    if len(odd) > _MAX_RANGES or not all(map(found.holds, odd)):
        return found
    regular = all_of([pattern, TRUE if last is None else at_most(n, last)])
    return min(found, any_of([*(equal(n, sizes[name]) for sizes in odd), regular]), key=_cost)


def _last_before(end: int | None, name: str, pattern: Constraint, start: int) -> int | None:
    if end is None:
        return None
    earlier = range(end - 1, max(end - _MAX_PERIOD - 1, start), -1)
    return next((size for size in earlier if pattern.holds({name: size})), start)


def _period(n: Dim, works: dict[int, bool]) -> Iterator[Constraint]:
    """The shortest, if the sizes up to the last that works show it more than twice."""
    last = max((size for size, ok in works.items() if ok), default=0)
    seen = {size: ok for size, ok in works.items() if size <= last}
    for period in range(2, min(_MAX_PERIOD, (last - min(seen, default=0)) // 2) + 1):
        by_rest: dict[int, bool] = {}
        if all(by_rest.setdefault(size % period, ok) == ok for size, ok in seen.items()):
            good = sorted(rest for rest, ok in by_rest.items() if ok)
            runs = [[r for _, r in run] for _, run in itertools.groupby(enumerate(good), _offset)]
            if len(good) < len(by_rest) and len(runs) <= 3:
                yield any_of(_within(n % period, run[0], run[-1], period) for run in runs)
            return


def _within(rest: Dim, low: int, high: int, period: int) -> Constraint:
    if low == high:
        return equal(rest, low)
    lower = [at_least(rest, low)] if low > 0 else []
    return all_of([*lower, at_most(rest, high)] if high < period - 1 else lower)


def _offset(pair: tuple[int, int]) -> int:
    return pair[1] - pair[0]

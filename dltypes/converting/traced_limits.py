"""Drop the limits that torch's tracer made up.

It rules out sizes at which some inner dim is 0 or 1 (`h//4 != 1`, `past + seq >= 3`). The module
itself takes them, so each such limit gives way as far as the graph is right there too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse

from dltypes.core.signature import Signature, input_domain, limits_on_inputs
from dltypes.core.sizes import nearest_sizes
from dltypes.inference.facts import Allowance, Facts
from dltypes.protocols import Tracing
from dltypes.symbolic.constraint import (
    Comparison,
    Constraint,
    all_of,
    at_least,
    equal,
    negate,
    simple_bound,
    unequal,
)
from dltypes.symbolic.dim import evaluate, symbol
from dltypes.symbolic.solve import is_impossible, smallest_sizes

_MAX_LIMITS, _FEW, _LOPSIDED = 32, 6, 512


def without_tautologies(signature: Signature) -> Signature:
    """The tracer also keeps claims about strides, such as `min(3*n, n) == n`, that always hold."""
    bounded = replace(signature, constraints=tuple(filter(simple_bound, signature.constraints)))
    facts = Facts(signature.symbols, input_domain(bounded, with_assumed=False), Allowance())

    def holds(limit: Constraint) -> bool:
        if isinstance(limit, Comparison):
            claim = {"==": equal, "!=": unequal, ">=": at_least}[limit.relation]
            return facts.holds(claim(facts.simplified(limit.expr), 0))
        return (any if limit.word == "or" else all)(map(holds, limit.parts))

    def is_needless(limit: Constraint) -> bool:
        return not simple_bound(limit) and limit.symbols <= facts.inputs and holds(limit)

    return replace(
        signature,
        constraints=tuple(filterfalse(is_needless, signature.constraints)),
        assumed=tuple(filterfalse(is_needless, signature.assumed)),
    )


def doubtful_limits(signature: Signature, tracing: Tracing) -> list[Constraint]:
    """Those that rule out small sizes. Beyond an upper limit, the module takes a path that was not
    traced, and a few runs cannot show that it is the same."""
    stated = (*tracing.require, *(tracing.declared.constraints if tracing.declared else ()))
    traced = [c for c in limits_on_inputs(signature, signature.constraints) if c not in stated]
    return [limit for limit in traced if _is_doubtful(limit, tracing)][:_MAX_LIMITS]


def _is_doubtful(limit: Constraint, tracing: Tracing) -> bool:
    if not isinstance(limit, Comparison):
        return any(_is_doubtful(part, tracing) for part in limit.parts)
    if limit.relation != ">=":
        return limit.relation == "!="
    if (simple_bound(limit) or ())[1:] == (0, None):  # It only lets a dim be empty.
        return False
    # With `dynamic_shapes`, a minimum may be the caller's own.
    is_callers = tracing.dynamic_shapes is not None and simple_bound(limit) is not None
    return not is_callers and all(n > 0 for term, n in limit.expr.terms.items() if term)


def without_needless_limits(
    signature: Signature, tracing: Tracing, agrees_at: Callable[[Mapping[str, int]], bool]
) -> Signature:
    undecided = doubtful_limits(signature, tracing)
    kept = [limit for limit in signature.constraints if limit not in undecided]
    small = dict.fromkeys(signature.symbols, 2)

    def sizes_where(condition: Constraint) -> Mapping[str, int] | None:
        """Within as many of the undecided limits as can be, so that a failure has one cause."""
        domain = input_domain(replace(signature, constraints=tuple(kept)), with_assumed=False)
        found = nearest_sizes(small, domain := [*domain, condition])
        if found and max(found.values()) > _LOPSIDED and len(condition.symbols) > 1:
            # `h*w == 1369` holds at 1 and 1369, but a picture of 37 by 37 is what can be run.
            sides = sorted(condition.symbols)
            side = round(math.prod(found[name] for name in sides) ** (1 / len(sides)))
            even = dict.fromkeys(small, 1) | dict.fromkeys(sides, side)
            found = min(found, nearest_sizes(even, domain) or found, key=lambda s: max(s.values()))
        for other in undecided if found else ():
            if within := nearest_sizes(found or small, [*domain, other]):
                found, domain = within, [*domain, other]
        return found

    def works_where(condition: Constraint) -> bool:
        sizes = sizes_where(condition)
        return sizes is not None and agrees_at(sizes)

    while undecided:
        limit = undecided.pop(0)
        domain = input_domain(replace(signature, constraints=tuple(kept)), with_assumed=False)
        if is_impossible([*domain, negate(limit)]):
            continue
        if isinstance(limit, Comparison) and limit.relation == ">=":
            kept += _lowered(limit, domain, works_where)
        elif not works_where(negate(limit)):
            kept.append(limit)
    relaxed = replace(signature, constraints=tuple(kept))
    # Each gave way alone, so the sizes at which they all do are tried too.
    lowest = nearest_sizes(dict.fromkeys(small, 0), input_domain(relaxed, with_assumed=False))
    if relaxed != signature and lowest and not agrees_at(lowest):
        there = all_of(equal(symbol(name), size) for name, size in lowest.items())
        kept.append(negate(there))
        relaxed = replace(signature, constraints=tuple(kept))
    # What was only assumed is recorded unless a run shows it needless.
    for limit in limits_on_inputs(relaxed, relaxed.assumed)[:_MAX_LIMITS]:
        if _is_doubtful(limit, Tracing()):
            works_where(negate(limit))
    return relaxed


def _lowered(
    limit: Comparison, domain: Sequence[Constraint], works_where: Callable[[Constraint], bool]
) -> list[Constraint]:
    """Lower a limit as far as the graph is right: step by step if it is near, or by bisection."""
    least = smallest_sizes(domain) or {}
    most = -evaluate(limit.expr, least) if least.keys() >= limit.symbols else 1

    def works(short: int) -> bool:
        there = equal(limit.expr, -short)
        return is_impossible([*domain, there]) or works_where(there)

    good, bad = 0, most + 1
    for short in range(1, most + 1) if most <= _FEW else (1, most // 2, most):
        if not works(short):
            bad = short
            break
        good = short
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if works(middle) else (good, middle)
    lowered = at_least(limit.expr, -good)
    return [] if is_impossible([*domain, negate(lowered)]) else [lowered]

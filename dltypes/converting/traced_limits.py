"""Drop the limits that torch's tracer made up.

It rules out sizes at which some inner dim is 0 or 1 (`h//4 != 1`, `past + seq >= 3`). The module
itself takes them, so each such limit gives way as far as the graph is right there too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from dltypes.core.constraint import (
    Comparison,
    Constraint,
    at_least,
    at_most,
    equal,
    negate,
    simple_bound,
)
from dltypes.core.signature import Signature, input_domain, limits_on_inputs
from dltypes.core.sizes import nearest_sizes
from dltypes.core.solve import is_impossible
from dltypes.protocols import Tracing

_MAX_TRIALS = 16


def doubtful_limits(signature: Signature, tracing: Tracing) -> list[Constraint]:
    """Those that rule out small sizes. Beyond an upper limit, the module takes a path that was not
    traced, and a few runs cannot show that it is the same."""
    stated = (*tracing.require, *(tracing.declared.constraints if tracing.declared else ()))
    traced = [c for c in limits_on_inputs(signature, signature.constraints) if c not in stated]
    return [limit for limit in traced if _is_doubtful(limit, tracing)][:_MAX_TRIALS]


def _is_doubtful(limit: Constraint, tracing: Tracing) -> bool:
    if not isinstance(limit, Comparison):
        return any(_is_doubtful(part, tracing) for part in limit.parts)
    if limit.relation != ">=":
        return limit.relation == "!="
    # With `dynamic_shapes`, a minimum may be the caller's own.
    is_callers = tracing.dynamic_shapes is not None and simple_bound(limit) is not None
    return not is_callers and all(n > 0 for term, n in limit.expr.terms.items() if term)


def without_needless_limits(
    signature: Signature, tracing: Tracing, agrees_at: Callable[[Mapping[str, int]], bool]
) -> Signature:
    doubtful = doubtful_limits(signature, tracing)
    sure = replace(
        signature, constraints=tuple(c for c in signature.constraints if c not in doubtful)
    )
    domain = input_domain(sure, with_assumed=False)
    kept: list[Constraint] = []

    def works_where(condition: Constraint) -> bool:
        """Also where no sizes meet the condition."""
        if is_impossible([*domain, *kept, condition]):
            return True
        sizes = nearest_sizes(dict.fromkeys(signature.symbols, 2), [*domain, *kept, condition])
        return sizes is not None and agrees_at(sizes)

    for limit in doubtful:
        if isinstance(limit, Comparison) and limit.relation == ">=":
            kept += _lowered(limit, [*domain, *kept], works_where)
        elif not works_where(negate(limit)):
            kept.append(limit)
    return replace(sure, constraints=(*sure.constraints, *kept))


def _lowered(
    limit: Comparison, domain: Sequence[Constraint], works_where: Callable[[Constraint], bool]
) -> list[Constraint]:
    """Step by step, down to where the graph is wrong or no sizes are left."""
    for short in range(1, _MAX_TRIALS + 1):
        if is_impossible([*domain, at_most(limit.expr, -short)]):
            return []
        if not works_where(equal(limit.expr, -short)):
            break
    return [at_least(limit.expr, 1 - short)]

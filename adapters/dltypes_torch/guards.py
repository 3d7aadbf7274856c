"""Tell torch's tracer what a signature says of its inputs' sizes."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from dltypes.core.signature import Signature, input_domain
from dltypes.symbolic.constraint import Comparison, Constraint
from dltypes.symbolic.dim import Dim, Expr, terms_of

_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}
_CALLS = {"//": operator.floordiv, "%": operator.mod, "min": torch.sym_min, "max": torch.sym_max}


def state_limits(signature: Signature, inputs: Sequence[Any]) -> None:
    axes = [
        (dim, size)
        for spec, x in zip(signature.inputs.values(), inputs, strict=True)
        for dim, size in zip(spec.shape or (), x.shape, strict=True)
        if isinstance(dim, Expr)
    ]
    sizes = {dim.symbol: size for dim, size in reversed(axes) if dim.symbol}
    for dim, size in axes:
        if dim.symbols <= sizes.keys():
            torch._check(size == _value(dim, sizes))
    for limit in input_domain(signature, with_assumed=False):
        if limit.symbols <= sizes.keys():
            torch._check(_holds(limit, sizes))


def _value(dim: Dim, sizes: Mapping[str, Any]) -> Any:
    def atom(part: Any) -> Any:
        if isinstance(part, str):
            return sizes[part]
        return reduce(_CALLS[part.op], (_value(argument, sizes) for argument in part.args))

    return sum(reduce(operator.mul, map(atom, term), n) for term, n in terms_of(dim).items())


def _holds(limit: Constraint, sizes: Mapping[str, Any]) -> Any:
    if isinstance(limit, Comparison):
        return _RELATIONS[limit.relation](_value(limit.expr, sizes), 0)
    parts = (_holds(part, sizes) for part in limit.parts)
    return (
        reduce(operator.or_, parts, False)
        if limit.word == "or"
        else reduce(operator.and_, parts, True)
    )

"""Matrix products."""

from __future__ import annotations

from dltypes.symbolic.dim import product
from dltypes_stablehlo.arrays import others, reshape, transpose
from dltypes_stablehlo.rules.elementwise import converted
from dltypes_stablehlo.tensor import BOOL, FLOAT32, INT32, Tensor, broadcast, cast, emit
from dltypes_stablehlo.walk import Step, rule


@rule("dot_general")
def dot_general(step: Step, a: Tensor, b: Tensor) -> Tensor:
    a, b = accumulating(step, a, b)
    a_batch, a_inner = step["lhs_batching_dimensions"], step["lhs_contracting_dimensions"]
    b_batch, b_inner = step["rhs_batching_dimensions"], step["rhs_contracting_dimensions"]
    a_free, b_free = others(a.rank, *a_batch, *a_inner), others(b.rank, *b_batch, *b_inner)
    batch, rows, inner = ([a.shape[i] for i in axes] for axes in (a_batch, a_free, a_inner))
    columns = [b.shape[axis] for axis in b_free]
    shape = (*batch, *rows, *columns)
    if 0 in inner:
        return broadcast(cast(a.like(0), step.dtype), shape)
    # MatMul applies one matrix to any number of leading axes.
    lead = [*batch, product(rows)] if batch or not rows else rows
    a = reshape(transpose(a, [*a_batch, *a_free, *a_inner]), (*lead, product(inner)))
    b = transpose(b, [*b_batch, *b_inner, *b_free])
    b = reshape(b, (*batch, product(inner), product(columns)))
    return converted(reshape(emit("MatMul", [a, b], (*lead, product(columns))), shape), step.dtype)


def accumulating(step: Step, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Cast the operands to the result's type, unless that is narrower than theirs."""
    dtype = INT32 if step.dtype == BOOL else step.dtype
    for x in (a, b):
        if x.is_float and (dtype.kind in "iu" or x.dtype.itemsize > dtype.itemsize):
            dtype = x.dtype
        elif x.is_float and x.dtype != dtype and x.dtype.itemsize == dtype.itemsize:
            dtype = FLOAT32
    return cast(a, dtype), cast(b, dtype)

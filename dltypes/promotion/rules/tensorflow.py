"""TensorFlow: nothing is promoted, and a scalar takes the tensor's dtype.

With NumPy behaviour enabled, the operators promote as NumPy does, and the functions still do not.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from dltypes.core.dtype import HALVES, DType
from dltypes.promotion.operands import (
    BFLOAT16,
    BOOL,
    FLOAT8,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    Operand,
    Outcome,
    Refusal,
    is_within,
    kind_rank,
)
from dltypes.promotion.ops import OPERATORS, OPS
from dltypes.promotion.rules import numpy, parts

MISSING = parts.MissingKernels(
    {
        "bool": f"add subtract divide floor_divide remainder pow {parts.ORDERINGS} maximum minimum "
        "matmul maths abs negative square sign floor ceil round reduction argsort",
        "integers": "maths floor ceil var std",
        "unsigned": "pow matmul abs negative sign",
        "int8 int16": "matmul",
        "float16": "nonzero",
        "float8": parts.all_but("concat asarray"),
        "inexact": "bitwise bitwise_invert",
        "complex": f"floor_divide remainder {parts.ORDERINGS} maximum minimum floor ceil round "
        "max min argmax argmin argsort",
    }
)
_TAKE_TRUE = parts.dtypes_named("bool int32 int64 uint64 float16 float32 float64 complex128")


@dataclass(frozen=True)
class TensorFlow:
    numpy_behaviour: bool = False

    def outcome(self, op: str, operands: tuple[Operand, ...]) -> Outcome:
        if OPS[op] == "creation":
            return Outcome(FLOAT32, FLOAT32)
        is_promoted = self.numpy_behaviour and op in OPERATORS
        found = {operand.dtype for operand in operands if operand.is_tensor}
        is_shift = op in parts.SHIFTS.split()
        has_no_quotient = op == "divide" and not is_promoted and _has_no_quotient(operands[0])
        if (is_shift or has_no_quotient) and operands[1].form == "numpy":
            return numpy.outcome(op, operands)  # Python asks the scalar, which takes over.
        if is_shift:
            raise Refusal(f"has no operator {OPERATORS[op][0]}, only tf.bitwise's functions")
        require_kernels(op, found)
        if is_promoted:
            common = numpy.promoted(*operands)
        elif op == "multiply" and BOOL in found:
            # Both sides are cast to int32, but a scalar on the left has become a bool by then.
            left = INT32 if operands[0].is_tensor else BOOL
            require_convertible(operands[0], left)
            default_dtype(operands[1])
            return Outcome(BOOL, INT32, reads=(left, INT32))
        elif op == "matmul" and found == {BFLOAT16, FLOAT32}:
            common = FLOAT32
        else:
            common = _adopted(op, operands)
        for operand in operands:
            require_convertible(operand, common)
        MISSING.require(op, common)
        require_whole_power(op, operands, common)
        if OPS[op] == "index":
            return Outcome(INT32 if op == "argsort" else INT64, common)
        if op == "divide" and common.kind == "integer":
            quotient = FLOAT32 if (common.bits or 0) <= 16 else FLOAT64
            return Outcome(quotient, quotient, reads=(common, common))
        parts.require_divisor(op, operands, common)
        return with_accumulator(op, parts.computed_in(op, common))


def _has_no_quotient(x: Operand) -> bool:
    return x.is_tensor and (x.dtype is BOOL or (x.dtype in FLOAT8 and x.form == "tensor"))


def require_kernels(op: str, found: Iterable[DType]) -> None:
    """These dtypes can be stored, and not even cast."""
    for dtype in found:
        if dtype.name.endswith("fnuz") and op != "asarray":
            raise Refusal(f"has no kernels for {dtype}")


def _adopted(op: str, operands: tuple[Operand, ...]) -> DType:
    held = [operand.dtype for operand in operands if operand.is_tensor]
    if len(set(held)) > 1:
        raise Refusal(f"takes only one dtype in {op}")
    return held[0] if held else default_dtype(operands[0])


def default_dtype(operand: Operand) -> DType:
    """Of the tensor that an operand becomes by itself."""
    if operand.integer is not None:
        return INT32 if is_within(operand.integer, INT32) else INT64
    if operand.form != "python" or not isinstance(operand.value, float):
        return operand.dtype
    if math.isfinite(operand.value) and not is_within(operand.value, FLOAT32):
        raise Refusal(f"cannot make float32 of {operand}")
    return FLOAT32


def require_convertible(operand: Operand, dtype: DType) -> None:
    """A NumPy scalar is cast to any dtype, whatever that drops. A Python number is not."""
    if operand.form != "python":
        return
    if dtype is UINT64 and (operand.integer or 0) < 0:
        raise Refusal(f"aborts the process on making uint64 of {operand}", aborts=True)
    is_refused_bool = operand.dtype is BOOL and dtype not in _TAKE_TRUE
    if is_refused_bool or kind_rank(operand.dtype) > kind_rank(dtype):
        raise Refusal(f"cannot make {dtype} of {operand}")


def require_whole_power(op: str, operands: tuple[Operand, ...], common: DType) -> None:
    exponent = operands[-1].integer
    if op == "pow" and common.kind == "integer" and parts.wrapped(exponent or 0, common) < 0:
        raise Refusal(f"reads {exponent} as a negative {common}, and has no such integer power")


def with_accumulator(op: str, result: Outcome) -> Outcome:
    if op in parts.SUMS and result.dtype in HALVES:
        is_widened = result.dtype is BFLOAT16 and op != "cumulative_sum"
        return replace(result, accumulator=FLOAT32 if is_widened else result.dtype)
    return result

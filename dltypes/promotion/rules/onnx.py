"""ONNX: an op takes one dtype and returns it. A scalar stands for a constant of that dtype."""

from __future__ import annotations

from dltypes.core.dtype import DType
from dltypes.promotion.operands import (
    BOOL,
    FLOAT8,
    FLOAT32,
    INT64,
    Operand,
    Outcome,
    Refusal,
    is_within,
    kind_rank,
)
from dltypes.promotion.ops import OPS
from dltypes.promotion.rules import parts

OPSET = 25

_MISSING = parts.MissingKernels(
    {
        "bool": f"arithmetic {parts.ORDERINGS} {parts.SHIFTS} maximum minimum matmul maths abs "
        "negative square sign floor ceil round sum prod mean var std cumulative_sum argmax argmin "
        "argsort arange",
        "integers": "maths floor ceil round std",
        "unsigned": "pow negative arange",
        "int8 int16 uint8 uint16": "pow matmul sum prod mean var cumulative_sum",
        "int16 uint16": "max min",
        "int8 int16 int32 int64": parts.SHIFTS,
        "float8": parts.all_but("asarray"),
        "inexact": "bitwise bitwise_invert",
        "complex": "arithmetic comparison maximum minimum matmul maths unary reduction argmax "
        "argmin argsort arange",
    }
)
_DEFAULTS = {"floating": FLOAT32}


def constant_dtype(scalar: Operand, others: tuple[Operand, ...]) -> DType:
    """The tensor's dtype where that can hold the scalar. Otherwise the scalar keeps its own."""
    if scalar.form != "python":
        return scalar.dtype
    for other in (other.dtype for other in others if other.form != "python"):
        fits = other.kind != "integer" or is_within(scalar.integer or 0, other)
        if fits and kind_rank(scalar.dtype) <= kind_rank(other):
            return other
    return _DEFAULTS.get(scalar.dtype.kind, scalar.dtype)


def outcome(op: str, operands: tuple[Operand, ...]) -> Outcome:
    if OPS[op] == "creation":
        return Outcome(FLOAT32, FLOAT32)
    common, *rest = (constant_dtype(operand, operands) for operand in operands)
    _MISSING.require(op, common)
    if op == "pow":
        if rest[0] in (BOOL, *FLOAT8) or rest[0].kind == "complex":
            raise Refusal(f"has no exponent of {rest[0]}")
        return Outcome(common, common, reads=(common, *rest))
    if set(rest) - {common}:
        raise Refusal(f"takes only one dtype in {op}")
    parts.require_divisor(op, operands, common)
    if OPS[op] == "index":
        return Outcome(INT64, common)
    return parts.computed_in(op, common)

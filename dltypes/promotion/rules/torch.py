"""PyTorch: tensors outrank 0-d tensors, which outrank numbers, unless the kind is higher."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

from dltypes.core.dtype import DTYPES, HALVES, DType
from dltypes.promotion.operands import (
    BOOL,
    COMPLEX64,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    INEXACT,
    INT64,
    UNSIGNED,
    Operand,
    Outcome,
    Refusal,
    is_within,
    kind_rank,
    number,
)
from dltypes.promotion.ops import OPERATORS, OPS
from dltypes.promotion.rules import parts

_LATTICE = parts.Lattice("""
    bool int8 int16 int32 int64 float16 float32 float64 complex128
    bool uint8 int16
    int64 bfloat16 float32 complex64 complex128
""")
_MISSING = parts.MissingKernels(
    {
        "bool": f"subtract floor_divide remainder pow {parts.SHIFTS} matmul abs negative floor "
        "ceil round argmax argmin",
        "wide-unsigned": f"add subtract floor_divide remainder pow {parts.ORDERINGS} "
        f"{parts.SHIFTS} maximum minimum matmul abs negative square sign bitwise_invert max min "
        "argmax argmin nonzero count_nonzero",
        "bool integers": "mean var std",
        "inexact complex32": "bitwise bitwise_invert",
        "complex complex32": f"floor_divide remainder {parts.ORDERINGS} maximum minimum sign "
        "floor ceil round max min argmax argmin argsort",
        "complex32": "divide pow",
        "float8": parts.all_but("multiply equal not_equal where joining abs"),
    }
)
_DEFAULTS = {"bool": BOOL, "integer": INT64, "floating": FLOAT32, "complex": COMPLEX64}
_TAKE_NUMBERS = parts.ops_named("where filling") | OPERATORS.keys()


def outcome(op: str, operands: tuple[Operand, ...]) -> Outcome:
    if OPS[op] == "creation":
        return Outcome(FLOAT32, FLOAT32)
    if op == "asarray" and operands[0].form != "python":
        return Outcome(operands[0].dtype, operands[0].dtype)
    operands = tuple(map(_as_number, operands))
    if op not in _TAKE_NUMBERS and not all(operand.is_tensor for operand in operands):
        raise Refusal(f"takes only tensors in {op}")
    if op == "matmul" and operands[0].dtype is not operands[1].dtype:
        raise Refusal("takes only one dtype in matmul")
    if op == "subtract" and any(operand.dtype is BOOL for operand in operands):
        raise Refusal("has no subtract for bool")
    common = _computes_in(op, operands)
    if common in FLOAT8 and op == "multiply":
        if not operands[0].is_tensor or operands[1].form != "tensor":
            raise Refusal(f"does not multiply {common} by a scalar")
    elif op == "divide" and common not in FLOAT8 and operands[0].form == "python":
        _MISSING.require("multiply", common)  # It multiplies by the reciprocal.
    elif op != "pow" or not _is_trivial_power(*operands):
        _MISSING.require(op, common)
    parts.require_whole_power(op, operands, common)
    parts.require_divisor(op, operands, common)
    is_checked_power = op == "pow" and common not in (FLOAT32, COMPLEX64)
    if is_checked_power or op == "full" or (op == "where" and common not in (*HALVES, *FLOAT8)):
        _require_fit(operands[op == "pow" :], common)
    if OPS[op] == "index":
        return Outcome(INT64, common)
    result = parts.computed_in(op, common)
    if common in HALVES and op in parts.SUMS:
        return replace(result, accumulator=FLOAT32)
    if common in HALVES and op in ("multiply", "divide", "floor_divide"):
        # A scalar on the right stays in float32, and a product puts a number there.
        if operands[1].form != "tensor":
            return replace(result, reads=(common, FLOAT32))
        if operands[0].form == "python" and op != "floor_divide":
            return replace(result, reads=(FLOAT32, common))
    return result


def _is_trivial_power(base: Operand, exponent: Operand) -> bool:
    """It fills or copies, and needs no kernel."""
    is_one = base.form == "python" and base.value == 1 and base.dtype is not BOOL
    return is_one or (exponent.form == "python" and exponent.value in (0, 1))


def _as_number(operand: Operand) -> Operand:
    """torch reads a NumPy scalar as a Python number: as a float, where it does not know it."""
    if operand.form != "numpy":
        return operand
    usual = 1 if operand.dtype is BOOL else 2
    value = usual if operand.value is None else operand.value
    if operand.dtype.kind == "integer":
        return number(int(value.real))
    return number(complex(value) if operand.dtype.name == "complex128" else float(value.real))


def _computes_in(op: str, operands: tuple[Operand, ...]) -> DType:
    tiers = (
        [
            _DEFAULTS[o.dtype.kind] if form == "python" else o.dtype
            for o in operands
            if o.form == form
        ]
        for form in ("python", "0-d", "tensor")
    )
    common = reduce(_outranked, (reduce(_join, tier) for tier in tiers if tier))
    if common in INEXACT or common.kind == "complex":
        return common
    if op == "divide" or OPS[op] == "maths":
        return FLOAT32
    is_sum = op in ("sum", "prod", "cumulative_sum")
    return INT64 if is_sum or (op == "square" and common is BOOL) else common


def _outranked(lower: DType, higher: DType) -> DType:
    if kind_rank(lower) <= kind_rank(higher):
        return higher
    if lower.kind != "complex":
        return _join(lower, higher)
    if higher is FLOAT16:
        return DTYPES["complex32"]
    return _join(higher, COMPLEX64) if higher.kind == "floating" else lower


def _join(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if a in FLOAT8 or b in FLOAT8:
        raise Refusal(f"does not promote {a} with {b}")
    for wide, other in ((a, b), (b, a)):
        if wide in UNSIGNED[1:]:
            if other.kind != "floating":
                raise Refusal(f"does not promote {wide} with {other}")
            return other
    return DTYPES[str(_LATTICE.join(a.name, b.name))]


def _require_fit(operands: tuple[Operand, ...], common: DType) -> None:
    for value in (o.value for o in operands if o.form == "python" and o.value is not None):
        size = abs(value) if common in UNSIGNED else value.real
        if math.isfinite(size) and not is_within(size, common):
            raise Refusal(f"cannot make {common} of {value!r}")

"""NumPy 2, with the narrow floats of ml_dtypes: the smallest type that holds both operands."""

from __future__ import annotations

from dataclasses import replace

from dltypes.core.dtype import DTYPES, HALVES, DType
from dltypes.promotion.operands import (
    BFLOAT16,
    BOOL,
    COMPLEX64,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INEXACT,
    INT8,
    INT64,
    UINT8,
    UINT64,
    UNSIGNED,
    Operand,
    Outcome,
    kind_rank,
)
from dltypes.promotion.ops import OPS
from dltypes.promotion.rules import parts

_LATTICE = parts.Lattice("""
    bool int8 int16 int32 int64
    bool uint8 uint16 uint32 uint64
    uint8 int16
    uint16 int32
    uint32 int64
    int8 float16 float32 float64 complex128
    uint8 float16
    int8 bfloat16 float32 complex64 complex128
    uint8 bfloat16
    int16 float32
    uint16 float32
    int64 float64
    uint64 float64
""")
_MISSING = parts.MissingKernels(
    {
        "bool": "subtract negative sign",
        "inexact": "bitwise bitwise_invert",
        "complex": "floor_divide remainder floor ceil",
    }
)
_BOOL_AS_INT8 = parts.ops_named(f"floor_divide remainder pow {parts.SHIFTS} reciprocal square")


def promoted(*operands: Operand) -> DType:
    """A Python number counts only where it is of a higher kind than every other operand."""
    typed = [operand for operand in operands if operand.form != "python"] or operands
    common = _join(*(operand.dtype for operand in typed))
    highest = max((operand.dtype for operand in operands), key=kind_rank)
    if kind_rank(highest) <= kind_rank(common):
        return common
    return _join(common, COMPLEX64) if common.kind == "floating" else highest


def _join(*found: DType) -> DType:
    if narrow := set(found).intersection(FLOAT8):
        # It takes in the 8-bit integers and gives way to bfloat16. With others it is a float32.
        others = set(found) - narrow - {BOOL, INT8, UINT8}
        if len(narrow) == 1 and others <= {BFLOAT16}:
            return (others or narrow).pop()
        found = (*others, FLOAT32)
    return DTYPES[str(_LATTICE.join(*map(str, found)))]


def outcome(op: str, operands: tuple[Operand, ...]) -> Outcome:
    family = OPS[op]
    if family == "creation":
        return Outcome(FLOAT64, FLOAT64)
    common = _computes_in(op, operands)
    _MISSING.require(op, common)
    parts.require_whole_power(op, operands, common)
    if family == "index":
        return Outcome(INT64, common)
    if common.kind == "integer" and family != "comparison" and op != "where":
        for operand in operands:
            parts.require_range(operand, common)
    result = parts.computed_in(op, common)
    if family == "comparison" and all(operand.dtype.kind == "integer" for operand in operands):
        return replace(result, reads=tuple(operand.dtype for operand in operands))
    if op in parts.SUMS and common in HALVES:
        return replace(result, accumulator=FLOAT32 if (op, common) == ("mean", FLOAT16) else common)
    return result


def _computes_in(op: str, operands: tuple[Operand, ...]) -> DType:
    common = promoted(*operands)
    if op == "pow" and operands[0].dtype is BOOL and operands[0].is_tensor:
        common = BOOL if operands[1].integer == 2 else common  # `x ** 2` calls `square`.
    is_float_first = op == "where" and operands[0].form == "python" and operands[0].dtype is FLOAT64
    if common in (BFLOAT16, *FLOAT8) and (op == "matmul" or is_float_first):
        return FLOAT32
    if common in INEXACT:
        return common
    if common is BOOL and op in _BOOL_AS_INT8:
        return INT8
    if op == "divide" or op in parts.STATISTICS:
        return FLOAT64
    if (OPS[op] == "maths" and op != "reciprocal") or (op == "round" and common is BOOL):
        return _join(common, FLOAT16)
    if op in ("sum", "prod", "cumulative_sum"):
        return UINT64 if common in UNSIGNED else INT64
    return common

"""`keras.ops` on TensorFlow: JAX's lattice, reaching 64 bits only from a 64-bit operand."""

from __future__ import annotations

from dltypes.core.dtype import DTYPES, HALVES, DType
from dltypes.core.dtype_names import NARROWED_BY_JAX
from dltypes.promotion.operands import (
    BOOL,
    FLOAT8,
    FLOAT32,
    FLOAT64,
    INEXACT,
    INT8,
    INT32,
    UINT32,
    UNSIGNED,
    Operand,
    Outcome,
    Refusal,
)
from dltypes.promotion.ops import OPS
from dltypes.promotion.rules import jax, parts, tensorflow

_MISSING = parts.MissingKernels(
    {
        "bool": f"add subtract multiply floor_divide pow {parts.ORDERINGS} {parts.SHIFTS} "
        "maximum minimum negative sign round",
        "unsigned": "negative",
        "uint64": "sign",
        "float8": parts.all_but("concat nonzero asarray"),
        "inexact": "bitwise bitwise_invert",
        "complex": f"floor_divide remainder {parts.ORDERINGS} maximum minimum floor ceil round "
        "max min argmax argmin argsort",
    }
)
# In the others, a Python number is first made a tensor, and promotes as one.
_WEAK_NUMBERS = parts.ops_named("add subtract multiply divide floor_divide pow choice")
_INEXACT = parts.ops_named("divide maths floor ceil mean var std")


def outcome(op: str, operands: tuple[Operand, ...]) -> Outcome:
    if OPS[op] == "creation" or op == "full":
        if operands and operands[0].dtype.kind == "complex":
            raise Refusal(f"cannot make float32 of {operands[0]}")
        return Outcome(FLOAT32, FLOAT32)
    if op in parts.SHIFTS.split() and _is_weak(operands[1]) and operands[1].dtype not in INEXACT:
        common = tensorflow.default_dtype(operands[0])
        tensorflow.require_convertible(operands[1], common)
    else:
        common = _computes_in(op, _promoted(op, operands))
    for operand in operands if op in _WEAK_NUMBERS and common in INEXACT else ():
        tensorflow.require_convertible(operand, common)
    _MISSING.require(op, common)
    tensorflow.require_kernels(op, [common])
    parts.require_divisor(op, operands, common)
    tensorflow.require_whole_power(op, operands, INT32 if common in UNSIGNED else common)
    if OPS[op] == "index" or (op == "matmul" and {o.dtype for o in operands} == {INT8}):
        return Outcome(INT32, common)
    if op == "matmul" and common not in INEXACT:
        return Outcome(common, FLOAT32)
    if op == "pow" and common in UNSIGNED:
        return Outcome(common, INT32)
    if op == "var":
        return Outcome(common, common)
    if op == "mean" and common in HALVES:
        return Outcome(common, common, accumulator=FLOAT32)
    return tensorflow.with_accumulator(op, parts.computed_in(op, common))


def _is_weak(operand: Operand) -> bool:
    return operand.form == "python" and operand.dtype.kind != "complex"


def _promoted(op: str, operands: tuple[Operand, ...]) -> DType:
    weak = [o.dtype.kind for o in operands if _is_weak(o) and op in _WEAK_NUMBERS]
    typed = [
        tensorflow.default_dtype(o) for o in operands if not (_is_weak(o) and op in _WEAK_NUMBERS)
    ]
    if narrow := [dtype for dtype in typed if dtype in FLOAT8]:
        if weak or len(set(typed)) > 1:
            raise Refusal(f"does not promote {narrow[0]}")
        return narrow[0]
    found = str(jax.LATTICE.join(*weak, *map(str, typed)))
    common = jax.WIDEST.get(found) or DTYPES[found]
    is_wide = found not in jax.WIDEST and any(dtype in NARROWED_BY_JAX for dtype in typed)
    return common if is_wide else NARROWED_BY_JAX.get(common, common)


def _computes_in(op: str, common: DType) -> DType:
    if common in INEXACT:
        return common
    if op in _INEXACT:
        return FLOAT64 if common.bits == 64 else FLOAT32
    if op in ("sum", "prod") and (common.bits or 0) < 32:
        return UINT32 if common in UNSIGNED else INT32
    return INT32 if common is BOOL and op in ("remainder", "square", "cumulative_sum") else common

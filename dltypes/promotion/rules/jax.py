"""JAX: a lattice in which Python numbers are weak, and an integer never widens a float."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dltypes.core.dtype import DTYPES, HALVES, DType
from dltypes.core.dtype_names import NARROWED_BY_JAX
from dltypes.promotion.operands import (
    BOOL,
    COMPLEX128,
    FLOAT8,
    FLOAT32,
    FLOAT64,
    INEXACT,
    INT32,
    INT64,
    UINT64,
    UNSIGNED,
    Operand,
    Outcome,
    Refusal,
)
from dltypes.promotion.ops import OPS
from dltypes.promotion.rules import parts

# Nothing is above a float8, so it meets no other float.
_FLOAT8_CHAINS = "\n".join(f"floating {dtype}" for dtype in FLOAT8)
# A kind stands for its weak type.
LATTICE = parts.Lattice(
    """
    bool integer int8 int16 int32 int64 floating float16 float32 float64 complex128
    integer uint8 uint16 uint32 uint64 floating
    uint8 int16
    uint16 int32
    uint32 int64
    floating bfloat16 float32 complex64 complex128
    floating complex complex64
"""
    + _FLOAT8_CHAINS
)
_STRICT = parts.Lattice(
    """
    bool
    integer int8
    integer int16
    integer int32
    integer uint8
    integer uint16
    integer uint32
    integer floating float16
    floating bfloat16
    floating float32
    floating complex complex64
"""
    + _FLOAT8_CHAINS
)
WIDEST = {"integer": INT64, "floating": FLOAT64, "complex": COMPLEX128}
_MISSING = parts.MissingKernels(
    {
        "bool": "subtract negative sign round",
        "inexact": "bitwise bitwise_invert",
        "complex": "floor_divide remainder floor ceil argmax argmin",
    }
)
_BOOL_AS_INT32 = parts.ops_named(f"floor_divide remainder pow {parts.SHIFTS} square")


@dataclass(frozen=True)
class Jax:
    x64: bool = False
    strict: bool = False

    def held(self, dtype: DType) -> DType:
        return dtype if self.x64 else NARROWED_BY_JAX.get(dtype, dtype)

    def outcome(self, op: str, operands: tuple[Operand, ...]) -> Outcome:
        family, index = OPS[op], self.held(INT64)
        if family == "creation":
            return parts.computed_in(op, self.held(FLOAT64))
        if op == "pow" and operands[1].form != "tensor" and _is_index(operands[1]):
            # Eagerly, and for a constant under `jit`, the exponent takes no part in promotion.
            common, weak = self._promoted(operands[:1])
            common = INT32 if common is BOOL else common
            parts.require_whole_power(op, operands, common)
            return Outcome(common, common, weak, reads=(common, INT64))
        for operand in operands if op != "full" else ():
            parts.require_range(operand, index)
        common, weak = self._promoted(operands)
        common = self._computes_in(op, common)
        _MISSING.require(op, common)
        if family == "index":
            return Outcome(index, common)
        for weak_type in (self.held(o.dtype) for o in operands if o.weak and op == "matmul"):
            is_narrowed = (common.bits or 0) < (weak_type.bits or 0)
            if is_narrowed and weak_type.kind == common.kind != "floating":
                raise Refusal(f"does not narrow a weak {weak_type} to {common} in matmul")
        if family == "reduction" or op == "arange" or (op == "pow" and _is_whole(operands, common)):
            weak = False
        result = parts.computed_in(op, common, weak=weak)
        if op in parts.SUMS and common in HALVES:
            return replace(result, accumulator=common if op == "cumulative_sum" else FLOAT32)
        return result

    def _promoted(self, operands: tuple[Operand, ...]) -> tuple[DType, bool]:
        nodes = [
            o.dtype.kind if o.weak or o.form == "python" else self.held(o.dtype).name
            for o in operands
        ]
        found = (_STRICT if self.strict else LATTICE).join(*nodes)
        if found is None:
            shown = (f"a weak {node}" if node in WIDEST else node for node in nodes)
            raise Refusal(f"does not promote {' with '.join(shown)}")
        return self.held(WIDEST.get(found) or DTYPES[found]), found in WIDEST

    def _computes_in(self, op: str, common: DType) -> DType:
        if common in INEXACT:
            return common
        if op == "divide" or OPS[op] == "maths" or op in parts.STATISTICS:
            return FLOAT64 if common.bits == 64 else FLOAT32
        if op in ("sum", "prod") or (op == "cumulative_sum" and common is BOOL):
            return self.held(UINT64 if common in UNSIGNED else INT64)
        return INT32 if common is BOOL and op in _BOOL_AS_INT32 else common


def _is_whole(operands: tuple[Operand, ...], common: DType) -> bool:
    """Whether a power is computed by a routine for integer exponents."""
    base, exponent = operands
    is_strong = exponent.dtype.kind == "integer" and not exponent.weak
    return common.kind == "integer" or (base.dtype in INEXACT and is_strong)


def _is_index(scalar: Operand) -> bool:
    return scalar.dtype.kind == "integer" or (scalar.form == "python" and scalar.dtype is BOOL)

"""The cast that makes frameworks agree."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dltypes.core.dtype import DTYPES, DType
from dltypes.promotion import rules
from dltypes.promotion.operands import (
    BFLOAT16,
    FLOAT8,
    STANDARD,
    Operand,
    Outcome,
    is_within,
    kind_rank,
    number,
)
from dltypes.promotion.rules.parts import ops_named

_FRACTIONAL = ops_named("divide maths mean var std floor ceil round matmul")
_CASTS = {
    "numpy": "x.astype({np}.{dtype})",
    "torch": "x.to(torch.{dtype})",
    "jax": "x.astype(jnp.{dtype})",
    "tensorflow": "tf.cast(x, tf.{dtype})",
    "keras": 'ops.cast(x, "{dtype}")',
    "onnx": "a Cast node",
}


def cast_in(mode: str, dtype: DType) -> str:
    """How a cast is written in the framework."""
    module = "ml_dtypes" if dtype in (BFLOAT16, *FLOAT8) else "np"
    return _CASTS[rules.framework_of(mode)].format(dtype=dtype, np=module)


def cast_first(mode: str, name: str) -> str:
    dtype = DTYPES[name]
    switch = "turn on jax_enable_x64, and " if rules.held(mode, dtype) is not dtype else ""
    return f"{switch}cast to {dtype} first, with {cast_in(mode, dtype)}"


def after_cast(operands: Iterable[Operand], dtype: DType) -> tuple[Operand, ...]:
    """With each tensor cast, and each NumPy scalar as a Python number."""
    return tuple(
        Operand(dtype, o.form) if o.is_tensor else number(2 if o.value is None else o.value)
        for o in operands
    )


def agreeing_cast(op: str, operands: Sequence[Operand], modes: Sequence[str]) -> DType | None:
    """The smallest dtype that holds the operands, or else loses least, with one result in all."""
    lowest = max((kind_rank(operand.dtype) for operand in operands), default=0)
    # Integers stay integers, unless the op has no use for them.
    highest = max(lowest, 2 if op in _FRACTIONAL else 1)

    def cost(dtype: DType) -> tuple[int, int, int]:
        is_exact = all(holds(dtype, operand) for operand in operands)
        return not is_exact, kind_rank(dtype), (dtype.bits or 0) * (1 if is_exact else -1)

    for dtype in sorted((d for d in STANDARD if lowest <= kind_rank(d) <= highest), key=cost):
        found = [rules.outcome(mode, op, after_cast(operands, dtype)) for mode in modes]
        results = {result.dtype if isinstance(result, Outcome) else None for result in found}
        is_held = all(rules.held(mode, dtype) is dtype for mode in modes)
        if is_held and len(results) == 1 and None not in results:
            return dtype
    return None


def holds(dtype: DType, operand: Operand) -> bool:
    if operand.value is None:
        return dtype.holds(operand.dtype)
    size = operand.value.real
    is_special = size != size or abs(size) == float("inf")
    return kind_rank(dtype) >= kind_rank(operand.dtype) and (is_special or is_within(size, dtype))

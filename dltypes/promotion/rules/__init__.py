"""Each framework's promotion, as a lattice and rules for each op. No framework is imported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from dltypes.core.dtype import HALVES, DType
from dltypes.errors import UsageError, did_you_mean, listing
from dltypes.promotion.operands import BFLOAT16, COVERED, FLOAT8, FLOAT32, Operand, Outcome, Refusal
from dltypes.promotion.ops import OPERATORS, OPS, arity
from dltypes.promotion.rules import keras, numpy, onnx, torch
from dltypes.promotion.rules.jax import Jax
from dltypes.promotion.rules.mixed import POLICIES
from dltypes.promotion.rules.tensorflow import TensorFlow

_JAX = {"jax": Jax(), "jax-x64": Jax(x64=True), "jax-strict": Jax(strict=True)}
RULES: dict[str, Callable[[str, tuple[Operand, ...]], Outcome]] = {
    "numpy": numpy.outcome,
    "torch": torch.outcome,
    **{mode: rules.outcome for mode, rules in _JAX.items()},
    "tensorflow": TensorFlow().outcome,
    "tensorflow-numpy": TensorFlow(numpy_behaviour=True).outcome,
    "keras": keras.outcome,
    "onnx": onnx.outcome,
}


def find_mode(name: str, mixed: DType | None = None) -> str:
    known = POLICIES if mixed else RULES
    if name in known:
        return name
    if mixed and name in RULES:
        raise UsageError(f"{name} has no mixed-precision mode", f"use one of {', '.join(known)}")
    if name in POLICIES:
        raise UsageError(f"{name} has rules only for mixed precision", "use torch, or pass `mixed`")
    hint = did_you_mean(str(name), known, f"use one of {', '.join(known)}")
    raise UsageError(f"there are no promotion rules for the framework `{name}`", hint)


def framework_of(mode: str) -> str:
    return mode.partition("-")[0]


def held(mode: str, dtype: DType) -> DType:
    """The dtype of the tensor that the framework makes of data in `dtype`."""
    return _JAX[mode].held(dtype) if mode in _JAX else dtype


def uncovered(op: str, operands: tuple[Operand, ...], mixed: DType | None = None) -> str | None:
    """Why the rules have no answer, if they have none."""
    family, forms = OPS[op], {operand.form for operand in operands}
    if len(operands) != arity(op):
        return f"{op} takes {('no operand', 'one operand', 'two operands')[arity(op)]}"
    for operand in operands:
        if operand.dtype not in COVERED:
            covered = listing(COVERED, len(COVERED))
            return f"there are rules for {covered}, and none for {operand.dtype}"
        if operand.form == "numpy" and operand.dtype in (BFLOAT16, *FLOAT8):
            return "there are no rules for a scalar of ml_dtypes"
        if abs(operand.integer or 0) >> 63:
            return "there are no rules for an integer beyond 64 bits"
        if mixed and operand.dtype in FLOAT8:
            return "there are no rules for float8 under mixed precision"
    if family == "layer" and not (mixed and operands[0].dtype in (mixed, FLOAT32)):
        return f"{op} has rules under mixed precision, for float32 and the 16-bit type"
    if family in ("joining", "reduction", "index", "layer") and forms != {"tensor"}:
        return f"{op} takes tensors with dims"
    if op in OPERATORS and not any(operand.is_tensor for operand in operands):
        return f"with no tensor, `{OPERATORS[op][0]}` is not the framework's operator"
    if op in ("full", "arange") and forms != {"python"}:
        return f"{op} has rules for a Python number"
    if op == "arange" and (operands[0].dtype.kind in ("bool", "complex")):
        return "arange has rules for an int or a float"
    return None


def outcome(
    mode: str, op: str, operands: tuple[Operand, ...], mixed: DType | None = None
) -> Outcome | Refusal:
    """For operands that are covered."""
    try:
        return _under_policy(mode, op, operands, mixed) if mixed else RULES[mode](op, operands)
    except Refusal as refusal:
        return refusal


def _under_policy(mode: str, op: str, operands: tuple[Operand, ...], mixed: DType) -> Outcome:
    treatment = POLICIES[mode].get(op)
    wanted = mixed if treatment == "lower" else FLOAT32
    if OPS[op] == "layer":
        # An embedding's operand is its table.
        dtype = wanted if treatment else operands[0].dtype
        return Outcome(dtype, dtype)
    if (mode, op) == ("torch", "concat"):
        floats = (
            o.dtype for o in operands if o.dtype in (*HALVES, FLOAT32) and o.dtype is not mixed
        )
        if (first := next(floats, None)) in HALVES:
            raise Refusal(f"does not join {first} under autocast to {mixed}")
    if treatment:
        operands = tuple(
            replace(o, dtype=wanted) if o.is_tensor and o.dtype in (*HALVES, FLOAT32) else o
            for o in operands
        )
    return RULES[mode.removesuffix("-cuda")](op, operands)

"""What the target framework would make of an op that ran in the source."""

from __future__ import annotations

import numpy as np

from dltypes.core.dtype import HALVES, DType
from dltypes.promotion import advice, rules
from dltypes.promotion.audit.hazards import may_not_fit
from dltypes.promotion.audit.lines import Remark
from dltypes.promotion.audit.observations import Seen, outcome_of
from dltypes.promotion.operands import (
    BOOL,
    COVERED,
    FLOAT32,
    INT64,
    Operand,
    Outcome,
    Refusal,
)
from dltypes.promotion.rules.mixed import POLICIES
from dltypes.promotion.values import converted, far_apart, predicted
from dltypes.protocols import Array

_WRITE_IN_PLACE = ("numpy", "torch")


def difference(seen: Seen, target: str) -> Remark | None:
    """From dtypes alone."""
    if seen.op == "cast":
        held = rules.held(target, seen.dtype)
        there: Outcome | Refusal | None = Outcome(held, held)
    elif seen.family == "layer":
        return _layer_difference(seen, target)
    else:
        there = _in_target(seen, target)
    if there is None:
        return _unchecked(seen)
    if isinstance(there, Refusal):
        return Remark("refused-op", f"`{seen}`: {target} {there.reason}", _fix(seen, target))
    is_kept = seen.call.in_place and target in _WRITE_IN_PLACE
    if there.dtype is not seen.dtype and not is_kept:
        message = f"`{seen}` is {seen.dtype} in {_source(seen)}, and {there.dtype} in {target}"
        if _is_index_narrowed(seen, there.dtype):
            hint = f"nothing, while the values stay within {there.dtype}"
            return Remark("narrower-integer", message, hint)
        return Remark("other-dtype", message, _fix(seen, target))
    is_narrower = there.accumulator in HALVES and seen.own.accumulator is FLOAT32
    if is_narrower and seen.summed * (seen.dtype.eps or 0) > 2:
        return Remark(
            "other-accumulator",
            f"`{seen}` adds up {seen.summed:,} values in float32 in {seen.framework}, and "
            f"{target} may keep the partial sums in {there.accumulator}",
            advice.cast_first(target, "float32"),
        )
    return None


def other_value(seen: Seen, target: str) -> Remark | None:
    """Where these inputs give a result in the target that rounding does not explain."""
    if seen.call.options is None or not seen.operands or seen.call.mixed:
        return None
    if seen.op == "cast":
        held = rules.held(target, seen.dtype)
        if held is seen.dtype:
            return None
        return _compare(seen, target, seen.actual, converted(seen.actual, held))
    outcome = _in_target(seen, target)
    if not isinstance(outcome, Outcome) or not _may_differ(seen, outcome, target):
        return None
    found = predicted(target, seen.op, seen.operands, seen.values, outcome, **seen.options)
    here = seen.actual
    if seen.op == "concat":
        here = np.concatenate([converted(part, seen.dtype).reshape(-1) for part in seen.values])
    if found is None or found.size != here.size:
        return None
    if seen.call.in_place and target in _WRITE_IN_PLACE:
        found = converted(found, seen.dtype)
    return _compare(seen, target, here, found.reshape(here.shape))


def _compare(seen: Seen, target: str, here: Array, there: Array) -> Remark | None:
    wrong = far_apart(here, there)
    if not wrong.any():
        return None
    inputs, ours, theirs = seen.example(wrong, here, there)
    return Remark(
        "other-value",
        f"`{seen}` gives the {here.dtype} {ours} in {seen.framework} for {inputs}, "
        f"and the {there.dtype} {theirs} in {target}",
        _fix(seen, target),
    )


def _in_target(seen: Seen, target: str) -> Outcome | Refusal | None:
    return seen.outcome(target, seen.call.mixed if target in POLICIES else None)


def _may_differ(seen: Seen, there: Outcome, target: str) -> bool:
    own = seen.own
    if (there.dtype, there.common) != (seen.dtype, own.common):
        return True
    is_narrowed = any(
        rules.held(target, o.dtype) is not o.dtype for o in seen.operands if o.is_tensor
    )
    scalars = (operand for operand in seen.operands if operand.form != "tensor")
    return is_narrowed or any(may_not_fit(scalar, own.common) for scalar in scalars)


def _source(seen: Seen) -> str:
    is_altered = seen.call.mixed and seen.op in POLICIES[seen.call.mode]
    return seen.framework + (" under mixed precision" if is_altered else "")


def _is_index_narrowed(seen: Seen, dtype: DType) -> bool:
    """A sum is left out, since it is what outgrows 32 bits, unless it only counts."""
    is_integer = seen.dtype.kind == dtype.kind == "integer"
    is_halved = is_integer and (seen.dtype.bits, dtype.bits) == (64, 32)
    is_sum = seen.op in ("sum", "prod", "cumulative_sum") and seen.operands[0].dtype is not BOOL
    return is_halved and not is_sum


def _layer_difference(seen: Seen, target: str) -> Remark | None:
    mixed = seen.call.mixed
    if mixed is None:
        return None
    if target in POLICIES:
        there = seen.outcome(target, mixed)
        if not isinstance(there, Outcome) or there.dtype is seen.dtype:
            return None
        hint = f'give the layer dtype="{seen.dtype}"' if target == "keras" else ""
        return Remark(
            "other-dtype",
            f"under mixed {mixed}, `{seen}` is {seen.dtype} in {seen.framework}, "
            f"and {there.dtype} in {target}",
            hint or f"cast the result, with {advice.cast_in(target, seen.dtype)}",
        )
    floats = [operand for operand in seen.operands if operand.dtype.eps]
    plain = outcome_of("jax-x64", "concat", floats) if floats else None
    if not isinstance(plain, Outcome) or plain.dtype is seen.dtype:
        return None
    return Remark(
        "other-dtype",
        f"`{seen}` is {seen.dtype} in {seen.framework} under mixed precision, which {target} "
        "does not have",
        f"cast its inputs and parameters, with {advice.cast_in(target, seen.dtype)}",
    )


def _unchecked(seen: Seen) -> Remark | None:
    found = {o.dtype for o in seen.operands if o.is_tensor and (seen.op != "other" or o.dtype.eps)}
    if len(found) < 2 and (seen.op == "other" or found <= set(COVERED)):
        return None
    names = " and ".join(sorted(map(str, found)))
    return Remark(
        "audit-unchecked",
        f"there is no rule for {seen.call.label or seen.op} on {names}",
        "run it in the target framework, or cast the operands to one common dtype",
    )


def _fix(seen: Seen, target: str) -> str:
    """What makes the target compute as the source does."""
    wanted, there = rules.held(target, seen.dtype), _in_target(seen, target)
    if wanted is not seen.dtype and not isinstance(there, Refusal):
        return f"turn on jax_enable_x64, or use {wanted} in the source too"
    if seen.family in ("creation", "filling"):
        return f"pass the dtype {seen.dtype}"
    if isinstance(there, Outcome) and (there.dtype, there.common) == (seen.dtype, seen.own.common):
        wider = FLOAT32 if seen.dtype in HALVES else INT64 if seen.dtype.eps is None else None
        return advice.cast_first(target, wider.name if wider else "float64")
    for dtype in dict.fromkeys((seen.own.common, wanted, FLOAT32)):
        found = outcome_of(target, seen.op, advice.after_cast(seen.operands, dtype))
        if isinstance(found, Outcome) and found.dtype is wanted:
            is_scalar = any(operand.form == "numpy" for operand in seen.operands)
            scalar = ", and pass the scalar as a Python number" if is_scalar else ""
            return advice.cast_first(target, rules.held(target, dtype).name) + scalar
    if isinstance(there, Outcome):
        return f"cast the result, with {advice.cast_in(target, wanted)}"
    as_tensors = [Operand(seen.own.common)] * len(seen.operands)
    if isinstance(outcome_of(target, seen.op, as_tensors), Outcome):
        return f"pass every operand as a tensor of {seen.own.common}"
    return (
        f"write it with other ops or dtypes: `dltypes promote --op {seen.op}` shows what is taken"
    )

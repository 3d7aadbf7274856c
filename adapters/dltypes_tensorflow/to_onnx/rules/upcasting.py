"""Compute in a wider dtype where ONNX, or ONNX Runtime, lacks an op for the model's own."""

from __future__ import annotations

import tensorflow as tf

from dltypes_tensorflow.to_onnx.rules.table import Op, Tensor, again, rule

_BYTES, _SHORTS = (tf.int8, tf.uint8), (tf.int16, tf.uint16)
_UNSIGNED = (tf.uint32, tf.uint64)
_ORDERING = ("ArgMax", "ArgMin", "Max", "Min", "TopKV2")
# op: (its operands that hold values, the dtypes that it lacks)
_LACKING: dict[str, tuple[slice, tuple[tf.DType, ...]]] = {
    **dict.fromkeys(_ORDERING, (slice(1), (tf.bool, *_SHORTS, *_UNSIGNED))),
    **dict.fromkeys(["Cumsum", "Prod", "Sum"], (slice(1), (*_BYTES, *_SHORTS, *_UNSIGNED))),
    **dict.fromkeys(["Maximum", "Minimum"], (slice(2), _SHORTS)),
    "Pow": (slice(2), (*_BYTES, *_SHORTS, *_UNSIGNED)),
    **dict.fromkeys(["Select", "SelectV2"], (slice(1, 3), (tf.int8, *_SHORTS, *_UNSIGNED))),
    **dict.fromkeys(["Pad", "PadV2", "MirrorPad"], (slice(0, 3, 2), _SHORTS)),
    **dict.fromkeys(["Erfc", "IsFinite", "IsInf"], (slice(1), (tf.float16,))),
}


@rule(*_LACKING, is_first=True)
def upcast(op: Op, *inputs: Tensor) -> list[Tensor] | None:
    """Sums and products wrap alike in any width. A uint64 is shifted, to keep its order."""
    places, lacking = _LACKING[op.type]
    operands, own = list(inputs), inputs[places][0].dtype
    if own not in lacking:
        return None
    wide = tf.float32 if own.is_floating else tf.int64 if own in _UNSIGNED else tf.int32

    def shifted(x: Tensor) -> Tensor:
        is_needed = own == tf.uint64 and op.type in _ORDERING
        return tf.bitwise.bitwise_xor(x, tf.constant(wide.min, wide)) if is_needed else x

    operands[places] = [shifted(tf.cast(x, wide)) for x in inputs[places]]
    first, *others = again(op, *operands)
    if op.type in ("Max", "Min") and own != tf.uint64:  # Of no elements, it is the dtype's limit.
        first = tf.clip_by_value(first, own.min, own.max)
    holds_values = op.op_def.output_arg[0].type_attr == "T"
    return [tf.cast(shifted(first), own) if holds_values else first, *others]

"""What becomes of one plain op: a constant, what a rule builds, or the op itself."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dltypes_tensorflow.to_onnx import layout, rules
from dltypes_tensorflow.to_onnx.folding import folded
from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import Region, known

PASSING = frozenset(
    "Identity IdentityN Snapshot StopGradient PreventGradient EnsureShape CheckNumerics "
    "CheckNumericsV2 PlaceholderWithDefault GuaranteeConst".split()
)
# Their results hold values of their operands, or those values moved into a table's range.
_KEEPING = frozenset(
    "Cast Reshape ExpandDims Squeeze Transpose StridedSlice Slice Tile BroadcastTo ConcatV2 Pack "
    "Unpack Split SplitV ReverseV2 Select SelectV2".split()
)
_ON_SIZES = _KEEPING | frozenset(
    "Add AddV2 FloorDiv FloorMod GatherV2 Maximum Minimum Mul Neg Prod Sub Sum TruncateDiv".split()
)
_MAX_SIZE = 1 << 24


def translate(region: Region, op: tf.Operation) -> Sequence[tf.Tensor]:
    if op.type in PASSING:
        return list(op.inputs)
    with tf.name_scope(f"{op.name}/"):
        if (constants := folded(region, op)) is not None:
            return constants
        if op.type == "GatherV2" and (axis := known(op.inputs[2])) is not None:
            table, indices, _ = op.inputs
            if rows := table.shape.rank and table.shape[int(axis)]:
                region.note_index(indices, rows)
        results = [*map(region.translated, _by_rule(op))]
    for x, own in zip(results, op.outputs, strict=True):
        x.set_shape(own.shape)
        if op.type in _KEEPING:
            region.origins[x.name] = frozenset().union(*(region.origins[y.name] for y in op.inputs))
        if x.dtype.is_integer and _makes_sizes(region, op):
            region.sizes.add(x.name)
    return results


def _by_rule(op: tf.Operation) -> Sequence[tf.Tensor]:
    for rule in (layout.with_channels_first, *rules.RULES.get(op.type, ())):
        if (made := rule(op, *op.inputs)) is not None:
            return made if isinstance(made, list) else [made]
    if op.op_def.is_stateful:  # tf2onnx would run it once, and store the result.
        raise Unsupported("")
    return list(op.outputs)


def _makes_sizes(region: Region, op: tf.Operation) -> bool:
    if op.type == "Const":
        values = known(op.outputs[0])
        return values is not None and bool((np.abs(values.astype(float)) <= _MAX_SIZE).all())
    if op.type in _ON_SIZES:
        return all(x.name in region.sizes for x in op.inputs)
    return op.type in ("Shape", "Size")

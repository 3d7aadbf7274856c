"""Copy a function into a region, with its calls inlined and its variables read."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dltypes_onnx.from_tensorflow import control, lists, mending, xla
from dltypes_onnx.from_tensorflow.folding import folded
from dltypes_onnx.from_tensorflow.programs import Edge, Program, shapes_of
from dltypes_onnx.from_tensorflow.refusals import Unsupported, for_op
from dltypes_onnx.from_tensorflow.region import Region, known, typed
from dltypes_onnx.from_tensorflow.values import Call, Opaque, Weight, as_tensor
from dltypes_onnx.untranslatable import as_error

_PASSING = frozenset(
    "Identity IdentityN Snapshot StopGradient PreventGradient EnsureShape CheckNumerics "
    "CheckNumericsV2 PlaceholderWithDefault GuaranteeConst".split()
)
# Their results hold values of their operands, or those values moved into a table's range.
_KEEPING = frozenset(
    "Cast Reshape ExpandDims Squeeze Transpose StridedSlice Slice Tile BroadcastTo ConcatV2 Pack "
    "Unpack Split SplitV ReverseV2 Select SelectV2".split()
)


def walk(region: Region, program: Program, arguments: Sequence[Any], scope: str = "") -> list[Any]:
    values: dict[Edge, Any] = dict(zip(program.arguments, arguments, strict=True))
    with region.graph.as_default():
        for node in program.in_order():
            inputs = [values[edge] for edge in program.inputs[node.name]]
            results = _run(Call(region, node, scope + node.name, walk), inputs)
            for x, shape in zip(results, shapes_of(node), strict=False):
                if tf.is_tensor(x) and x.shape.is_compatible_with(shape):
                    x.set_shape(shape)
            values |= {Edge(node.name, index): x for index, x in enumerate(results)}
    return [values[edge] for edge in program.results]


def _run(call: Call, inputs: list[Any]) -> Sequence[Any]:
    op, refusals = call.node.op, call.region.shared.refusals
    if op in _PASSING:
        return inputs
    why = ""
    try:
        if rule := _RULES.get(op):
            return rule(call, *inputs)
    except Unsupported as error:
        why = str(error)
    if any(value.HasField("func") or value.list.func for value in call.node.attr.values()):
        # What follows it cannot be built without its results.
        raise as_error([*refusals, for_op(op, call.name, why)])
    made = _copied(call, [as_tensor(x) for x in inputs])
    if not why and not any(x.dtype in Opaque.DTYPES for x in (*made.inputs, *made.outputs)):
        try:
            return _plain(call.region, made)
        except Unsupported as error:
            why = str(error)
    refusals.append(for_op(op, call.name, why))
    return [
        Opaque(x.dtype)
        if x.dtype in Opaque.DTYPES
        else call.region.give(typed(x.dtype, x.shape), x.dtype, x.shape)
        for x in made.outputs
    ]


def _copied(call: Call, inputs: list[Any]) -> Any:
    # A rule that looks up an absent attribute leaves an empty one behind.
    attributes = {k: v for k, v in call.node.attr.items() if k[0] != "_" and v.WhichOneof("value")}
    name = re.sub(r"^[^A-Za-z0-9.]+|[^\w./-]", "", call.name, flags=re.ASCII) or call.node.op
    return call.region.graph.create_op(call.node.op, inputs, name=name, attrs=attributes)


def _plain(region: Region, op: Any) -> Sequence[Any]:
    if (constants := folded(op)) is not None:
        return constants
    results: Sequence[Any] = op.outputs
    if op.type == "GatherV2" and (axis := known(op.inputs[2])) is not None:
        _note_table(region, op.inputs[0], op.inputs[1], int(axis))
    if rule := mending.RULES.get(op.type):
        with tf.name_scope(f"{op.name}/"):
            mended = rule(region, op, *op.inputs)
        if mended is not None:
            results = mended if isinstance(mended, list) else [mended]
            for x, own in zip(results, op.outputs, strict=True):
                x.set_shape(own.shape)
    if op.type in _KEEPING:
        for x in results:
            region.set_origins(x, frozenset().union(*map(region.origins, op.inputs)))
    return results


def _note_table(region: Region, table: Any, indices: Any, axis: int) -> None:
    if rows := table.shape.rank and table.shape[axis]:
        region.note_index(indices, rows)


def _call(call: Call, *inputs: Any) -> Sequence[Any]:
    is_anonymous = "PartitionedCall" in call.node.name
    scope = call.name.removesuffix(call.node.name) if is_anonymous else f"{call.name}/"
    return walk(call.region, call.function("f"), inputs, scope)


def _read(call: Call, handle: Any) -> Sequence[Any]:
    if not isinstance(handle, Weight):
        raise Unsupported("its variable is not one that the function holds")
    return [handle.read(call.region)]


def _gather(call: Call, handle: Any, indices: Any) -> Sequence[Any]:
    (table,), axis = _read(call, handle), call.node.attr["batch_dims"].i
    rows = tf.raw_ops.GatherV2(params=table, indices=indices, axis=axis, batch_dims=axis)
    return _plain(call.region, rows.op)


def _gather_nd(call: Call, handle: Any, indices: Any) -> Sequence[Any]:
    return [tf.gather_nd(_read(call, handle)[0], indices)]


def _shape(call: Call, handle: Any) -> Sequence[Any]:
    return [tf.shape(_read(call, handle)[0], call.node.attr["out_type"].type or tf.int32)]


_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "PartitionedCall": _call,
    "StatefulPartitionedCall": _call,
    "ReadVariableOp": _read,
    "ResourceGather": _gather,
    "ResourceGatherNd": _gather_nd,
    "VariableShape": _shape,
    "XlaCallModule": xla.call_module,
    **control.RULES,
    **lists.RULES,
}

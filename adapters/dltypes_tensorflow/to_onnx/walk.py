"""Copy a function into a region, with its calls inlined and its variables read."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dltypes.ir.untranslatable import as_error
from dltypes.lowering.layout import to_first
from dltypes.protocols.proofs import Origin
from dltypes_tensorflow.to_onnx import control, layout, lists, xla
from dltypes_tensorflow.to_onnx.programs import CALLS, Program, Site, attributes_of, shapes_of
from dltypes_tensorflow.to_onnx.refusals import Unsupported, for_op
from dltypes_tensorflow.to_onnx.region import Region, typed
from dltypes_tensorflow.to_onnx.translation import PASSING
from dltypes_tensorflow.to_onnx.values import Call, Opaque, Weight


def walk(
    region: Region,
    program: Program,
    arguments: Sequence[Any],
    scope: str = "",
    calls: tuple[str, ...] | None = None,
) -> list[Any]:
    """`calls` lead to the program from the main one, unless it is inside control flow."""

    def evaluate(node: Any, inputs: list[Any]) -> Sequence[Any]:
        path = None if calls is None else (*calls, node.name)
        results = _run(call := Call(region, node, scope + node.name, walk, path), inputs)
        for x, shape in zip(results, shapes_of(node), strict=False):
            if tf.is_tensor(x) and x.shape.is_compatible_with(shape):
                x.set_shape(shape)
        _note_sites(call, inputs, results)
        return results

    with region.graph.as_default():
        return program.run(arguments, evaluate)


def _note_sites(call: Call, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    if call.path is None or call.node.op in (*CALLS, *PASSING, "Const", "ReadVariableOp"):
        return
    operands = [call.region.operand(x) for x in inputs if tf.is_tensor(x)]
    for number, x in enumerate(results):
        if tf.is_tensor(x) and not x.dtype.is_complex and x.op.type != "Const":
            site = Site(call.path, number, f"{call.name}:{number}")
            call.region.shared.origins[site.name] = Origin(call.name, call.node.op, operands)
            if (first := layout.kept_first(x)) is not None:
                call.region.note_site(first, site._replace(order=to_first(x.shape.rank)))
            call.region.note_site(x, site)


def _run(call: Call, inputs: list[Any]) -> Sequence[Any]:
    op, refusals = call.node.op, call.region.shared.refusals
    if op in PASSING:
        return inputs
    why = ""
    try:
        if rule := RULES.get(op):
            results = rule(call, *inputs)
            return [call.region.translated(x) if tf.is_tensor(x) else x for x in results]
    except Unsupported as error:
        why = str(error)
    if any(value.HasField("func") or value.list.func for value in call.node.attr.values()):
        # What follows it cannot be built without its results.
        raise as_error([*refusals, for_op(op, call.name, why)])
    made = _copied(call, inputs)
    if not why and not any(x.dtype in Opaque.DTYPES for x in (*made.inputs, *made.outputs)):
        try:
            return [*map(call.region.translated, made.outputs)]
        except Unsupported as error:
            why = str(error)
    refusals.append(for_op(op, call.name, why))
    return [
        Opaque(x.dtype)
        if x.dtype in Opaque.DTYPES
        else call.region.from_onnx(typed(x.dtype, x.shape), x.dtype, x.shape)
        for x in made.outputs
    ]


def _copied(call: Call, inputs: list[Any]) -> tf.Tensor:
    node = call.node
    name = re.sub(r"^[^A-Za-z0-9.]+|[^\w./-]", "", call.name, flags=re.ASCII) or node.op
    given = [tf.compat.v1.placeholder(x.dtype) if isinstance(x, Opaque) else x for x in inputs]
    return call.region.graph.create_op(node.op, given, name=name, attrs=attributes_of(node))


def _call(call: Call, *inputs: Any) -> Sequence[Any]:
    is_anonymous = "PartitionedCall" in call.node.name
    scope = call.name.removesuffix(call.node.name) if is_anonymous else f"{call.name}/"
    return walk(call.region, call.function("f"), inputs, scope, call.path)


def _read(call: Call, handle: Any) -> Sequence[Any]:
    if not isinstance(handle, Weight):
        raise Unsupported("its variable is not one that the function holds")
    return [handle.read(call.region)]


def _gather(call: Call, handle: Any, indices: tf.Tensor) -> Sequence[Any]:
    (table,), axis = _read(call, handle), call.node.attr["batch_dims"].i
    return [tf.raw_ops.GatherV2(params=table, indices=indices, axis=axis, batch_dims=axis)]


def _gather_nd(call: Call, handle: Any, indices: tf.Tensor) -> Sequence[Any]:
    return [tf.gather_nd(_read(call, handle)[0], indices)]


def _shape(call: Call, handle: Any) -> Sequence[Any]:
    return [tf.shape(_read(call, handle)[0], call.node.attr["out_type"].type or tf.int32)]


RULES: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(CALLS, _call),
    "ReadVariableOp": _read,
    "ResourceGather": _gather,
    "ResourceGatherNd": _gather_nd,
    "VariableShape": _shape,
    "XlaCallModule": xla.call_module,
    **control.RULES,
    **lists.RULES,
}

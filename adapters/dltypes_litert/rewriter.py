"""Put replacements and guards in the place of ops, in a copy of a SavedModel's graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from dltypes.protocols import Array
from dltypes_litert.guards import guard_for
from dltypes_litert.replacements import REPLACEMENTS

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")


def write_rewritten(source: Path, folder: Path, carries_nan: bool, keeps_gelu: bool) -> None:
    """Without `carries_nan`, as for a model that will be quantized, no op is guarded.

    With `keeps_gelu`, the Erfc of a GELU stays, for the converter to make one op of them.
    """
    model = saved_model_pb2.SavedModel.FromString((source / "saved_model.pb").read_bytes())
    for meta_graph in model.meta_graphs:
        _Library(meta_graph.graph_def.library, carries_nan, keeps_gelu).rewrite()
    (folder / "saved_model.pb").write_bytes(model.SerializeToString())
    (folder / "variables").symlink_to((source / "variables").absolute(), target_is_directory=True)


@dataclass(frozen=True)
class _Guarded:
    """An op inside its guard. The attributes are serialized, so that equal uses are traced once."""

    guard: Callable[..., Any]
    op: str
    attributes: tuple[tuple[str, bytes], ...]

    def __call__(self, *operands: Any) -> Any:
        # LiteRT computes float16 in float32 anyway, and lacks it for some ops of the guards.
        wide = [tf.cast(x, tf.float32) if x.dtype == tf.float16 else x for x in operands]
        return tf.cast(self.guard(partial(self._kernel, op=self.op), *wide), operands[0].dtype)

    def _kernel(self, *operands: Any, op: str) -> Any:
        graph = tf.compat.v1.get_default_graph()
        names = {each.name for each in graph.op_def_for_type(op).attr if each.type != "type"}
        parsed = tf.compat.v1.AttrValue.FromString
        attributes = {key: parsed(value) for key, value in self.attributes if key in names}
        return graph.create_op(op, list(operands), attrs=attributes).outputs[0]


class _Library:
    def __init__(self, library: Any, carries_nan: bool, keeps_gelu: bool) -> None:
        self._library, self._carries_nan, self._keeps_gelu = library, carries_nan, keeps_gelu
        self._traced, self._op_def = cache(self._trace), tf.Graph().op_def_for_type

    def rewrite(self) -> None:
        for function in list(self._library.function):
            self._rewrite(function)

    def _trace(self, body: Callable[..., Any], *dtypes: Any) -> Any:
        traced = tf.function(lambda *operands: body(*operands), autograph=False)
        concrete = traced.get_concrete_function(*(tf.TensorSpec(None, dtype) for dtype in dtypes))
        self._library.function.append(concrete.function_def)
        return concrete.function_def.signature

    def _rewrite(self, function: Any) -> None:
        nodes, calls = {node.name: node for node in function.node_def}, set()
        pads = set() if self._carries_nan else set(_pads_of_max_pools(nodes))
        for node in nodes.values():
            if not (dtypes := [*self._operand_dtypes(node)]):
                continue
            if node.op in _CONVOLUTIONS and (shape := _shape_of(nodes, node.input[0])):
                # The converter infers shapes anew, and must find the number of channels.
                stated = function.node_def.add(name=f"{node.name}/channels", input=node.input[:1])
                _make_call(stated, self._traced(_with_channels(len(shape), shape[-1]), dtypes[0]))
                node.input[0] = f"{stated.name}:output:0"
            if body := _pad_with_least if node.name in pads else self._body(node, dtypes, nodes):
                _make_call(node, self._traced(body, *dtypes))
                calls.add(node.name)

        def rerouted(edge: str) -> str:
            name, is_node, _ = edge.partition(":")
            return f"{name}:output:0" if is_node and name in calls else edge

        for node in function.node_def:
            node.input[:] = [*map(rerouted, node.input)]
        for key, edge in list(function.ret.items()):
            function.ret[key] = rerouted(edge)

    def _body(
        self, node: Any, dtypes: Sequence[Any], nodes: Mapping[str, Any]
    ) -> Callable[..., Any] | None:
        """What is to compute the node's result, if not the node itself."""
        if node.op == "Shape" and self._dtype(node, "out_type") is tf.int64:
            return _wide_shape
        if node.op == "Erfc" and self._keeps_gelu:
            return None
        if body := REPLACEMENTS.get((node.op, dtypes[0])):
            return body
        if not self._carries_nan or dtypes[0] not in (tf.float32, tf.float16):
            return None
        constants = [_constant(nodes, edge) for edge in node.input[: len(dtypes)]]
        if (guard := guard_for(node.op, constants)) is None:
            return None
        settings = ((k, v.SerializeToString()) for k, v in node.attr.items() if k[0] != "_")
        return _Guarded(guard, node.op, tuple(sorted(settings)))

    def _operand_dtypes(self, node: Any) -> Iterator[Any]:
        """Up to its first list of operands."""
        for operand in self._op_def(node.op).input_arg:
            if operand.type_list_attr or operand.number_attr:
                return
            yield tf.as_dtype(operand.type or self._dtype(node, operand.type_attr))

    def _dtype(self, node: Any, key: str) -> Any:
        """A SavedModel leaves out an attribute that has its default."""
        (default,) = (each.default_value for each in self._op_def(node.op).attr if each.name == key)
        return tf.as_dtype(node.attr.get(key, default).type)


def _pads_of_max_pools(nodes: Mapping[str, Any]) -> Iterator[str]:
    """The nodes that surround a max pool's input with -inf."""
    for pool in (node for node in nodes.values() if node.op.startswith("MaxPool")):
        node = nodes.get(pool.input[0].partition(":")[0])
        while node is not None and node.op in ("Transpose", "ExpandDims"):
            node = nodes.get(node.input[0].partition(":")[0])
        if node is not None and node.op == "PadV2" and _constant(nodes, node.input[2]) == -math.inf:
            yield node.name


def _pad_with_least(x: tf.Tensor, widths: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    """Calibration would stretch the int8 scale to reach -inf, and every value would become 0."""
    return tf.raw_ops.PadV2(input=x, paddings=widths, constant_values=tf.reduce_min(x))


def _wide_shape(x: Any) -> Any:
    """The converter makes some int64 shapes int32, and then refuses the ops that read them."""
    return tf.cast(tf.shape(x), tf.int64)


@cache
def _with_channels(rank: int, channels: int) -> Callable[[Any], Any]:
    return lambda x: tf.reshape(x, [*(tf.shape(x)[axis] for axis in range(rank - 1)), channels])


def _constant(nodes: Mapping[str, Any], edge: str) -> Array | None:
    """Its values, which are flat if it was reshaped or transposed."""
    if (node := nodes.get(edge.partition(":")[0])) is None:
        return None
    if node.op in ("Reshape", "Transpose"):
        values = _constant(nodes, node.input[0])
        return None if values is None else values.ravel()
    return tf.make_ndarray(node.attr["value"].tensor) if node.op == "Const" else None


def _shape_of(nodes: Mapping[str, Any], edge: str) -> list[int] | None:
    """If its last size is fixed, and another is not."""
    name, *place = edge.split(":")
    if not place or "_output_shapes" not in nodes[name].attr:
        return None
    shape = [dim.size for dim in nodes[name].attr["_output_shapes"].list.shape[int(place[-1])].dim]
    return shape if -1 in shape and shape[-1] > 0 else None


def _make_call(node: Any, signature: Any) -> None:
    node.op = "PartitionedCall"
    for key in [key for key in node.attr if key != "_output_shapes"]:
        del node.attr[key]
    node.attr["f"].func.name = signature.name
    node.attr["Tin"].list.type[:] = [argument.type for argument in signature.input_arg]
    node.attr["Tout"].list.type[:] = [result.type for result in signature.output_arg]

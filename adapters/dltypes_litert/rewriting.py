"""Put builtin ops in the place of some that LiteRT lacks, in a copy of a SavedModel's graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

# Abramowitz and Stegun, 7.1.26. The error is below 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
# Near 0, where that error would be large beside the value.
_ERF_SERIES = [
    (-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(7)
]


def _erf(x: Any) -> Any:
    size = tf.abs(x)
    far = 1 - tf.math.polyval([*_ERF_TERMS], 1 / (1 + _ERF_SCALE * size)) * tf.exp(-x * x)
    near = x * tf.math.polyval(_ERF_SERIES[::-1], x * x)
    return tf.where(size < 0.5, near, tf.where(x < 0, -far, far))


def _floor_divide(x: Any, y: Any) -> Any:
    """Exact for int64: each round takes some 22 more bits of the quotient from a float32."""
    rest, parts = x - x % y, []
    for _ in range(3):
        estimate = tf.round(tf.cast(rest, tf.float32) / tf.cast(y, tf.float32))
        parts.append(tf.cast(tf.clip_by_value(estimate, -(2.0**63), 2.0**63 - 2.0**39), tf.int64))
        rest -= parts[-1] * y
    return parts[0] + parts[1] + parts[2]


def _log1p(x: Any) -> Any:
    kept = tf.maximum(1 + x, x) - 1  # The maximum keeps the converter from cancelling the ones.
    return tf.where(kept == 0, x, tf.math.log(1 + x) * tf.where(kept == x, 1.0, x / kept))


def _expm1(x: Any) -> Any:
    return tf.where(tf.abs(x) < 0.5, tf.tanh(x / 2) * (tf.exp(x) + 1), tf.exp(x) - 1)


def _is_nan(x: Any) -> Any:
    return ~(x <= math.inf)


def _wide_shape(x: Any) -> Any:
    """The converter makes some int64 shapes int32, and then refuses the ops that read them."""
    return tf.cast(tf.shape(x), tf.int64)


_REPLACEMENTS: dict[tuple[str, Any], Callable[..., Any]] = {
    ("Erf", tf.float32): _erf,
    ("Expm1", tf.float32): _expm1,
    ("Log1p", tf.float32): _log1p,
    ("IsNan", tf.float32): _is_nan,
    ("FloorDiv", tf.int64): _floor_divide,
}
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative", "Conv3D")


def write_rewritten(source: Path, folder: Path) -> None:
    model = saved_model_pb2.SavedModel.FromString((source / "saved_model.pb").read_bytes())
    for meta_graph in model.meta_graphs:
        _Library(meta_graph.graph_def.library).rewrite()
    (folder / "saved_model.pb").write_bytes(model.SerializeToString())
    (folder / "variables").symlink_to((source / "variables").absolute(), target_is_directory=True)


class _Library:
    def __init__(self, library: Any) -> None:
        self._library = library
        self._traced = cache(self._trace)

    def rewrite(self) -> None:
        for function in list(self._library.function):
            self._rewrite(function)

    def _trace(self, body: Callable[..., Any], dtype: Any, count: int) -> Any:
        traced = tf.function(body, autograph=False)
        concrete = traced.get_concrete_function(*[tf.TensorSpec(None, dtype)] * count)
        self._library.function.append(concrete.function_def)
        return concrete.function_def.signature

    def _rewrite(self, function: Any) -> None:
        nodes, calls = {node.name: node for node in function.node_def}, set()
        for node in nodes.values():
            dtype = _dtype(node, "T")
            is_wide = node.op == "Shape" and _dtype(node, "out_type") is tf.int64
            if body := _wide_shape if is_wide else _REPLACEMENTS.get((node.op, dtype)):
                count = sum(not edge.startswith("^") for edge in node.input)
                _make_call(node, self._traced(body, dtype, count))
                calls.add(node.name)
            elif node.op in _CONVOLUTIONS and (shape := _shape_of(nodes, node.input[0])):
                # The converter infers shapes anew, and must find the number of channels.
                stated = function.node_def.add(name=f"{node.name}/channels", input=node.input[:1])
                _make_call(stated, self._traced(_with_channels(len(shape), shape[-1]), dtype, 1))
                node.input[0] = f"{stated.name}:output:0"

        def rerouted(edge: str) -> str:
            name, is_node, _ = edge.partition(":")
            return f"{name}:output:0" if is_node and name in calls else edge

        for node in nodes.values():
            node.input[:] = [*map(rerouted, node.input)]
        for key, edge in list(function.ret.items()):
            function.ret[key] = rerouted(edge)


def _dtype(node: Any, key: str) -> Any:
    """Looking up an attribute that is not there would add it."""
    return tf.as_dtype(node.attr[key].type) if key in node.attr and node.attr[key].type else None


@cache
def _with_channels(rank: int, channels: int) -> Callable[[Any], Any]:
    return lambda x: tf.reshape(x, [*(tf.shape(x)[axis] for axis in range(rank - 1)), channels])


def _shape_of(nodes: dict[str, Any], edge: str) -> list[int] | None:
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

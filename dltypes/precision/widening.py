"""Compute in float32 what was narrower or wider, with or without the old rounding."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from onnx import numpy_helper

from dltypes.core.dtype import HALVES, DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.errors import RunError
from dltypes.precision.net import (
    CONTROL,
    FLOAT32,
    MOVERS,
    Net,
    Node,
    Writer,
    attribute,
    graphs_of,
    op_of,
    rename_inputs,
    rewrite,
    stated_dtype,
    tensor_type,
)

_DTYPE_ATTRIBUTES = frozenset(
    "to dtype output_dtype output_datatype stash_type precision softmax_precision".split()
)


def widened(net: Net, dtypes: Collection[DType] = HALVES) -> Net:
    for node in (node for node in net.nodes() if op_of(node) == "BitCast"):
        for dtype in (net.dtypes.get(name) for name in (*node.input, *node.output)):
            if dtype in dtypes:
                message = (
                    f"`{node.name}` needs the bits of a {dtype}, so no other dtype can stand in"
                )
                raise RunError(message, "move that BitCast out of the model")
    net, code = net.copy(), FLOAT32.to("onnx")
    for name in [name for name, dtype in net.dtypes.items() if dtype in dtypes]:
        net.dtypes[name] = FLOAT32
        if name in net.weights:
            with np.errstate(over="ignore"):
                net.weights[name] = net.weights[name].astype(np.float32)
    for graph in graphs_of(net.graph):
        for value in (*graph.input, *graph.output):
            if stated_dtype(value) in dtypes:
                tensor_type(value).elem_type = code
        for entry in (entry for node in graph.node for entry in node.attribute):
            if entry.name in _DTYPE_ATTRIBUTES and ONNX_CODES.get(entry.i) in dtypes:
                entry.i = code
            elif entry.type == entry.TENSOR and ONNX_CODES.get(entry.t.data_type) in dtypes:
                with np.errstate(over="ignore"):
                    array = numpy_helper.to_array(entry.t).astype(np.float32)
                entry.t.CopyFrom(numpy_helper.from_array(array))
    return net


def faithful(narrow: Net, unbounded: bool = False) -> tuple[Net, dict[str, str]]:
    """Each node computes in float32, and its result is rounded once to its own dtype.

    Also returns, for each tensor that is rounded, the name of its value before that.
    With `unbounded`, a result loses its digits and keeps float32's range.
    """
    net, unrounded = widened(narrow), {}

    def round_outputs(node: Node, writer: Writer) -> bool:
        if op_of(node) in MOVERS or op_of(node) in CONTROL:
            return False
        writer.nodes.append(node)
        for index, name in enumerate(node.output):
            if (dtype := narrow.dtypes.get(name)) in HALVES:
                node.output[index] = unrounded[name] = net.fresh(f"{name}_unrounded")
                net.dtypes[unrounded[name]] = FLOAT32
                if unbounded:
                    _shorten(unrounded[name], dtype, name, writer)
                else:
                    writer.cast(writer.cast(unrounded[name], dtype), FLOAT32, name)
        return True

    rewrite(net, round_outputs)
    return net, unrounded


def _shorten(name: str, dtype: DType, into: str, writer: Writer) -> None:
    """By Veltkamp's splitting, which gives NaN for a value that is huge or infinite."""
    factor = np.array(float(dtype.eps or 0) / np.finfo(np.float32).eps + 1, np.float32)
    scaled = writer.add("Mul", [name, writer.net.constant("splitter", factor)])
    short = writer.add("Sub", [scaled, writer.add("Sub", [scaled, name])])
    writer.add("Where", [writer.add("IsNaN", [short]), name, short], into)


def without_copies(net: Net) -> Net:
    """Without the Casts and Identity nodes that change nothing."""
    net, same = net.copy(), dict[str, str]()
    outputs = {value.name for graph in graphs_of(net.graph) for value in graph.output}

    def drop(node: Node, _: Writer) -> bool:
        rename_inputs(node, same)
        is_idle = op_of(node) == "Cast" and (
            ONNX_CODES.get(attribute(node, "to")) is net.dtypes.get(node.input[0], False)
        )
        if (is_idle or op_of(node) == "Identity") and node.output[0] not in outputs:
            same[node.output[0]] = node.input[0]
            return True
        return False

    rewrite(net, drop)
    return net

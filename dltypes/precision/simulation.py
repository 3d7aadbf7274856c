"""Simulate 16-bit arithmetic in float32, and make random nodes repeatable."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import HALVES, DType
from dltypes.formats.onnx.schemas import RANDOM_OPS
from dltypes.ir.builder import Builder
from dltypes.ir.dtypes import FLOAT32, dtype_of
from dltypes.ir.nodes import attribute, nodes_of, op_of
from dltypes.precision.graph import CONTROL_FLOW, DATA_MOVEMENT

_NOISE_SIZE = 65_521
_NOISY = RANDOM_OPS - {"Multinomial"}


def round_results(
    new: Builder, dtypes: Mapping[str, DType], unbounded: bool
) -> dict[ir.Value, ir.Value]:
    """In a graph that was upcast, round each node's result once to the dtype that it had.

    Return the value before rounding for each rounded one. With `unbounded`, a result loses its
    digits and keeps float32's range.
    """
    halves = {name: dtype for name, dtype in dtypes.items() if dtype in HALVES}
    unrounded = {}
    for node in list(nodes_of(new.graph)) if halves else ():
        if op_of(node) in DATA_MOVEMENT or op_of(node) in CONTROL_FLOW:
            continue
        for x in node.outputs:
            if dtype := halves.get(str(x.name)):
                y = _shorten(new, x, dtype) if unbounded else new.cast(new.cast(x, dtype), FLOAT32)
                new.replace(x, y)
                unrounded[y] = x
    return unrounded


def _shorten(new: Builder, x: ir.Value, dtype: DType) -> ir.Value:
    """Round by Veltkamp's splitting, which gives NaN for a value that is huge or infinite."""
    factor = np.array(float(dtype.eps or 0) / np.finfo(np.float32).eps + 1, np.float32)
    scaled = new("Mul", x, new.constant(factor, f"{x.name}_splitter"))
    short = new("Sub", scaled, new("Sub", scaled, x))
    return new("Where", new("IsNaN", short), x, short)


def fix_random_numbers(new: Builder) -> None:
    """Read the numbers from a table, so that two models can be compared value by value."""
    for node in [node for node in nodes_of(new.graph) if op_of(node) in _NOISY]:
        if (dtype := dtype_of(node.outputs[0])) is None:
            continue
        op, random = node.op_type, np.random.default_rng(list(str(node.name).encode()))
        first, second = ("mean", "scale") if "Normal" in op else ("low", "high")
        draw = random.normal if "Normal" in op else random.uniform
        drawn = draw(attribute(node, first, 0), attribute(node, second, 1), _NOISE_SIZE)
        stored = (op == "Bernoulli" and dtype_of(node.inputs[0])) or dtype
        if node.inputs:
            shape = new("Shape", node.inputs[0])
        else:
            shape = new.constant(np.array(attribute(node, "shape"), np.int64))
        places = new("Mod", new("Range", 0, new("ReduceProd", shape, keepdims=0), 1), _NOISE_SIZE)
        noise = new("Reshape", new("Gather", drawn.astype(stored.to("numpy")), places), shape)
        if op == "Bernoulli":
            noise = new("Less", noise, node.inputs[0])
        new.replace(node.outputs[0], new.cast(noise, dtype))

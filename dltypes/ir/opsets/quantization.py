"""QuantizeLinear and DequantizeLinear at earlier opsets, and as plain arithmetic."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from dltypes.ir.dtypes import FLOAT32, data_type
from dltypes.ir.nodes import operand
from dltypes.ir.opsets.change import Change, Results, Unconvertible, int64
from dltypes.ir.opsets.downgrades import rule
from dltypes.ir.opsets.expansions import expansion


def _is_per_tensor(new: Change) -> bool:
    return new.dims(operand(new.node, 1)) in ((), (1,))


@rule(23, "DequantizeLinear")
def _output_like_scale(new: Change) -> Results:
    """The check of dtypes has shown that the two are alike."""
    return new.repeat(*new.node.inputs, output_dtype=None)


@rule(21, "QuantizeLinear")
def _dtype_by_zero_point(new: Change) -> Results | None:
    if new.get("block_size") or not new.get("output_dtype"):
        return None
    scale, zero = operand(new.node, 1), new.given(2)
    if zero is None:
        dtype, dims = data_type(new.type_of(new.node.outputs[0])), new.dims(scale)
        if None in dims:
            raise Unconvertible("`output_dtype` and a scale whose shape varies")
        zero = new.literal(np.zeros([dim or 0 for dim in dims], dtype.numpy()))
    return new.repeat(new.x, scale, zero, output_dtype=None, block_size=None)


@rule(13, "DequantizeLinear", "QuantizeLinear")
def _one_scale(new: Change) -> Results:
    if not _is_per_tensor(new):
        raise Unconvertible("a scale for each channel")
    return new.repeat(*new.node.inputs, axis=None)


def _for_each_element(new: Change, index: int) -> ir.Value:
    """The scale or the zero point in float32, so that it broadcasts to the input."""
    given = operand(new.node, index)
    value = new.as_type(given, new.type_of(given), FLOAT32)
    if not (block := new.get("block_size")) and _is_per_tensor(new):
        return new("Reshape", value, int64([]))
    rank = new.rank(new.x)
    axis = new.get("axis", 1) % rank
    if not block:
        return new("Reshape", value, int64([-1] + [1] * (rank - axis - 1)))
    places = new("Range", int64(0), new.size(new.x, axis), int64(1))
    return new("Gather", value, new("Div", places, int64(block)), axis=axis)


@expansion("DequantizeLinear")
def _dequantize(new: Change) -> Results:
    x = new.cast(new.x, FLOAT32)
    x = new("Sub", x, _for_each_element(new, 2)) if new.given(2) else x
    result = new("Mul", x, _for_each_element(new, 1))
    return new.as_type(result, FLOAT32, new.type_of(new.node.outputs[0]))


@expansion("QuantizeLinear")
def _quantize(new: Change) -> Results | None:
    dtype = new.type_of(new.node.outputs[0])
    if dtype.kind != "integer" or (dtype.bits or 0) < 8 or new.get("precision", 0) > 1:
        return None
    x = new.as_type(new.x, new.type_of(new.x), FLOAT32)
    steps = new("Round", new("Div", x, _for_each_element(new, 1)))
    steps = new("Add", steps, _for_each_element(new, 2)) if new.given(2) else steps
    limits = np.iinfo(dtype.name)
    ends = (new.number(end, FLOAT32) for end in (limits.min, limits.max))
    return new.cast(new("Clip", steps, *ends), dtype)

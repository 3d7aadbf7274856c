"""The explicit quantization that TensorRT takes: signed, symmetric QDQ before each product."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from dltypes.ir.builder import Builder
from dltypes.ir.dtypes import FLOAT32, set_dtype
from dltypes.ir.nodes import nodes_of, operand
from dltypes.precision.calibration import Range
from dltypes.precision.integer_products import IntegerProducts
from dltypes.precision.quantization import TINY, Weight, dequantized, symmetric_int8
from dltypes.precision.weights import remove_unused_constants
from dltypes.protocols import Array


def apply_symmetric_qdq(
    model: ir.Model,
    weights: Collection[Weight],
    products: IntegerProducts,
    ranges: Mapping[str, Range],
    channel_peaks: Mapping[str, Array],
) -> None:
    """An activation gets one scale, from calibration, and a weight one for each channel."""
    new, owners = Builder(model.graph), {n.name: w for w in weights for n in w.readers}
    rounded: dict[object, ir.Value] = {}
    for node in [node for node in nodes_of(model.graph) if node.name in owners]:
        weight, x = owners[node.name], operand(node)
        factors = products.factors(weight) if weight.is_matmul else None
        if (key := (node.graph, x, factors is None)) not in rounded:
            smooth, peak = x, ranges[str(x.name)].peak
            if factors is not None:
                smooth = new("Mul", x, new.constant(1 / factors, f"{x.name}_smoothing"))
                peak = float((channel_peaks[str(x.name)] / factors).max())
            grid = [
                new.constant(np.array(max(peak / 127, TINY), np.float32), f"{x.name}_scale"),
                new.constant(np.array(0, np.int8), f"{x.name}_zero_point"),
            ]
            rounded[key] = new("DequantizeLinear", new("QuantizeLinear", smooth, *grid), *grid)
        if (own := (node.graph, weight)) not in rounded:
            array = weight.array
            if factors is not None:
                array = (
                    products.smoothed(weight).T if weight.axis == 0 else products.smoothed(weight)
                )
            values, scale = symmetric_int8(array, weight.axis)
            packed = new.constant(values, f"{weight.name}_int8")
            rounded[own] = dequantized(new, packed, scale, weight.axis)
        for place, value in enumerate((rounded[key], rounded[own])):
            set_dtype(value, FLOAT32)
            node.replace_input_with(place, value)
        node.prepend(new.pending)
        new.pending = []
    remove_unused_constants(model)

"""Convolutions in 8 bits with measured scales, by ONNX Runtime's QDQ quantizer."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx

from dltypes_onnx.precision.files import adopt
from dltypes_onnx.precision.integers import Weight
from dltypes_onnx.precision.net import Net, op_of
from dltypes_onnx.precision.watching import Range

# Between two quantized tensors, these need no float either.
_GLUE = ("Relu", "Clip", "Add", "MaxPool", "GlobalAveragePool", "Concat")


def is_measured(net: Net, weight: Weight, ranges: Mapping[str, Range]) -> bool:
    """Only nodes of the main graph, with constant biases and finite ranges, can be static."""
    main = {node.name for node in net.graph.node}
    return all(
        node.name in main
        and all(name in net.weights for name in filter(None, node.input[1:]))
        and all(_is_finite(ranges, name) for name in (node.input[0], node.output[0]))
        for node in weight.readers
    )


def _is_finite(ranges: Mapping[str, Range], name: str) -> bool:
    seen = ranges.get(name, Range())
    return bool(np.isfinite([seen.low, seen.high]).all()) and not seen.has_nan


def with_static(net: Net, weights: Collection[Weight], ranges: Mapping[str, Range]) -> Net:
    from onnxruntime import quantization as tools

    convolutions = {node.name for weight in weights for node in weight.readers}
    chosen, tensors, embedded = [], set[str](), set[str]()
    for node in net.graph.node:
        data = node.input[:1] if op_of(node) in ("Conv", "Clip") else node.input
        is_glue = (
            op_of(node) in _GLUE and tensors.issuperset(data) and _is_finite(ranges, node.output[0])
        )
        if node.name in convolutions or (is_glue and len(node.output) == 1):
            chosen.append(node)
            tensors.update([*data, node.output[0]])
            embedded.update(node.input)
    bounds = {
        name: tuple(np.array(end, np.float32) for end in (ranges[name].low, ranges[name].high))
        for name in tensors
    }
    model = onnx.shape_inference.infer_shapes(net.outline(embedded))
    tools.quant_utils.add_infer_metadata(model)
    quantizer = tools.QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        weight_qType=tools.QuantType.QUInt8,
        activation_qType=tools.QuantType.QUInt8,
        tensors_range=tools.TensorsData(tools.CalibrationMethod.MinMax, bounds),
        nodes_to_quantize=[node.name for node in chosen],
        nodes_to_exclude=[],
        op_types_to_quantize=["Conv", *_GLUE],
        extra_options={},
    )
    result = adopt(quantizer.quantize_model(), net)
    # It signs the model, and marks it as inferred.
    result.model.producer_name = net.model.producer_name
    result.model.producer_version = net.model.producer_version
    del result.model.metadata_props[:]
    result.model.metadata_props.extend(net.model.metadata_props)
    return result

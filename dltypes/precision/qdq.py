"""Static quantization of convolutions to the QDQ form, by ONNX Runtime's quantizer."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from dltypes.ir.nodes import op_of, operand
from dltypes.precision.calibration import Range
from dltypes.precision.files import with_weights
from dltypes.precision.quantization import Weight
from dltypes.precision.weights import array_of, without_weights
from dltypes.protocols import registry

# Between two quantized tensors, these need no float either.
_GLUE = ("Relu", "Clip", "Add", "MaxPool", "GlobalAveragePool", "Concat")


def is_calibrated(model: ir.Model, weight: Weight, ranges: Mapping[str, Range]) -> bool:
    """Only nodes of the main graph, with constant biases and finite ranges, can be static."""
    return all(
        node.graph is model.graph
        and all(array_of(x) is not None for x in node.inputs[1:] if x)
        and all(has_range(ranges, x) for x in (operand(node), node.outputs[0]))
        for node in weight.readers
    )


def has_range(ranges: Mapping[str, Range], x: ir.Value) -> bool:
    observed = ranges.get(str(x.name), Range())
    return bool(np.isfinite([observed.low, observed.high]).all()) and not observed.has_nan


def with_qdq(model: ir.Model, weights: Collection[Weight], ranges: Mapping[str, Range]) -> ir.Model:
    convolutions = {node.name for weight in weights for node in weight.readers}
    chosen, tensors, embedded = [], set[str](), set[str]()
    for node in model.graph:
        op, inputs = op_of(node), [str(x.name) for x in node.inputs if x]
        data = inputs[:1] if op in ("Conv", "Clip") else inputs
        is_glue = op in _GLUE and tensors.issuperset(data) and has_range(ranges, node.outputs[0])
        if node.name in convolutions or (is_glue and len(node.outputs) == 1):
            chosen.append(str(node.name))
            tensors.update([*data, str(node.outputs[0].name)])
            embedded.update(inputs)
    quantized = registry.runtime().quantize_static(
        without_weights(model, embedded).SerializeToString(),
        chosen,
        ("Conv", *_GLUE),
        {name: (ranges[name].low, ranges[name].high) for name in tensors},
    )
    result = with_weights(onnx.load_from_string(quantized), model)
    # The quantizer signs the model, and marks it as inferred.
    result.producer_name, result.producer_version = model.producer_name, model.producer_version
    result.metadata_props.clear()
    result.metadata_props.update(model.metadata_props)
    return result

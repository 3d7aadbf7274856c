"""Convolutions in 8 bits with measured scales, by ONNX Runtime's QDQ quantizer."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx

from dltypes.precision.files import adopt
from dltypes.precision.integers import Weight
from dltypes.precision.net import Net, op_of
from dltypes.precision.watching import Range
from dltypes.protocols import registry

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
    quantized = registry.runtime().quantize_static(
        net.outline(embedded).SerializeToString(),
        [node.name for node in chosen],
        ("Conv", *_GLUE),
        {name: (ranges[name].low, ranges[name].high) for name in tensors},
    )
    result = adopt(onnx.load_from_string(quantized), net)
    # It signs the model, and marks it as inferred.
    result.model.producer_name = net.model.producer_name
    result.model.producer_version = net.model.producer_version
    del result.model.metadata_props[:]
    result.model.metadata_props.extend(net.model.metadata_props)
    return result

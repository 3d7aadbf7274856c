"""ONNX graphs from text. Importing this loads no framework."""

import numpy as np
from onnx import parser

from tests.support.releases import tensor_proto

RANDOM = np.random.default_rng(0)


def model_of(text, opset=20, **weights):
    """A weight that is given as a shape is random."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')
    for name, value in weights.items():
        array = RANDOM.standard_normal(value, np.float32) if isinstance(value, tuple) else value
        model.graph.initializer.append(tensor_proto(array, name))
    return model


def ints(*values):
    return np.array(values, np.int64)

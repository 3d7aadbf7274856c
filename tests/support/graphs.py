"""Small ONNX graphs, built with ONNX's own helpers."""

import json
import re

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.releases import at_least

OPSET = 23 if at_least("onnxruntime", "1.23") else 22
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
value = helper.make_tensor_value_info


def model(inputs, outputs, nodes=(), initializers=()):
    graph = helper.make_graph(list(nodes), "test", inputs, outputs, list(initializers))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def save(path, *args, **kwargs):
    onnx.save(model(*args, **kwargs), path)
    return path


def parsed(inputs, body, outputs=None, opset=OPSET):
    """From ONNX's text syntax, with shorthand for constants: `3`, `0.5`, `[1, 2]`, and `W(2, 3)`
    for a float weight. Unless `outputs` declares them, the last node's are the graph's."""
    weights = []

    def constant(found):
        text = found[0]
        if text.startswith("W"):
            array = np.random.default_rng(0).random(json.loads(f"[{text[2:-1]}]"), np.float32)
        else:
            array = np.array(json.loads(text), np.float32 if "." in text else np.int64)
        weights.append(numpy_helper.from_array(array, f"c{len(weights)}"))
        return weights[-1].name

    literal = (
        r"W\([\d, ]*\)|(?<=[( ])(\[[-\d., ]*\]|-?\d[\d.]*)(?=[,)])(?![^<>{}()]*>)(?![^\[(]*\])"
    )
    body = re.sub(literal, constant, body)
    domains = f'"" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3, "local" : 1'
    text = (
        f"<ir_version: 10, opset_import: [{domains}]> g ({inputs}) => ({outputs or ''}) {{{body}}}"
    )
    # The parser takes a dim in quotes only from onnx 1.19.
    quoted = re.findall(r'(?<=[\[ ])"([^"]+)"(?=[],])', f"{inputs} {outputs}")
    for index, name in enumerate(quoted):
        text = text.replace(f'"{name}"', f"quoted_{index}_")
    result = onnx.parser.parse_model(text)
    for port in (*result.graph.input, *result.graph.output):
        for dim in port.type.tensor_type.shape.dim:
            if dim.dim_param.startswith("quoted_"):
                dim.dim_param = quoted[int(dim.dim_param.split("_")[1])]
    result.graph.initializer.extend(weights)
    for node in result.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    if outputs is None:
        names = filter(None, result.graph.node[-1].output)
        result.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return result

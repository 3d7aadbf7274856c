"""A graph that is broken or extreme gets findings from every table, and no traceback."""

import random

import onnx
from onnx import helper

from dltypes import DLTypesError, check, signature
from dltypes.checking import confirm
from tests.support import graphs
from tests.support.node_cases import node_cases

TARGETS = ("tensorrt", "onnxruntime-cuda")
VALUES = (0, -1, 7, 0.5, "x", [1, 2, 3], ["a"], [0.5])


def damaged(model, rng):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    node, port = rng.choice(model.graph.node), rng.choice([*model.graph.input, *model.graph.output])
    match rng.randrange(8):
        case 0 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.CopyFrom(helper.make_attribute(attribute.name, rng.choice(VALUES)))
        case 1:
            del rng.choice([node.input, node.output, node.attribute])[-1:]
        case 2 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", "nothing"])
        case 3:
            node.op_type = rng.choice(node_cases()).model.graph.node[0].op_type
        case 4:
            port.type.tensor_type.elem_type = rng.randrange(30)
        case 5:
            port.type.tensor_type.ClearField("shape")
        case 6:
            node.domain = rng.choice(["com.microsoft", "ai.onnx.ml", "other"])
        case _:
            model.opset_import[0].version = rng.randrange(32)
    return model


def test_a_damaged_graph_raises_nothing_but_a_clear_error(sample_size, monkeypatch):
    monkeypatch.setattr(confirm, "MAX_NODES", -1)
    rng, verdicts = random.Random(0), set()
    cases = [case for case in node_cases() if len(case.model.graph.node) < 10]
    for case in rng.choices(cases, k=sample_size(80, 3000)):
        try:
            report = check(damaged(damaged(case.model, rng), rng), target=TARGETS)
        except DLTypesError:
            continue
        verdicts |= {result.verdict for result in report.models[0].targets}
    assert verdicts == {"supported", "unsupported", "unchecked"}


def test_a_profile_of_many_inputs_is_quick_to_find():
    ports = [graphs.value(f"x{i}", graphs.FLOAT, [None, 8, None]) for i in range(64)]
    inputs = {port.name: "f32[batch, 8, past]" for port in ports}
    contract = signature(inputs=inputs, require=["batch <= 4", "0 <= past <= 4096"])
    report = check(graphs.model(ports, ports), against=contract, target="tensorrt")
    assert set(report.models[0].targets[0].profile.max.values()) == {(4, 8, 4096)}

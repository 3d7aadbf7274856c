"""A small graph together with the tensors that it is run on."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.graphs import OPSET
from tests.support.releases import tensor_proto


@dataclass(frozen=True)
class Specimen:
    """Of the `tensors`, those in `constants` are stored in the file, and the others are inputs."""

    nodes: tuple
    tensors: dict
    constants: frozenset
    opset: int = OPSET

    @property
    def op(self):
        return "+".join(("ms." if n.domain else "") + n.op_type for n in self.nodes)

    @property
    def feeds(self):
        used = {name for node in self.nodes for name in node.input}
        return {n: x for n, x in self.tensors.items() if n in used and n not in self.constants}

    def model(self, dim=lambda name, axis, size: size):
        """`dim` gives each input's dims, as numbers or names."""
        inputs = [
            helper.make_tensor_value_info(
                name,
                tensor_proto(x).data_type,
                [dim(name, axis, size) for axis, size in enumerate(x.shape)],
            )
            for name, x in self.feeds.items()
        ]
        weights = [tensor_proto(self.tensors[n], n) for n in sorted(self.constants)]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.nodes[-1].output if name]
        graph = helper.make_graph(self.nodes, "specimen", inputs, outputs, weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=12 if OPSET > 22 else 10)

    def __str__(self):
        def shown(name):
            if (x := self.tensors.get(name)) is None:
                return name or "-"
            is_short = name in self.constants and x.size <= 8 and x.ndim < 2 and x.dtype.kind == "i"
            return str(x.tolist()) if is_short and x.size else f"{x.dtype}{list(x.shape)}"

        def line(node):
            values = ((a.name, helper.get_attribute_value(a)) for a in node.attribute)
            attributes = " ".join(f"{name}={str(value)[:40]}" for name, value in values)
            inputs = ", ".join(map(shown, node.input))
            return f"{','.join(node.output)} = {node.op_type}<{attributes}>({inputs})"

        return f"opset {self.opset}: " + "; ".join(map(line, self.nodes))


class Weight:
    """Marks an array as a constant."""

    def __init__(self, array, dtype=None):
        self.array = np.asarray(array, dtype)


def single(op, *given, outputs=1, domain="com.microsoft", version=OPSET, **attributes):
    """One node. `outputs` is a count, or says of each output whether it is wanted."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(given)]
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{i}" if is_wanted else "" for i, is_wanted in enumerate(wanted)]
    named = {name: x for name, x in zip(names, given, strict=True) if name}
    return Specimen(
        (helper.make_node(op, names, results, "node", domain=domain, **attributes),),
        {name: x.array if isinstance(x, Weight) else x for name, x in named.items()},
        frozenset(name for name, x in named.items() if isinstance(x, Weight)),
        version,
    )


def of_model(model, feeds):
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    return Specimen(tuple(model.graph.node), feeds | weights, frozenset(weights), opset)

"""An ONNX file as a `Net`, and back."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes import common as passes

from dltypes.core.dtype_names import ONNX_CODES, from_array_dtype
from dltypes.errors import RunError
from dltypes.ir import serialize
from dltypes.precision.dtypes import find_dtypes
from dltypes.precision.net import INNER, Net, Node, Writer, graphs_of, op_of, rewrite
from dltypes.precision.options import GraphFile
from dltypes.protocols import Array

# In earlier ones, each weight must be an input too.
_OLDEST_IR = 4
# The first that has every op with which tensors are measured.
OLDEST_OPSET = 11


def load(file: GraphFile) -> Net:
    proto = onnx.load(file.path, "protobuf", load_external_data=False)
    if any(graph.sparse_initializer for graph in graphs_of(proto.graph)):
        raise RunError("it has sparse weights", "store them dense")
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, file.path.parent)
    model.ir_version = max(model.ir_version, _OLDEST_IR)
    for step in (
        passes.InlinePass,
        passes.RemoveInitializersFromInputsPass,
        passes.TopologicalSortPass,
    ):
        step()(model)
    model.opset_imports.setdefault("", OLDEST_OPSET)
    _name_nodes(model)
    _separate_outputs(model)
    passes.RemoveUnusedNodesPass()(model)
    names = _make_names_unique(model)
    weights = _take_weights(model)
    dtypes = {name: from_array_dtype(array.dtype) for name, array in weights.items()}
    net = Net(ir.to_proto(model), weights, dtypes, names)
    find_dtypes(net, file.dtypes)
    rewrite(net, _cast_for_cast_like)
    net.drop_unused_weights()
    return net


def save(net: Net, path: Path, weights_name: str) -> None:
    net = net.copy()
    for graph in graphs_of(net.graph):
        del graph.value_info[:]
    model = ir.from_proto(net.outline())
    for value in [value for value in model.graph.inputs if value.name in net.weights]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(net.weights[str(value.name)], name=value.name)
        model.graph.register_initializer(value)
    _drop_last_identities(model)
    serialize.save_as_it_is(model, path, weights_name)


def adopt(model: onnx.ModelProto, net: Net) -> Net:
    """An outline of the net that another tool has edited, as a net again."""
    inputs = [value for value in model.graph.input if value.name not in net.weights]
    weights = {v.name: net.weights[v.name] for v in model.graph.input if v.name in net.weights}
    ordered = ir.from_proto(model)
    passes.TopologicalSortPass()(ordered)
    names = _make_names_unique(ordered)
    weights |= _take_weights(ordered)
    result = Net(ir.to_proto(ordered), weights, {}, names | net.names)
    del result.graph.input[:]
    result.graph.input.extend(inputs)
    result.dtypes = {name: from_array_dtype(array.dtype) for name, array in weights.items()}
    for graph in graphs_of(result.graph):
        del graph.value_info[:]
    result.drop_unused_weights()
    find_dtypes(result, net.dtypes)
    return result


def at_opset(net: Net, opset: int) -> Net:
    """The net itself where it is that new already, or where ONNX cannot convert it."""
    if net.opsets.get("", opset) >= opset:
        return net
    try:
        model = onnx.version_converter.convert_version(net.outline(), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return net
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed)
    # The converter fills in dims of its own naming.
    del model.graph.output[:]
    model.graph.output.extend(net.graph.output)
    return adopt(model, net)


def _separate_outputs(model: ir.Model) -> None:
    for graph in model.graphs():
        copies: dict[ir.Value, ir.Value] = {}
        for index, value in enumerate(graph.outputs):
            if graph is model.graph and value.is_graph_input():
                continue
            if graph is not model.graph or value not in copies:
                graph.append(node := ir.node("Identity", [value]))
                copy = copies[value] = node.outputs[0]
                copy.type, copy.shape = value.type, value.shape
                if graph is model.graph:
                    name, value.name = value.name, _unused(model, f"{value.name}{INNER}")
                    copy.name = name
                else:
                    copy.name = f"{value.name}_out"
                node.name = f"Identity_{copy.name}"
            graph.outputs[index] = copies[value]


def _unused(model: ir.Model, name: str) -> str:
    while name in model.graph.initializers:
        name += "_"
    return name


def _drop_last_identities(model: ir.Model) -> None:
    for graph in model.graphs():
        for index, output in enumerate(graph.outputs):
            node = output.producer()
            if node is None or node.op_type != "Identity" or list(graph.outputs).count(output) > 1:
                continue
            value = node.inputs[0]
            if value and value.producer() and value.graph is graph and not value.is_graph_output():
                name, value.type, value.shape = output.name, output.type, output.shape
                graph.outputs[index] = value
                output.replace_all_uses_with(value)
                graph.remove(node, safe=True)
                value.name = name


def _name_nodes(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        node.name = node.name or f"{node.op_type}_{node.outputs[0].name}"


def _make_names_unique(model: ir.Model) -> set[str]:
    values: dict[ir.Value, None] = dict.fromkeys([*model.graph.inputs, *model.graph.outputs])
    nodes = [node for graph in model.graphs() for node in graph]
    for graph in model.graphs():
        values |= dict.fromkeys([*graph.inputs, *graph.initializers.values()])
    values |= dict.fromkeys(value for node in nodes for value in node.outputs)
    _name_nodes(model)
    groups: list[Iterable[ir.Value | ir.Node]] = [values, nodes]
    taken = {each.name for group in groups for each in group if each.name}
    for group in groups:
        seen = set()
        for each in group:
            if each.name and each.name in seen:
                names = (f"{each.name}_{number}" for number in range(1, len(taken) + 2))
                taken.add(name := next(name for name in names if name not in taken))
                each.name = name
            seen.add(each.name)
    return taken


def _take_weights(model: ir.Model) -> dict[str, Array]:
    """Constants too. Strings and packed types stay in the graph: no precision changes them."""
    weights = {}
    for graph in list(model.graphs()):
        constants = [node for node in graph if (node.domain, node.op_type) == ("", "Constant")]
        for value in [*graph.initializers.values(), *(node.outputs[0] for node in constants)]:
            tensor = ir.convenience.get_const_tensor(value)
            if tensor is None or (ONNX_CODES[tensor.dtype].bits or 0) < 8:
                if tensor is not None and isinstance(tensor, ir.ExternalTensor):
                    value.const_value = ir.external_data.convert_tensors_from_external([tensor])[0]
                continue
            weights[str(value.name)] = np.asarray(tensor.numpy())
            if node := value.producer():
                graph.remove(node)
            else:
                del graph.initializers[str(value.name)]
    return weights


def _cast_for_cast_like(node: Node, writer: Writer) -> None:
    """So that one op casts, and one attribute states each dtype."""
    if op_of(node) == "CastLike" and (dtype := writer.net.dtypes.get(node.input[1])):
        node.op_type = "Cast"
        del node.input[1]
        node.attribute.append(helper.make_attribute("to", dtype.to("onnx")))

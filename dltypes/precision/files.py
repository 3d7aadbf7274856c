"""Load an ONNX file into the form that `graph.py` describes, and save it again."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from dltypes.errors import RunError
from dltypes.ir import serialize
from dltypes.ir.builder import bypass, store, unused_name
from dltypes.ir.cleanup import clear_value_info
from dltypes.ir.dtypes import dtype_of, dtypes_of
from dltypes.ir.nodes import nodes_of, op_of, operand, values_of
from dltypes.precision.graph import INNER, clone
from dltypes.precision.options import GraphFile
from dltypes.precision.type_inference import graphs_in, infer_dtypes
from dltypes.precision.weights import (
    constants_of,
    is_unpacked,
    remove_unused_constants,
    without_weights,
)

# In earlier ones, each weight must be an input too.
_OLDEST_IR = 4
# The first that has every op that calibration uses.
OLDEST_OPSET = 11


def load(file: GraphFile) -> ir.Model:
    proto = onnx.load(file.path, "protobuf", load_external_data=False)
    if any(graph.sparse_initializer for graph in graphs_in(proto.graph)):
        raise RunError("it has sparse weights", "store them dense")
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, file.path.parent)
    model.ir_version = max(model.ir_version, _OLDEST_IR)
    passes.InlinePass()(model)
    passes.RemoveInitializersFromInputsPass()(model)
    passes.TopologicalSortPass()(model)
    model.opset_imports.setdefault("", OLDEST_OPSET)
    _name_nodes(model)
    _add_output_identities(model)
    passes.RemoveUnusedNodesPass()(model)
    _make_names_unique(model)
    _lift_constants(model)
    # The other tensors would keep the whole message in memory.
    for node in nodes_of(model.graph):
        for key, entry in list(node.attributes.items()):
            if entry.type == ir.AttributeType.TENSOR:
                node.attributes[key] = ir.AttrTensor(key, _detached(entry.as_tensor()))
    infer_dtypes(model, file.dtypes)
    # So that one op casts, and one attribute states each dtype.
    for node in nodes_of(model.graph):
        if op_of(node) == "CastLike" and (dtype := dtype_of(node.inputs[1])):
            node.op_type = "Cast"
            node.resize_inputs(1)
            node.attributes.add(ir.AttrInt64("to", dtype.to("onnx")))
    remove_unused_constants(model)
    return _settled(model)


def save(model: ir.Model, path: Path, weights_name: str) -> None:
    model = clone(model)
    clear_value_info(model)
    _remove_output_identities(model)
    serialize.save_as_it_is(model, path, weights_name)


def with_weights(proto: onnx.ModelProto, source: ir.Model) -> ir.Model:
    """Load what another tool has made of `without_weights(source)`."""
    model = ir.from_proto(proto)
    graph, arrays = model.graph, {value.name: a for value, a in constants_of(source).items()}
    passes.TopologicalSortPass()(model)
    _make_names_unique(model)
    weights = [store(value, arrays[value.name]) for value in graph.inputs if value.name in arrays]
    for value in weights:
        graph.inputs.remove(value)
    others = list(graph.initializers.values())
    graph.initializers.clear()
    for value in (*weights, *others):
        graph.register_initializer(value)
    _lift_constants(model)
    remove_unused_constants(model)
    infer_dtypes(model, dtypes_of(source))
    return _settled(model)


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """Raise the opset. Return the model itself if it is that new, or if ONNX cannot convert it."""
    if model.opset_imports.get("", opset) >= opset:
        return model
    before = without_weights(model)
    try:
        after = onnx.version_converter.convert_version(before, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return model
    needed = onnx.helper.find_min_ir_version_for(after.opset_import, ignore_unknown=True)
    after.ir_version = max(after.ir_version, needed)
    # The converter fills in dims of its own naming.
    del after.graph.output[:]
    after.graph.output.extend(before.graph.output)
    return with_weights(after, model)


def _settled(model: ir.Model) -> ir.Model:
    """Return a clone that alone holds the weights, and that lists consumers in graph order."""
    result = clone(model)
    for value in model.graph.initializers.values():
        value.const_value = None
    return result


def _add_output_identities(model: ir.Model) -> None:
    taken = set(values_of(model.graph))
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
                    copy.name, value.name = value.name, unused_name(f"{value.name}{INNER}", taken)
                else:
                    copy.name = f"{value.name}_out"
                node.name = f"Identity_{copy.name}"
            graph.outputs[index] = copies[value]


def _remove_output_identities(model: ir.Model) -> None:
    """IdentityEliminationPass would also remove those that the user's file has."""
    for graph in model.graphs():
        for index, output in enumerate(graph.outputs):
            node = output.producer()
            if node is None or node.op_type != "Identity" or graph.outputs.count(output) > 1:
                continue
            value = operand(node)
            if value.producer() and value.graph is graph and not value.is_graph_output():
                value.name, value.type, value.shape = output.name, output.type, output.shape
                graph.outputs[index] = value
                bypass(node, value)


def _name_nodes(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        node.name = node.name or f"{node.op_type}_{node.outputs[0].name}"


def _make_names_unique(model: ir.Model) -> None:
    """NameFixPass would let two subgraphs use one name."""
    values: dict[ir.Value, None] = dict.fromkeys([*model.graph.inputs, *model.graph.outputs])
    nodes = [node for graph in model.graphs() for node in graph]
    for graph in model.graphs():
        values |= dict.fromkeys([*graph.inputs, *graph.initializers.values()])
    values |= dict.fromkeys(value for node in nodes for value in node.outputs)
    _name_nodes(model)
    groups: list[list[ir.Value | ir.Node]] = [[*values], [*nodes]]
    taken = {each.name for group in groups for each in group if each.name}
    for group in groups:
        used = set()
        for each in group:
            if each.name and each.name in used:
                each.name = unused_name(each.name, taken)
            used.add(each.name)


def _lift_constants(model: ir.Model) -> None:
    """Make each initializer and Constant an initializer of the main graph that holds an array."""
    for graph in list(model.graphs()):
        outputs = [node.outputs[0] for node in graph if op_of(node) == "Constant"]
        for value in [*graph.initializers.values(), *outputs]:
            if (tensor := ir.convenience.get_const_tensor(value)) is None:
                continue
            if not is_unpacked(tensor.dtype):
                if value.is_initializer():
                    value.const_value = _detached(tensor)
                continue
            # With its byte order stated, a dtype is not NumPy's own, and sessions would copy it.
            lifted = store(ir.Value(name=value.name), tensor.numpy().view(tensor.dtype.numpy()))
            value.replace_all_uses_with(lifted)
            if node := value.producer():
                graph.remove(node)
                node.attributes.clear()
            else:
                del graph.initializers[str(value.name)]
            model.graph.register_initializer(lifted)


def _detached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Copy a tensor out of the message or the file that holds it."""
    if isinstance(tensor, ir.ExternalTensor):
        return ir.external_data.convert_tensors_from_external([tensor])[0]
    return ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor))

"""The form in which this package holds a model, and what its passes ask of one.

`files.load` gives that form. Names are unique over all subgraphs, so a name stands for the same
tensor or node in every clone. Constants are initializers of the main graph, each graph's outputs
come from Identity nodes, and each tensor has its dtype, where that is known.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Collection, Iterable

import onnx
import onnx_ir as ir

from dltypes.core.dtype import DTYPES, HALVES, DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.ir.builder import data_type
from dltypes.ir.cleanup import clear_value_info
from dltypes.ir.nodes import nodes_of, op_of, values_of
from dltypes.protocols import Array

FLOAT32, FLOAT64 = DTYPES["float32"], DTYPES["float64"]
FLOATS = (*HALVES, FLOAT32, FLOAT64)

# These return values of their float inputs as they are.
DATA_MOVEMENT = frozenset(
    "CenterCropPad Compress Concat DepthToSpace Dropout Expand Flatten Gather GatherElements "
    "GatherND GlobalMaxPool Identity Max MaxPool Min Pad ReduceMax ReduceMin Relu Reshape "
    "ReverseSequence Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unsqueeze "
    "Where".split()
)
SHAPE_OPS = ("Shape", "Size")
CONTROL_FLOW = ("If", "Loop", "Scan")

# What an output's name ends in, on the tensor that its Identity reads.
INNER = ".inner"
# A larger constant is a weight: no op needs its values to know a shape.
SMALL = 1024


def clone(model: ir.Model) -> ir.Model:
    """Copy the graph, and share the weights.

    A graph is full of reference cycles, so it outlives its model until the collector runs. The
    weights are let go at once, or the trials of a search would pile them up.
    """
    result = model.clone()
    weakref.finalize(result, _release_weights, result.graph)
    return result


def _release_weights(graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        value.const_value = None


def dtype_of(value: ir.Value | None) -> DType | None:
    """Return a tensor's dtype, if it is known. A sequence or an optional has none."""
    kind = value.type if value else None
    return ONNX_CODES.get(kind.dtype) if isinstance(kind, ir.TensorType) else None


def set_dtype(value: ir.Value, dtype: DType) -> None:
    """Give the value a new type object, since clones share the old one."""
    kind, value.type = value.type, None
    if kind and (kind.denotation or not isinstance(kind, ir.TensorType)):
        value.type = copy.deepcopy(kind)
    value.dtype = data_type(dtype)


def dtypes_of(model: ir.Model) -> dict[str, DType]:
    values = values_of(model.graph).items()
    return {name: dtype for name, value in values if (dtype := dtype_of(value))}


def is_float(value: ir.Value | None) -> bool:
    return dtype_of(value) in FLOATS


def floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value and is_float(value)]


def is_unpacked(dtype: ir.DataType) -> bool:
    """Strings and packed dtypes are left alone, since no precision changes them."""
    return (ONNX_CODES[dtype].bits or 0) >= 8


def array_of(value: ir.Value | None) -> Array | None:
    tensor = value.const_value if value else None
    return tensor.numpy() if tensor is not None and is_unpacked(tensor.dtype) else None


def constants_of(model: ir.Model) -> dict[ir.Value, Array]:
    values = model.graph.initializers.values()
    return {value: array for value in values if (array := array_of(value)) is not None}


def float_constants(model: ir.Model) -> dict[ir.Value, Array]:
    return {value: array for value, array in constants_of(model).items() if is_float(value)}


def is_weight(value: ir.Value | None) -> bool:
    return (array := array_of(value)) is not None and array.size > SMALL


def reads_weight(node: ir.Node) -> bool:
    return any(map(is_weight, node.inputs))


def readers(value: ir.Value) -> list[ir.Node]:
    """Return the consumers that read its elements. In a new clone, they are in graph order."""
    return [node for node in value.consumers() if op_of(node) not in SHAPE_OPS]


def data_dependent(model: ir.Model) -> set[ir.Value]:
    """Return the tensors that depend on the inputs' values, and not on their sizes alone."""
    found = {value for graph in model.graphs() for value in graph.inputs}
    for node in nodes_of(model.graph):
        is_fed = op_of(node) not in SHAPE_OPS and not found.isdisjoint(node.inputs)
        if is_fed or op_of(node) in CONTROL_FLOW or node.op_type.startswith("Random"):
            found.update(node.outputs)
    return found


def original_name(value: ir.Value) -> str:
    """Return the tensor's name in the user's file."""
    return str(value.name).removesuffix(INNER)


def add_output(
    graph: ir.Graph, value: ir.Value, shape: list[int | None] | None = None, dtype: DType = FLOAT32
) -> str:
    set_dtype(value, dtype)
    if shape is not None:
        value.shape = ir.Shape(shape)
    graph.outputs.append(value)
    return str(value.name)


def remove_unused_constants(model: ir.Model) -> None:
    for value in constants_of(model):
        if not value.uses():
            del model.graph.initializers[str(value.name)]


def weights_to_inputs(model: ir.Model, embedded: Collection[str] = ()) -> dict[str, Array]:
    """Turn the weights into inputs, apart from those in `embedded`, and return their arrays."""
    arrays = {}
    for value, array in constants_of(model).items():
        if array.size > SMALL and (name := str(value.name)) not in embedded:
            arrays[name], value.const_value = array, None
            model.graph.inputs.append(model.graph.initializers.pop(name))
    return arrays


def without_weights(
    model: ir.Model, embedded: Collection[str] = (), typed: Collection[str] = ()
) -> onnx.ModelProto:
    """Serialize a model for ONNX's own tools, with its weights as inputs."""
    model = clone(model)
    clear_value_info(model, typed)
    weights_to_inputs(model, embedded)
    return ir.to_proto(model)

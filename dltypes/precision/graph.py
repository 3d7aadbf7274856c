"""The form in which this package holds a model, and what its passes ask of one.

`files.load` gives that form. Names are unique over all subgraphs, so a name stands for the same
tensor or node in every clone. Constants are initializers of the main graph, each graph's outputs
come from Identity nodes, and each tensor has its dtype, where that is known.
"""

from __future__ import annotations

import weakref

import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.ir.dtypes import FLOAT32, set_dtype
from dltypes.ir.nodes import nodes_of, op_of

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

"""Find and clamp the huge constants that only mask or bound other values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.ir.builder import Builder, store
from dltypes.ir.dtypes import floats
from dltypes.ir.nodes import attribute, nodes_of, op_of, subgraphs_of
from dltypes.precision.graph import DATA_MOVEMENT, clone, readers
from dltypes.precision.weights import float_constants
from dltypes.protocols import Array

# What a mask becomes. Its exponential is 0, and a few of them can be added without overflow.
MASK_SIZES = {"float16": 1e4, "bfloat16": 1e30, "float32": 1e30}

_COMPARISONS = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN".split())
# For these, one huge value is as good as another.
_SELECTING = frozenset(
    "ArgMax ArgMin Exp GlobalMaxPool Hardmax LogSoftmax MaxPool ReduceLogSumExp ReduceMax "
    "ReduceMin Sigmoid Softmax TopK".split()
)
PRESERVING = (DATA_MOVEMENT - _SELECTING) | {"Cast", "Neg", "ScatterND", "ScatterElements"}
PROPAGATING = PRESERVING | {"Add", "Sub", "Sum", "Mul", "Div", "Clip", "CumSum"}

Edges = dict[ir.Value | None, list[ir.Value]]


@dataclass(frozen=True)
class HugeConstants:
    """The huge constants that only mask or bound, and the tensors that a mask's value is in."""

    masks: tuple[str, ...]
    bounds: tuple[str, ...]
    masked: frozenset[str]


def peak_of(array: Array) -> float:
    """Return the largest magnitude among the finite values."""
    wide = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    peak = max(abs(float(wide.min(initial=0))), abs(float(wide.max(initial=0))))
    return (
        peak if np.isfinite(wide.sum()) else float(np.abs(wide[np.isfinite(wide)]).max(initial=0))
    )


def with_fills_as_constants(model: ir.Model) -> ir.Model:
    """Turn each ConstantOfShape with a huge value into an Expand, so that its value has a name."""
    model = clone(model)
    new = Builder(model.graph)
    for node in nodes_of(model.graph):
        if op_of(node) == "ConstantOfShape" and floats(node.outputs) and node.attributes:
            fill = attribute(node, "value").numpy().reshape(())
            if not abs(float(fill)) <= MASK_SIZES["float16"]:
                node.op_type = "Expand"
                node.attributes.clear()
                node.resize_inputs(2)
                node.replace_input_with(1, node.inputs[0])
                node.replace_input_with(0, new.constant(fill, f"{node.outputs[0].name}_value"))
    return model


def find_huge_constants(model: ir.Model, dtype: DType) -> HugeConstants:
    masks, bounds, masked, edges = [], [], set[str](), subgraph_edges(model)
    for value, array in float_constants(model).items():
        if array.size == 0 or abs(array).max() < MASK_SIZES[dtype.name] or is_varied(array):
            continue
        if all(only_bounds(n, value) and _lets_pass(n, value, array) for n in readers(value)):
            bounds.append(str(value.name))
        elif reached := _mask_path(model, edges, value):
            masks.append(str(value.name))
            masked |= {str(each.name) for each in reached}
    return HugeConstants(tuple(masks), tuple(bounds), frozenset(masked))


def clamped(model: ir.Model, names: Collection[str], limit: float) -> ir.Model:
    model = clone(model)
    for value, array in float_constants(model).items():
        if value.name in names:
            store(value, saturated(array, limit))
    return model


def saturated(array: Array, limit: float) -> Array:
    """Clip the finite values. Infinities stay, since every one of these dtypes has them."""
    if peak_of(array) <= limit:
        return array
    return np.where(np.isinf(array), array, np.clip(array, -limit, limit)).astype(array.dtype)


def is_varied(array: Array) -> bool:
    """A mask has one value besides 0, or two where it was added to itself."""
    sizes = np.abs(array.astype(np.float64)).ravel()
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return bool(((sizes != sizes.min(initial=np.inf)) & (sizes != sizes.max(initial=0))).any())


def only_bounds(node: ir.Node, x: ir.Value) -> bool:
    op = op_of(node)
    return op in _COMPARISONS or op in ("Min", "Max") or (op == "Clip" and node.inputs[0] is not x)


def _lets_pass(node: ir.Node, x: ir.Value, bound: Array) -> bool:
    """A huge floor above zero, or ceiling below it, is itself the result."""
    if op_of(node) in _COMPARISONS:
        return True
    is_floor = op_of(node) == "Max" or (op_of(node) == "Clip" and node.inputs[1] is x)
    return bool((bound <= 0).all() if is_floor else (bound >= 0).all())


def subgraph_edges(model: ir.Model) -> Edges:
    """Return what each value becomes as it enters or leaves a subgraph."""
    edges: Edges = defaultdict(list)
    for node in nodes_of(model.graph):
        for graph in subgraphs_of(node):
            entering = zip(node.inputs, graph.inputs, strict=False)
            leaving = zip(reversed(graph.outputs), reversed(node.outputs), strict=False)
            for source, target in (*entering, *leaving):
                edges[source].append(target)
    return edges


def _mask_path(model: ir.Model, edges: Edges, mask: ir.Value) -> set[ir.Value] | None:
    """Return the tensors that a constant flows into, if every path ends in a node that selects."""
    reached, pending, is_selected = {mask}, [mask], False
    while pending:
        if (x := pending.pop()) in model.graph.outputs:
            return None
        following = list(edges[x])
        for node in readers(x):
            op = op_of(node)
            if op in _SELECTING or ("Attention" in op and x not in node.inputs[:3]):
                is_selected = True
            elif op in PROPAGATING and not (op == "Div" and x is node.inputs[1]):
                following += floats(node.outputs)
            elif op not in _COMPARISONS and not subgraphs_of(node):
                return None
        pending += [each for each in following if each not in reached]
        reached.update(following)
    return reached if is_selected else None


def fits(dtype: DType, size: float) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.array(size).astype(dtype.to("numpy"))))

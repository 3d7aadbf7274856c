"""Find what makes each output of a model: a linear head, a sigmoid, or an op that decides."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import onnx_ir as ir

from dltypes.ir.dtypes import floats, is_float
from dltypes.ir.nodes import attribute, op_of, operand, subgraphs_of
from dltypes.precision.graph import DATA_MOVEMENT
from dltypes.precision.weights import array_of
from dltypes.verify.fidelity.baseline import Origin
from dltypes.verify.fidelity.logits import Head

# op: the least of its values, of which the greatest is 1
_BOUNDED = {"Sigmoid": 0, "HardSigmoid": 0, "Softmax": 0, "Tanh": -1}
# Logits are still logits after these, as after a bias, a temperature or a mask.
_KEEP_LOGITS = (DATA_MOVEMENT - {"Concat", "Relu", "Split", "TopK"}) | {
    *"Cast AveragePool GlobalAveragePool ReduceMean Resize".split()
}
_WITH_CONSTANT = ("Add", "Sub", "Mul", "Div")
# These leave each value at its place in the flattened tensor.
_KEEP_ORDER = frozenset(
    "Add And Cast Equal Flatten Identity Mul Not Or Reshape Squeeze Sub Unsqueeze Where Xor".split()
)
COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_DECISIONS = ("ArgMax", "ArgMin", "TopK", *COMPARISONS)

_Values = Sequence[ir.Value | None]


def origin_of(output: ir.Value, from_data: Collection[ir.Value], eps: float) -> Origin:
    def carried(node: ir.Node) -> _Values:
        varied, op = [x for x in floats(node.inputs) if x in from_data], op_of(node)
        return varied if op in _KEEP_LOGITS or (op in _WITH_CONSTANT and len(varied) == 1) else ()

    head = next(filter(None, map(_as_head, _producers(output, carried))), None)
    return Origin(head, _lowest_score(output), eps)


def _lowest_score(score: ir.Value | None, through_products: bool = True) -> int | None:
    def carried(node: ir.Node) -> _Values:
        # As a class's score times that of there being an object at all.
        is_product = through_products and op_of(node) == "Mul"
        is_joint = is_product and all(_lowest_score(x, False) == 0 for x in node.inputs)
        return node.inputs if is_joint or op_of(node) in (*DATA_MOVEMENT, "Cast") else ()

    ops = map(op_of, _producers(score, carried))
    return min((_BOUNDED[op] for op in ops if op in _BOUNDED), default=None)


def decisions_of(output: ir.Value, from_data: Collection[ir.Value]) -> list[ir.Node]:
    """Return the nodes of the main graph that turn floats into the output's labels or flags."""

    def carried(node: ir.Node) -> _Values:
        if op_of(node) == "Gather" and node.inputs[0] not in from_data:
            return node.inputs[1:]
        return node.inputs if op_of(node) in _KEEP_ORDER else ()

    nodes = (node for node in _producers(output, carried) if op_of(node) in _DECISIONS)
    return [node for node in nodes if node.graph is output.graph and is_float(node.inputs[0])]


def _as_head(node: ir.Node) -> Head | None:
    if (op := op_of(node)) not in ("MatMul", "Gemm", "Conv"):
        return None
    x, is_transposed = operand(node, 1), bool(attribute(node, "transB"))
    # A language model's head is often its table of embeddings, transposed.
    while (producer := x.producer()) and op_of(producer) in ("Transpose", "Cast", "Identity"):
        x, is_transposed = operand(producer), is_transposed != (op_of(producer) == "Transpose")
    if (weight := array_of(x)) is None or weight.ndim < 2:
        return None
    return Head(weight.shape[0 if op == "Conv" or is_transposed else -1], op == "Conv")


def _producers(output: ir.Value | None, carried: Callable[[ir.Node], _Values]) -> Iterator[ir.Node]:
    """Yield the nodes on the way back from an output, through branches and what `carried` names."""
    values, visited = [output], {output}
    for x in values:
        if x is None or (node := x.producer()) is None:
            continue
        yield node
        if op_of(node) == "If":
            earlier: _Values = [g.outputs[node.outputs.index(x)] for g in subgraphs_of(node)]
        else:
            earlier = carried(node)
        values += [each for each in dict.fromkeys(earlier) if each not in visited]
        visited.update(earlier)

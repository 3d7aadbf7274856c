"""What makes each output of a net: a linear layer, a sigmoid, or an op that chooses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from dltypes.precision.net import MOVERS, Node, Wiring, attribute, op_of, subgraphs_of
from dltypes.verify.fidelity.baseline import Origin
from dltypes.verify.fidelity.logits import Head

# op: the least of its values, of which the greatest is 1
_SQUASHERS = {"Sigmoid": 0, "HardSigmoid": 0, "Softmax": 0, "Tanh": -1}
# Logits are still logits after these, as after a bias, a temperature or a mask.
_KEEP_LOGITS = (MOVERS - {"Concat", "Relu", "Split", "TopK"}) | {
    *"Cast AveragePool GlobalAveragePool ReduceMean Resize".split()
}
_WITH_CONSTANT = ("Add", "Sub", "Mul", "Div")
# These leave each value at its place in the flattened tensor.
_KEEP_ORDER = frozenset(
    "Add And Cast Equal Flatten Identity Mul Not Or Reshape Squeeze Sub Unsqueeze Where Xor".split()
)
COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_CHOOSERS = ("ArgMax", "ArgMin", "TopK", *COMPARISONS)


def origin_of(wiring: Wiring, output: str, eps: float) -> Origin:
    return Origin(_head(wiring, output), _lowest_score(wiring, output), eps)


def _lowest_score(wiring: Wiring, name: str, through_products: bool = True) -> int | None:
    def carriers(node: Node) -> Sequence[str]:
        # As a class's score times that of there being an object at all.
        is_product = through_products and op_of(node) == "Mul"
        is_joint = is_product and all(_lowest_score(wiring, n, False) == 0 for n in node.input)
        return node.input if is_joint or op_of(node) in (*MOVERS, "Cast") else ()

    ops = map(op_of, _makers(wiring, name, carriers))
    return min((_SQUASHERS[op] for op in ops if op in _SQUASHERS), default=None)


def choosers_of(wiring: Wiring, output: str) -> list[Node]:
    """The nodes of the main graph that turn floats into the output's labels or flags."""
    net = wiring.net

    def carriers(node: Node) -> Sequence[str]:
        if op_of(node) == "Gather" and node.input[0] not in wiring.from_values:
            return list(node.input[1:])
        return node.input if op_of(node) in _KEEP_ORDER else ()

    main = {node.name for node in net.graph.node}
    return [
        node
        for node in _makers(wiring, output, carriers)
        if op_of(node) in _CHOOSERS and node.name in main and net.floats(node.input[:1])
    ]


def _head(wiring: Wiring, output: str) -> Head | None:
    def carriers(node: Node) -> Sequence[str]:
        varied = [name for name in wiring.net.floats(node.input) if name in wiring.from_values]
        is_kept = op_of(node) in _KEEP_LOGITS or (
            op_of(node) in _WITH_CONSTANT and len(varied) == 1
        )
        return varied if is_kept else ()

    layers = (_as_head(wiring, node) for node in _makers(wiring, output, carriers))
    return next(filter(None, layers), None)


def _as_head(wiring: Wiring, node: Node) -> Head | None:
    if (op := op_of(node)) not in ("MatMul", "Gemm", "Conv"):
        return None
    name, is_transposed = node.input[1], bool(attribute(node, "transB"))
    # A language model's head is often its table of embeddings, transposed.
    while (maker := wiring.producer.get(name)) and op_of(maker) in (
        "Transpose",
        "Cast",
        "Identity",
    ):
        name, is_transposed = maker.input[0], is_transposed != (op_of(maker) == "Transpose")
    weight = wiring.net.weights.get(name)
    if weight is None or weight.ndim < 2:
        return None
    return Head(weight.shape[0 if op == "Conv" or is_transposed else -1], op == "Conv")


def _makers(
    wiring: Wiring, output: str, carriers: Callable[[Node], Sequence[str]]
) -> Iterator[Node]:
    """The nodes on the way back from an output, through branches and what `carriers` names."""
    names, seen = [output], {output}
    for name in names:
        if (node := wiring.producer.get(name)) is None:
            continue
        yield node
        if op_of(node) == "If":
            place = list(node.output).index(name)
            earlier: Sequence[str] = [graph.output[place].name for graph in subgraphs_of(node)]
        else:
            earlier = carriers(node)
        names += [each for each in dict.fromkeys(earlier) if each not in seen]
        seen.update(earlier)

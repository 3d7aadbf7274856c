"""What can be said of a graph before it runs: what has no lowering, and what depends on what."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.formats.onnx.schemas import CONTRIB, RANDOM_OPS
from dltypes.lowering import functions
from dltypes.lowering.graph import Graph, Node
from dltypes.lowering.rules import RULES

_MEASURING = ("Shape", "Size", "SequenceLength", "OptionalHasElement")
# The size of their result depends on data, which is no setting for that.
_SELECTING = ("NonZero", "Compress", "NonMaxSuppression", "Unique")


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Yield its nodes, those of subgraphs, and those of each of the model's functions once."""
    pending, visited = [graph], set()
    while pending:
        for node in pending.pop().nodes:
            yield node
            pending += node.graphs
            if (key := (node.domain, node.op, node.overload)) not in visited:
                visited.add(key)
                pending += filter(None, [functions.local_body(node)])


def missing_lowering(node: Node, custom: Collection[tuple[str, str]]) -> str | None:
    """Say for what the node has no lowering, if it has none."""
    is_local = (node.domain, node.op, node.overload) in node.context.functions
    if is_local or (node.domain, node.op) in custom:
        return None
    if (rule := RULES.get(node.title)) is None:
        return None if functions.has_standard_body(node) else "at this opset"
    if "broadcast" in node.stored:  # Before opset 7, elementwise ops broadcast by other rules.
        return "at this opset"
    return (gap := rule.gap(node)) and f"for {gap}"


def only_kernels(graph: Graph) -> set[str]:
    """Return the values that are read only as the kernels of convolutions."""
    kernels, others = set(), set(graph.outputs)
    for node in graph.nodes:
        if node.title in ("Conv", f"{CONTRIB}.FusedConv"):
            kernels.update(node.inputs[1:2])
            others.update(node.inputs[:1], node.inputs[2:])
        else:
            others.update(node.reads)
    return kernels - others


def dtypes_made(node: Node) -> Iterator[DType]:
    """Yield the dtypes that its attributes name."""
    for key in ("to", "dtype", "output_dtype") if not node.domain else ():
        if key in node.stored and node.stored[key].i in ONNX_CODES:
            yield ONNX_CODES[node.stored[key].i]


def _shaping_inputs(node: Node, *, only_fixed: bool = False) -> list[str]:
    rule = RULES.get(node.title)
    places = () if rule is None else rule.fixed if only_fixed else rule.shaping
    if node.op == "Resize" and node.opset >= 11:
        places = tuple(place for place in places if place != 1)  # The region shapes nothing.
    return [node.inputs[place] for place in places if place < len(node.inputs)]


def settings(graph: Graph) -> set[str]:
    """Return the values from which shapes and axes are computed. They are not weights."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        found.update(_shaping_inputs(node), *map(settings, node.graphs))
        is_opaque = not node.graphs and node.title not in RULES
        if node.op in _SELECTING:
            found.difference_update(node.inputs)
        elif node.op not in _MEASURING and found.intersection(node.outputs) and not is_opaque:
            found.update(node.inputs)
    return found


def _spread(graph: Graph, marked: set[str]) -> set[str]:
    """Mark every value whose elements are random, or depend on a marked one's."""
    for node in graph.nodes:
        if is_random(node) or (node.op not in _MEASURING and marked.intersection(node.reads)):
            marked.update(filter(None, node.outputs))
    return marked


def shaped_by_values(
    graph: Graph, *, only_fixed: bool, data: Collection[str] = ()
) -> Iterator[Node]:
    """Yield the nodes that take a shape, or with `only_fixed` an axis, from an input's values."""
    marked = _spread(graph, {*data, *graph.inputs})
    for node in graph.nodes:
        if marked.intersection(_shaping_inputs(node, only_fixed=only_fixed)):
            yield node
        # A loop that carries a sequence is unrolled, and then its counter is known.
        for inner in node.graphs if node.op == "If" else ():
            yield from shaped_by_values(inner, only_fixed=only_fixed, data=marked)


def is_random(node: Node) -> bool:
    bodies = [*node.graphs, *filter(None, [functions.local_body(node)])]
    nodes = [node, *(inner for body in bodies for inner in all_nodes(body))]
    return any(not inner.domain and inner.op in RANDOM_OPS for inner in nodes)

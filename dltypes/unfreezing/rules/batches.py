"""Keep the rows of a batch apart, and repeat for each what was made for a batch of one."""

from __future__ import annotations

from collections.abc import Iterable

from dltypes.inference.node import Node, Result
from dltypes.inference.rules.shaping import joined
from dltypes.inference.values import Shape, Value, replaced
from dltypes.symbolic.dim import symbol
from dltypes.unfreezing.edits import Conflict, Repeat
from dltypes.unfreezing.rules.stretching import BROADCASTING
from dltypes.unfreezing.tracking import Tracking, inputs_of, operand, rule

REDUCING = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
ReduceProd ReduceSum ReduceSumSquare"""
_ALONG_ONE = {"ArgMax": 0, "ArgMin": 0, "Hardmax": -1, "LogSoftmax": -1, "Softmax": -1}
_ALONG_ONE |= {"LpNormalization": -1, "TopK": -1}
_SPATIAL = """AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool GlobalMaxPool
GroupNormalization InstanceNormalization MaxPool"""
_OTHERS = """Attention CumSum DynamicQuantizeLinear Gemm GRU LayerNormalization LSTM MatMul
RMSNormalization RNN"""


def mixes_rows(
    tracking: Tracking, node: Node, how: str = "it mixes the rows of the batch"
) -> Conflict:
    hint = "leave the batch fixed; or, if its rows are meant to mix, give the dim another name"
    return tracking.conflict(node, (symbol(tracking.freed.batch or ""),), how, hint)


def reduced_dims(node: Node, x: Value) -> Shape:
    listed = node.integers(operand(node, 1), "axes")
    if not listed and node.get("noop_with_empty_axes"):
        return ()
    return tuple(x.shape[axis] for axis in node.axes(listed or range(x.rank), x.rank))


def _mixed_dims(node: Node, x: Value) -> Shape:
    if node.op in ("Hardmax", "LogSoftmax", "Softmax") and node.opset < 13:
        return x.shape[node.get("axis", 1) :]
    if node.op in _ALONG_ONE:
        return (x.shape[node.axis(node.get("axis", _ALONG_ONE[node.op]), x.rank)],)
    match node.op:
        case "LayerNormalization" | "RMSNormalization":
            return x.shape[node.get("axis", -1) :]
        case "CumSum":
            return tuple(
                x.shape[axis] for axis in node.axes(node.integers(operand(node, 1)) or (), x.rank)
            )
        case "MatMul":
            return x.shape[-1:]
        case "Gemm":
            return x.shape[-2:][:1] if node.get("transA") else x.shape[-1:]
        case "GRU" | "LSTM" | "RNN":
            return (x.shape[1 if node.get("layout") else 0],)
        case "DynamicQuantizeLinear":
            return x.shape
    return reduced_dims(node, x) if node.op.startswith("Reduce") else x.shape[1:]


@rule(f"{REDUCING} {' '.join(_ALONG_ONE)} {_SPATIAL} {_OTHERS}")
def independent_rows(tracking: Tracking, node: Node) -> None:
    x = inputs_of(node)[0]
    if x and x.from_data and tracking.facts.has_batch(*_mixed_dims(node, x)):
        raise mixes_rows(tracking, node)


def _repeat(tracking: Tracking, node: Node, index: int, wanted: Shape, axes: Iterable[int]) -> None:
    """`axes` count from the end. On them, the operand must have the `wanted` dims."""
    facts, x = tracking.facts, operand(node, index)
    if tracking.old_batch != 1 or not x or facts.has_batch(*x.shape):
        return
    batch = symbol(tracking.freed.batch or "")
    for axis in axes:
        own, dim = x.shape[axis], wanted[axis]
        if (
            facts.factors(dim)[0] == batch
            and facts.old(own) == facts.old(dim)
            and not facts.open_in(own)
        ):
            change = Repeat(axis % x.rank, x.rank)
            tracking.set_shape(
                node, index, replaced(x.shape, change.axis, facts.merge([batch, own]))
            )
            tracking.change(node, index, change)
            return


def _batched(tracking: Tracking, node: Node, count: int | None = None) -> Shape:
    """The shape of the first operand that has the batch."""
    shapes = (x.shape for x in node.inputs[:count] if x)
    return next((shape for shape in shapes if tracking.facts.has_batch(*shape)), ())


@rule(f"{BROADCASTING} MatMul")
def broadcast(tracking: Tracking, node: Node) -> None:
    """A 1 broadcasts by itself. An axis of heads does not, once the batch is merged into it."""
    if tracking.old_batch != 1:
        return
    wanted, last = _batched(tracking, node), -2 if node.op == "MatMul" else 0
    for index, x in enumerate(node.inputs):
        if x:
            axes = range(-min(x.rank, len(wanted)), last)
            _repeat(tracking, node, index, wanted, (axis for axis in axes if x.shape[axis] != 1))


@rule("Concat")
def concat(tracking: Tracking, node: Node) -> Result | None:
    if not (wanted := _batched(tracking, node)):
        return None
    along = node.axis(node["axis"], len(wanted))
    for index in range(len(node.inputs)):
        others = (axis - len(wanted) for axis in range(len(wanted)) if axis != along)
        _repeat(tracking, node, index, wanted, others)
    inputs = [x for x in node.inputs if x]
    if not tracking.facts.has_batch(wanted[along]) or len(inputs) == 1:
        return None
    if not all(tracking.equate(x.shape[along], wanted[along]) for x in inputs):
        return None
    merged = tracking.facts.merge([len(inputs), wanted[along]])
    return replaced(joined(node, inputs, along).shape, along, merged)


@rule("GatherElements ScatterElements")
def by_elements(tracking: Tracking, node: Node) -> None:
    if wanted := _batched(tracking, node):
        along = node.axis(node.get("axis", 0), len(wanted))
        others = [axis - len(wanted) for axis in range(len(wanted)) if axis != along]
        for index in range(len(node.inputs)):
            _repeat(tracking, node, index, wanted, others)


@rule("ScatterND")
def updates(tracking: Tracking, node: Node) -> None:
    x, indices = inputs_of(node)[:2]
    if x and indices and isinstance(depth := indices.shape[-1], int):
        wanted = (*indices.shape[:-1], *x.shape[depth:])
        _repeat(tracking, node, 2, wanted, range(-len(wanted), 0))


@rule("GRU LSTM RNN")
def initial_states(tracking: Tracking, node: Node) -> None:
    if wanted := _batched(tracking, node, 1):
        for index in (5, 6):
            _repeat(tracking, node, index, wanted, [-3 if node.get("layout") else -2])


@rule("Attention RotaryEmbedding")
def by_rows(tracking: Tracking, node: Node) -> None:
    """These do not broadcast the batch, which comes first in each operand."""
    if wanted := _batched(tracking, node, 3):
        has_ids = node.op == "RotaryEmbedding" and operand(node, 3)
        for index in [3] if has_ids else range(3):
            if x := operand(node, index):
                _repeat(tracking, node, index, wanted[:1] * x.rank, [-x.rank])

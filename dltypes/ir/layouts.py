"""Give a graph's inputs and outputs the channels-last layout."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from dltypes.ir.builder import Builder, unused_name
from dltypes.ir.nodes import attribute, known, op_of, operand

# For each axis of a tensor, which one of an input or output it is, if any.
_Axes = tuple[int | None, ...]

# Their first input and output have the channels on axis 1.
_CHANNELS_FIRST = frozenset(
    """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DeformConv DepthToSpace
    GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GroupNormalization InstanceNormalization
    LRN LpPool MaxPool MaxUnpool QLinearConv RoiAlign SpaceToDepth""".split()
)
_KEEPING_AXES = frozenset(
    """Abs Add Cast CastLike Celu Clip Concat DequantizeLinear Div Dropout Elu Erf Exp Gelu
    HardSigmoid HardSwish Identity LayerNormalization LeakyRelu Log LogSoftmax Max Min Mish Mul Neg
    PRelu Pad Pow QuantizeLinear Relu Resize Selu Sigmoid Slice Softmax Softplus Split Sqrt Sub Sum
    Swish Tanh Where""".split()
)


def channel_axis(port: ir.Value, rank: int) -> int | None:
    """The axis that the nearest convolution, pool or norm takes for the channels, if any."""
    is_input = port.is_graph_input()
    queue, seen = deque[tuple[ir.Value, _Axes]]([(port, tuple(range(rank)))]), {port}
    while queue:
        value, axes = queue.popleft()
        for node in value.consumers() if is_input else filter(None, [value.producer()]):
            is_data = not is_input or node.inputs[0] is value
            if op_of(node) in _CHANNELS_FIRST and is_data and len(axes) > 2:
                if axes[1] is not None:
                    return axes[1]
            elif (moved := _across(node, axes, is_input)) is not None:
                for other in filter(None, node.outputs if is_input else node.inputs):
                    if other not in seen:
                        seen.add(other)
                        queue.append((other, moved))
    return None


def _across(node: ir.Node, axes: _Axes, is_forward: bool) -> _Axes | None:
    op = op_of(node)
    if op == "Transpose":
        order = attribute(node, "perm") or range(len(axes))[::-1]
        if len(order) != len(axes):
            return None
        return tuple(axes[axis] for axis in (order if is_forward else inverse(order)))
    if op in ("Squeeze", "Unsqueeze"):
        given = known(node.inputs[1]) if len(node.inputs) > 1 else attribute(node, "axes")
        if given is None:
            return None
        is_longer = is_forward == (op == "Unsqueeze")
        listed = [int(axis) for axis in getattr(given, "flat", given)]
        rank = len(axes) + (len(listed) if is_longer else 0)
        places, old = {axis % rank for axis in listed}, iter(axes)
        if is_longer:
            return tuple(None if place in places else next(old, None) for place in range(rank))
        return tuple(axis for place, axis in enumerate(axes) if place not in places) or None
    return axes if op in _KEEPING_AXES else None


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def transpose_input(graph: ir.Graph, port: ir.Value, order: Sequence[int]) -> None:
    """Callers then pass what they passed before, transposed by `order`."""
    new, back = Builder(graph), inverse(order)
    transposes = [node for node in port.consumers() if op_of(node) == "Transpose"]
    if any(node not in transposes for node in port.consumers()):
        restored = new("Transpose", port, perm=back)
        for node, index in port.uses():
            if node not in (*transposes, *new.pending):
                node.replace_input_with(index, restored)
        new.insert_first(graph)
    for node in transposes:
        _set_order(node, [back[axis] for axis in _order_of(node, len(order))])
    port.shape = _transposed(port.shape, order)


def transpose_output(graph: ir.Graph, port: ir.Value, order: Sequence[int]) -> None:
    """Callers then get what they got before, transposed by `order`."""
    new, node, source = Builder(graph), port.producer(), port
    shape = _transposed(port.shape, order)
    if node and op_of(node) == "Transpose":
        source, order = operand(node), [_order_of(node, len(order))[axis] for axis in order]
    result = new("Transpose", source, perm=list(order))
    name, port.name = port.name, unused_name(f"{port.name}_channels_first", new.taken)
    result.name, result.type, result.shape = name, port.type, shape
    for index in _places(graph, port):
        graph.outputs[index] = result
    graph.extend(new.pending)
    _set_order(new.pending[0], order)
    if node and source is not port and not port.uses():
        graph.remove(node, safe=True)


def _places(graph: ir.Graph, port: ir.Value) -> Iterator[int]:
    return (index for index, value in enumerate(list(graph.outputs)) if value is port)


def _order_of(node: ir.Node, rank: int) -> Sequence[int]:
    return attribute(node, "perm") or range(rank)[::-1]


def _set_order(node: ir.Node, order: Sequence[int]) -> None:
    """Two transposes that undo each other leave none."""
    node.attributes["perm"] = ir.AttrInt64s("perm", order)
    if list(order) == sorted(order):
        node.op_type = "Identity"
        node.attributes.clear()


def _transposed(shape: ir.Shape | None, order: Sequence[int]) -> ir.Shape | None:
    return None if shape is None else ir.Shape([shape[axis] for axis in order])

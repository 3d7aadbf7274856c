"""Huge constants that only mask or bound, and can be made smaller."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper

from dltypes.core.dtype import DType
from dltypes.precision.net import (
    MOVERS,
    Net,
    Node,
    Wiring,
    Writer,
    attribute,
    op_of,
    rewrite,
    subgraphs_of,
)
from dltypes.protocols import Array

# What a mask becomes. Its exponential is 0, and a few of them can be added without overflow.
MASK_SIZES = {"float16": 1e4, "bfloat16": 1e30, "float32": 1e30}

_COMPARERS = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN".split())
# For these, one huge value is as good as another.
_SELECTORS = frozenset(
    "ArgMax ArgMin Exp GlobalMaxPool Hardmax LogSoftmax MaxPool ReduceLogSumExp ReduceMax "
    "ReduceMin Sigmoid Softmax TopK".split()
)
KEEPERS = (MOVERS - _SELECTORS) | {"Cast", "Neg", "ScatterND", "ScatterElements"}
CARRIERS = KEEPERS | {"Add", "Sub", "Sum", "Mul", "Div", "Clip", "CumSum"}


@dataclass(frozen=True)
class Extremes:
    """The huge constants that only mask or bound, and the tensors that a mask's value is in."""

    masks: tuple[str, ...]
    bounds: tuple[str, ...]
    masked: frozenset[str]


def peak_of(array: Array) -> float:
    """Of its finite values."""
    wide = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    peak = max(abs(float(wide.min(initial=0))), abs(float(wide.max(initial=0))))
    return (
        peak if np.isfinite(wide.sum()) else float(np.abs(wide[np.isfinite(wide)]).max(initial=0))
    )


def with_fills_as_weights(net: Net) -> Net:
    """A ConstantOfShape with a huge value becomes an Expand, so that its value has a name."""
    net = net.copy()

    def expand(node: Node, _: Writer) -> None:
        if op_of(node) == "ConstantOfShape" and net.floats(node.output) and node.attribute:
            value = numpy_helper.to_array(attribute(node, "value")).reshape(())
            if not abs(float(value)) <= MASK_SIZES["float16"]:
                node.op_type = "Expand"
                node.input.insert(0, net.constant(f"{node.output[0]}_value", value))
                del node.attribute[:]

    rewrite(net, expand)
    return net


def find_extremes(wiring: Wiring, dtype: DType) -> Extremes:
    net, masks, bounds, masked = wiring.net, [], [], set[str]()
    crossings = crossings_of(net)
    for name in net.floats(list(net.weights)):
        array = net.weights[name]
        if array.size == 0 or abs(array).max() < MASK_SIZES[dtype.name] or is_varied(array):
            continue
        readers = wiring.readers[name]
        if all(only_bounds(node, name) and _lets_pass(node, name, array) for node in readers):
            bounds.append(name)
        elif reached := _mask_path(wiring, crossings, name):
            masks.append(name)
            masked |= reached
    return Extremes(tuple(masks), tuple(bounds), frozenset(masked))


def clamped(net: Net, names: Iterable[str], limit: float) -> Net:
    net = net.copy()
    net.weights |= {name: saturated(net.weights[name], limit) for name in names}
    return net


def saturated(array: Array, limit: float) -> Array:
    """Infinities stay: every one of these dtypes has them."""
    if peak_of(array) <= limit:
        return array
    return np.where(np.isinf(array), array, np.clip(array, -limit, limit)).astype(array.dtype)


def is_varied(array: Array) -> bool:
    """A mask has one value besides 0, or two where it was added to itself."""
    sizes = np.abs(array.astype(np.float64)).ravel()
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return bool(((sizes != sizes.min(initial=np.inf)) & (sizes != sizes.max(initial=0))).any())


def only_bounds(node: Node, name: str) -> bool:
    op = op_of(node)
    return op in _COMPARERS or op in ("Min", "Max") or (op == "Clip" and node.input[0] != name)


def _lets_pass(node: Node, name: str, bound: Array) -> bool:
    """A huge floor above zero, or ceiling below it, is itself the result."""
    if op_of(node) in _COMPARERS:
        return True
    is_floor = op_of(node) == "Max" or (op_of(node) == "Clip" and node.input[1] == name)
    return bool((bound <= 0).all() if is_floor else (bound >= 0).all())


def crossings_of(net: Net) -> dict[str, list[str]]:
    """Where a value goes on as it enters or leaves a subgraph."""
    onward: dict[str, list[str]] = {}
    for node in net.nodes():
        for graph in subgraphs_of(node):
            inner, results = [v.name for v in graph.input], [v.name for v in graph.output]
            for pair in (
                zip(node.input, inner, strict=False),
                zip(results[::-1], node.output[::-1], strict=False),
            ):
                for source, target in pair:
                    onward.setdefault(source, []).append(target)
    return onward


def _mask_path(wiring: Wiring, crossings: Mapping[str, list[str]], name: str) -> set[str] | None:
    """The tensors that it flows into, if every way ends in a node that only selects."""
    net, reached, open_, is_selected = wiring.net, {name}, [name], False
    outputs = {value.name for value in net.graph.output}
    while open_:
        if (tensor := open_.pop()) in outputs:
            return None
        following = list(crossings.get(tensor, ()))
        for node in wiring.readers[tensor]:
            op = op_of(node)
            if op in _SELECTORS or ("Attention" in op and tensor not in node.input[:3]):
                is_selected = True
            elif op in CARRIERS and not (op == "Div" and tensor == node.input[1]):
                following += net.floats(node.output)
            elif op not in _COMPARERS and not subgraphs_of(node):
                return None
        open_ += [each for each in following if each not in reached]
        reached.update(following)
    return reached if is_selected else None


def holds(dtype: DType, size: float) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.array(size).astype(dtype.to("numpy"))))

"""Constants that a narrow dtype cannot hold: masks, bounds, weights and epsilons."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import numpy_helper

from dltypes.core.dtype import DType
from dltypes.core.errors import listing
from dltypes.core.finding import Finding
from dltypes.protocols import Array
from dltypes_onnx.precision.net import (
    FLOATS,
    MOVERS,
    Net,
    Node,
    Wiring,
    Writer,
    attribute,
    graphs_of,
    op_of,
    rewrite,
    subgraphs_of,
)

# What a mask becomes. Its exponential is 0, and a few of them can be added without overflow.
MASK_SIZES = {"float16": 1e4, "bfloat16": 1e30, "float32": 1e30}

_COMPARERS = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN".split())
# For these, one huge value is as good as another.
_SELECTORS = frozenset(
    "ArgMax ArgMin Exp GlobalMaxPool Hardmax LogSoftmax MaxPool ReduceLogSumExp ReduceMax "
    "ReduceMin Sigmoid Softmax TopK".split()
)
_KEEPERS = (MOVERS - _SELECTORS) | {"Cast", "Neg", "ScatterND", "ScatterElements"}
_CARRIERS = _KEEPERS | {"Add", "Sub", "Sum", "Mul", "Div", "Clip", "CumSum"}
_MULTIPLIERS = ("Mul", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose")
_CONVERT = "`dltypes convert --dtype` from the float32 model"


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
    crossings = _crossings(net)
    for name in net.floats(list(net.weights)):
        array = net.weights[name]
        if array.size == 0 or abs(array).max() < MASK_SIZES[dtype.name] or _is_varied(array):
            continue
        if all(_only_bounds(node, name) for node in wiring.readers[name]):
            bounds.append(name)
        elif reached := _mask_path(wiring, crossings, name):
            masks.append(name)
            masked |= reached
    return Extremes(tuple(masks), tuple(bounds), frozenset(masked))


def clamped(net: Net, extremes: Extremes, dtype: DType, only: Iterable[str] | None = None) -> Net:
    """Infinities stay: every one of these dtypes has them."""
    net, largest = net.copy(), float(dtype.max or 0)
    for name in (*extremes.masks, *extremes.bounds) if only is None else only:
        array = net.weights[name]
        limit = MASK_SIZES[dtype.name] if name in extremes.masks else largest
        if peak_of(array) > limit:
            within = np.where(np.isinf(array), array, np.clip(array, -limit, limit))
            net.weights[name] = within.astype(array.dtype)
    return net


def _is_varied(array: Array) -> bool:
    """A mask has one value besides 0, or two where it was added to itself."""
    sizes = np.abs(array.astype(np.float64)).ravel()
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return bool(((sizes != sizes.min(initial=np.inf)) & (sizes != sizes.max(initial=0))).any())


def _only_bounds(node: Node, name: str) -> bool:
    op = op_of(node)
    return op in _COMPARERS or op in ("Min", "Max") or (op == "Clip" and node.input[0] != name)


def _crossings(net: Net) -> dict[str, list[str]]:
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
            elif op in _CARRIERS and not (op == "Div" and tensor == node.input[1]):
                following += net.floats(node.output)
            elif op not in _COMPARERS and not subgraphs_of(node):
                return None
        open_ += [each for each in following if each not in reached]
        reached.update(following)
    return reached if is_selected else None


def misfits(narrow: Net, sources: Mapping[str, Array], extremes: Extremes) -> Iterator[Finding]:
    """What is wrong with the constants of `narrow`, whose values were `sources` before rounding."""
    wiring = Wiring(narrow)
    crossings = _crossings(narrow)
    vanished = []
    for name in narrow.floats(list(narrow.weights)):
        source = name if name in sources else name.removesuffix(f"_{narrow.dtypes[name]}")
        array, readers = sources.get(source, narrow.weights[name]), wiring.readers[name]
        if not readers or source in extremes.bounds:
            continue
        if array.size == 1 and array.any() and not narrow.weights[name].any():
            vanished.append((readers[0], float(array.ravel()[0]), narrow.dtypes[name]))
        elif found := _misfit(wiring, crossings, name, array, source in extremes.masks):
            yield found
    if vanished:
        node, value, dtype = vanished[0]
        message = (
            f"{value:.3g} becomes 0 in {dtype}, at {listing((n.name for n, *_ in vanished), 3)}"
        )
        hint = f"if it guards a division, raise it, or keep the node in float32 with {_CONVERT}"
        yield _at(node, "precision-risk", message, hint, name="it")


def _misfit(
    wiring: Wiring, crossings: Mapping[str, list[str]], name: str, array: Array, is_mask: bool
) -> Finding | None:
    net, first, peak = wiring.net, wiring.readers[name][0], peak_of(array)
    flawed = array.size - int(np.isfinite(array).sum())
    if flawed and not is_mask and _is_varied(array):
        message = f"the weight `{name}` has {flawed:,} infinite or NaN values, of {array.size:,}"
        return _at(first, "constant-overflow", message, f"make it again with {_CONVERT}", name)
    is_infinite = bool(flawed) and bool(np.isinf(array).any())
    if not is_infinite and all(holds(dtype, peak) for dtype in FLOATS):
        return None
    # Each tensor that the value reaches, and the dtype that made it infinite on the way.
    reached: dict[str, DType | None] = {}
    open_: list[tuple[str, DType | None]] = [(name, None)]
    while open_:
        tensor, cause = open_.pop()
        if tensor in reached or not net.floats([tensor]):
            continue
        if cause is None and (is_infinite or not holds(net.dtypes[tensor], peak)):
            cause = net.dtypes[tensor]
        reached[tensor] = cause
        open_ += [(target, cause) for target in crossings.get(tensor, ())]
        for node in wiring.readers[tensor]:
            op, others = op_of(node), [other for other in node.input if other != tensor]
            if (
                cause
                and not (is_infinite or is_mask or _only_bounds(node, tensor))
                and op not in _KEEPERS
            ):
                return _too_large(node, name, peak, cause)
            if cause and op in _MULTIPLIERS and not wiring.from_values.isdisjoint(others):
                was = "" if is_infinite else f", which is {peak:.3g} in size,"
                message = f"`{name}`{was} is infinite in {cause}; times 0, that gives NaN"
                hint = f"use -{MASK_SIZES.get(cause.name, 1e30):g} in its place, or a Where"
                return _at(node, "infinite-mask", message, hint, name)
            passes = op in _CARRIERS if is_mask else op in _KEEPERS - {"Min", "Max", "Relu"}
            open_ += [(target, cause) for target in node.output if passes]
    causes = [(tensor, cause) for tensor, cause in reached.items() if cause]
    outputs = {value.name for graph in graphs_of(net.graph) for value in graph.output}
    if is_infinite or not causes:
        return None
    if not is_mask:
        shown = [cause for tensor, cause in causes if tensor in outputs]
        return _too_large(first, name, peak, shown[0]) if shown else None
    message = f"the mask `{name}` is infinite in {causes[0][1]}; a row that is all masked gives NaN"
    return _at(first, "precision-risk", message, f"clamp it with {_CONVERT}", name)


def holds(dtype: DType, size: float) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.array(size).astype(dtype.to("numpy"))))


def _too_large(node: Node, name: str, peak: float, dtype: DType) -> Finding:
    message = f"`{name}` reaches {peak:.3g}, and {dtype} ends at {float(dtype.max or 0):.5g}"
    return _at(node, "constant-overflow", message, f"keep it in float32 with {_CONVERT}", name)


def _at(node: Node, code: str, message: str, hint: str, name: str) -> Finding:
    return Finding(code, message, hint, node.name, node=f"{node.name}: {node.op_type} reads {name}")

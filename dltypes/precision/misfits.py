"""Constants that a narrow dtype cannot hold: masks, weights and epsilons."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.errors import listing
from dltypes.precision.constants import (
    CARRIERS,
    KEEPERS,
    MASK_SIZES,
    Extremes,
    crossings_of,
    holds,
    is_varied,
    only_bounds,
    peak_of,
)
from dltypes.precision.net import FLOATS, Net, Node, Wiring, graphs_of, op_of
from dltypes.protocols import Array

_MULTIPLIERS = ("Mul", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose")
_CONVERT = "`dltypes convert --dtype` from the float32 model"


def misfits(narrow: Net, sources: Mapping[str, Array], extremes: Extremes) -> Iterator[Finding]:
    """What is wrong with the constants of `narrow`, whose values were `sources` before rounding."""
    wiring = Wiring(narrow)
    crossings = crossings_of(narrow)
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
    if flawed and not is_mask and is_varied(array):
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
                and not (is_infinite or is_mask or only_bounds(node, tensor))
                and op not in KEEPERS
            ):
                return _too_large(node, name, peak, cause)
            if cause and op in _MULTIPLIERS and not wiring.from_values.isdisjoint(others):
                was = "" if is_infinite else f", which is {peak:.3g} in size,"
                message = f"`{name}`{was} is infinite in {cause}; times 0, that gives NaN"
                hint = f"use -{MASK_SIZES.get(cause.name, 1e30):g} in its place, or a Where"
                return _at(node, "infinite-mask", message, hint, name)
            passes = op in CARRIERS if is_mask else op in KEEPERS - {"Min", "Max", "Relu"}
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


def _too_large(node: Node, name: str, peak: float, dtype: DType) -> Finding:
    message = f"`{name}` reaches {peak:.3g}, and {dtype} ends at {float(dtype.max or 0):.5g}"
    return _at(node, "constant-overflow", message, f"keep it in float32 with {_CONVERT}", name)


def _at(node: Node, code: str, message: str, hint: str, name: str) -> Finding:
    return Finding(code, message, hint, node.name, node=f"{node.name}: {node.op_type} reads {name}")

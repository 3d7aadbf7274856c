"""Report the constants that a 16-bit dtype cannot hold: masks, weights and epsilons."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.errors import listing
from dltypes.ir.dtypes import FLOATS, dtype_of, is_float
from dltypes.ir.nodes import op_of
from dltypes.precision import masks
from dltypes.precision.graph import clone, data_dependent, readers
from dltypes.precision.weights import constants_of, float_constants
from dltypes.protocols import Array

_MULTIPLIERS = ("Mul", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose")
_CONVERT = "`dltypes convert --dtype` from the float32 model"


def check_constants(
    model: ir.Model, source: ir.Model, huge: masks.HugeConstants
) -> Iterator[Finding]:
    """Yield what is wrong with the constants of `model`, which were rounded from `source`'s."""
    model, originals = clone(model), {value.name: a for value, a in constants_of(source).items()}
    edges, from_data, vanished = masks.subgraph_edges(model), data_dependent(model), []
    for x, stored in float_constants(model).items():
        name = x.name if x.name in originals else str(x.name).removesuffix(f"_{dtype_of(x)}")
        array = originals.get(name, stored)
        if not readers(x) or name in huge.bounds:
            continue
        if array.size == 1 and array.any() and not stored.any():
            vanished.append((readers(x)[0], float(array.ravel()[0]), dtype_of(x)))
        elif found := _overflow(x, array, name in huge.masks, edges, from_data):
            yield found
    if vanished:
        (node, value, dtype), names = vanished[0], (str(each.name) for each, *_ in vanished)
        message = f"{value:.3g} becomes 0 in {dtype}, at {listing(names, 3)}"
        hint = f"if it guards a division, raise it, or keep the node in float32 with {_CONVERT}"
        yield _at(node, "precision-risk", message, hint, name="it")


def _overflow(
    constant: ir.Value, array: Array, is_mask: bool, edges: masks.Edges, from_data: set[ir.Value]
) -> Finding | None:
    name, first, peak = str(constant.name), readers(constant)[0], masks.peak_of(array)
    flawed = array.size - int(np.isfinite(array).sum())
    if flawed and not is_mask and masks.is_varied(array):
        message = f"the weight `{name}` has {flawed:,} infinite or NaN values, of {array.size:,}"
        return _at(first, "constant-overflow", message, f"make it again with {_CONVERT}", name)
    is_infinite = bool(flawed) and bool(np.isinf(array).any())
    if not is_infinite and all(masks.fits(dtype, peak) for dtype in FLOATS):
        return None
    # Each tensor that the value reaches, and the dtype that made it infinite on the way.
    reached: dict[ir.Value, DType | None] = {}
    pending: list[tuple[ir.Value, DType | None]] = [(constant, None)]
    passing = masks.PROPAGATING if is_mask else masks.PRESERVING - {"Min", "Max", "Relu"}
    while pending:
        x, cause = pending.pop()
        if x in reached or not is_float(x) or (dtype := dtype_of(x)) is None:
            continue
        if cause is None and (is_infinite or not masks.fits(dtype, peak)):
            cause = dtype
        reached[x] = cause
        pending += [(target, cause) for target in edges[x]]
        for node in readers(x):
            op, others = op_of(node), [other for other in node.inputs if other is not x]
            is_harmless = is_infinite or is_mask or masks.only_bounds(node, x)
            if cause and not is_harmless and op not in masks.PRESERVING:
                return _too_large(node, name, peak, cause)
            if cause and op in _MULTIPLIERS and not from_data.isdisjoint(others):
                was = "" if is_infinite else f", which is {peak:.3g} in size,"
                message = f"`{name}`{was} is infinite in {cause}; times 0, that gives NaN"
                hint = f"use -{masks.MASK_SIZES.get(cause.name, 1e30):g} in its place, or a Where"
                return _at(node, "infinite-mask", message, hint, name)
            pending += [(target, cause) for target in node.outputs if op in passing]
    causes = [(x, cause) for x, cause in reached.items() if cause]
    if is_infinite or not causes:
        return None
    if not is_mask:
        returned = [cause for x, cause in causes if x.is_graph_output()]
        return _too_large(first, name, peak, returned[0]) if returned else None
    message = f"the mask `{name}` is infinite in {causes[0][1]}; a row that is all masked gives NaN"
    return _at(first, "precision-risk", message, f"clamp it with {_CONVERT}", name)


def _too_large(node: ir.Node, name: str, peak: float, dtype: DType) -> Finding:
    message = f"`{name}` reaches {peak:.3g}, and {dtype} ends at {float(dtype.max or 0):.5g}"
    return _at(node, "constant-overflow", message, f"keep it in float32 with {_CONVERT}", name)


def _at(node: ir.Node, code: str, message: str, hint: str, name: str) -> Finding:
    return Finding(code, message, hint, node.name, node=f"{node.name}: {node.op_type} reads {name}")

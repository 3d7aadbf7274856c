"""Compare two models layer by layer, for the report and for the search."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DTYPES
from dltypes.core.precision import Layer
from dltypes.errors import RunError
from dltypes.ir.builder import Builder
from dltypes.ir.dtypes import FLOAT32, FLOAT64, dtype_of, dtypes_of, floats
from dltypes.ir.nodes import nodes_of, op_of, values_of
from dltypes.precision.calibration import Range
from dltypes.precision.graph import DATA_MOVEMENT, add_output
from dltypes.precision.masks import MASK_SIZES
from dltypes.precision.runner import Runner
from dltypes.precision.weights import reads_weight
from dltypes.protocols import Array, Feeds

# How many values of a tensor stand for it, at least.
_SAMPLED = 1024


def sample_activations(model: ir.Model, feeds: Feeds) -> dict[str, tuple[int, Array]]:
    """Return the size and evenly spaced values of the main graph's float tensors, if it runs."""
    outputs: dict[str, tuple[str, str]] = {}

    def instrument(new: Builder, _: object) -> None:
        numbers = (-1, 0, 1, 2, 1 << 62, 2 * _SAMPLED)
        flat, zero, one, two, end, share = (new.constant(np.array([n])) for n in numbers)
        tensors = values_of(new.graph)
        for name in (str(x.name) for node in model.graph for x in floats(node.outputs)):
            size = new("Shape", values := new("Reshape", tensors[name], flat))
            # An odd step does not stay in one channel.
            step = new("Add", new("Mul", new("Div", size, share), two), one)
            picked = new("Slice", values, zero, end, zero, step)
            picked = new.cast(picked, FLOAT32) if dtype_of(tensors[name]) is FLOAT64 else picked
            size_name = add_output(new.graph, size, [1], DTYPES["int64"])
            outputs[name] = size_name, add_output(new.graph, picked, [None])

    try:
        found = Runner(model, instrument)(feeds)
    except RunError:
        return {}
    return {name: (int(found[size][0]), found[values]) for name, (size, values) in outputs.items()}


def layers_of(
    reference: ir.Model,
    model: ir.Model,
    ranges: Mapping[str, Range],
    feeds: Feeds,
    masked: Collection[str] = (),
    reasons: Mapping[str, str] | None = None,
    dtypes: Mapping[str, str] | None = None,
) -> tuple[Layer, ...]:
    """Report each node's range, and its error on `feeds`. `dtypes` names the quantized nodes."""
    reasons, dtypes, layers = reasons or {}, dtypes or {}, []
    exact = sample_activations(reference, feeds)
    rounded = exact if model is reference else sample_activations(model, feeds)
    tensor_dtypes = dtypes_of(reference) | dtypes_of(model)
    for node in nodes_of(reference.graph):
        label, op, results = str(node.name), op_of(node), floats(node.outputs)
        is_shown = op not in DATA_MOVEMENT or reads_weight(node) or label in dtypes
        if not results or not (is_shown or (label in reasons and op != "Identity")):
            continue
        name, typical, error = str(results[0].name), None, None
        if name in exact:
            size, values = exact[name]
            kept = np.abs(values) < (MASK_SIZES["float16"] / 2 if name in masked else np.inf)
            sizes = np.abs(values[kept & (values != 0)])
            typical = float(np.median(sizes.astype(np.float64))) if sizes.size else None
            if name in rounded and rounded[name][0] == size:
                error = _distance(values[kept], rounded[name][1][kept])
        observed, reason = ranges.get(name, Range()), reasons.get(label)
        dtype = dtypes.get(label) or tensor_dtypes[name].name
        peak = observed.peak if observed.is_observed else None
        layers.append(
            Layer(label, node.op_type, dtype, peak, typical, error, reason, name in masked)
        )
    return tuple(layers)


def _distance(exact: Array, rounded: Array) -> float | None:
    if not np.isfinite(rounded).all():
        return np.inf
    length = float(np.linalg.norm(exact.astype(np.float64)))
    return float(np.linalg.norm(rounded.astype(np.float64) - exact)) / length if length else None


def least_headroom(layers: Sequence[Layer], dtype: str) -> tuple[float | None, str | None]:
    """A mask is meant to be huge, so what carries one does not count."""
    own = [
        (each.peak, each.name)
        for each in layers
        if each.dtype == dtype and each.peak and not each.is_mask
    ]
    if not own or DTYPES[dtype].kind != "floating":
        return None, None
    peak, name = max(own, key=lambda pair: pair[0])
    return float(DTYPES[dtype].max or 0) / peak, name

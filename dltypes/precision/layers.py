"""Each node's range and error, for the report."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from dltypes.core.dtype import DTYPES
from dltypes.core.precision import Layer
from dltypes.precision.constants import MASK_SIZES
from dltypes.precision.net import MOVERS, Net, op_of
from dltypes.precision.sketching import sketches
from dltypes.precision.watching import Range
from dltypes.protocols import Array, Feeds


def layers_of(
    wide: Net,
    narrow: Net,
    ranges: Mapping[str, Range],
    feeds: Feeds,
    masked: Collection[str] = (),
    reasons: Mapping[str, str] | None = None,
    dtypes: Mapping[str, str] | None = None,
) -> tuple[Layer, ...]:
    """The errors are those on `feeds`. `dtypes` names the nodes that compute in integers."""
    reasons, dtypes, layers = reasons or {}, dtypes or {}, []
    exact = sketches(wide, feeds)
    rounded = exact if narrow is wide else sketches(narrow, feeds)
    for node in wide.nodes():
        name = next(iter(wide.floats(node.output)), None)
        is_shown = op_of(node) not in MOVERS or wide.reads_weight(node) or node.name in dtypes
        if name is None or not (is_shown or (node.name in reasons and op_of(node) != "Identity")):
            continue
        seen, typical, error = ranges.get(name, Range()), None, None
        if name in exact:
            size, values = exact[name]
            kept = np.abs(values) < (MASK_SIZES["float16"] / 2 if name in masked else np.inf)
            sizes = np.abs(values[kept & (values != 0)])
            typical = float(np.median(sizes)) if sizes.size else None
            if name in rounded and rounded[name][0] == size:
                error = _distance(values[kept], rounded[name][1][kept])
        dtype = dtypes.get(node.name) or narrow.dtypes.get(name, wide.dtypes[name]).name
        peak, reason = seen.peak if seen.is_seen else None, reasons.get(node.name)
        layers.append(
            Layer(node.name, node.op_type, dtype, peak, typical, error, reason, name in masked)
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

"""The report's charts: one mark for each layer, on a logarithmic axis."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from dltypes.core.dtype import DTYPES
from dltypes.core.precision import QUANTIZED, Layer, Precision
from dltypes.core.text import plain

_WIDTH, _HEIGHT, _LEFT, _EDGE = 960, 280, 44, 10
_MAX_TICKS = 8
# Beyond this many decades of the usual values, a limit would squeeze the marks into a line.
_DECADES = 13

# In a quantized model a mask keeps its huge value, which says nothing of the layer.
_MASK = 1e30

# A layer, and the two ends of its mark.
_Mark = tuple[Layer, float, float]


def text(value: str) -> str:
    return escape(plain(value))


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def ranges(precision: Precision) -> str:
    dtype, limits = DTYPES[precision.dtype], {}
    if dtype.layout:
        limits[f"the largest {dtype}"] = float(dtype.max or 0)
        limits[f"the least normal {dtype}"] = 2.0**dtype.layout.min_exponent
    marks = [
        (layer, low, low if layer.is_mask else layer.peak)
        for layer in precision.layers
        if layer.peak and (low := min(layer.typical or layer.peak, layer.peak))
    ]
    near = {label: at for label, at in limits.items() if abs(math.log10(at)) < _DECADES}
    return _chart(
        "The range of each layer",
        precision,
        marks,
        near,
        float(dtype.max or 0) if limits else math.inf,
    )


def errors(precision: Precision) -> str:
    # What is broken stands at the top.
    marks = [(layer, at, at) for layer in precision.layers if (at := min(layer.error or 0, 10))]
    return _chart("The error of each layer", precision, marks, {}, 0.5)


def _chart(
    title: str,
    precision: Precision,
    marks: Sequence[_Mark],
    limits: Mapping[str, float],
    too_high: float,
) -> str:
    if precision.dtype in QUANTIZED:
        marks = [mark for mark in marks if (mark[0].peak or 0) < _MASK]
    powers = [
        math.log10(at) for at in (*(at for _, *ends in marks for at in ends), *limits.values())
    ]
    bottom = max(math.floor(min(powers, default=0)), -_DECADES)
    top = max(min(math.floor(max(powers, default=0)) + 1, _DECADES), bottom + 1)
    places = {layer.name: place for place, layer in enumerate(precision.layers)}
    pitch = (_WIDTH - _LEFT) / len(places)

    def y(value: float) -> float:
        share = min(max((top - math.log10(value)) / (top - bottom), 0), 1)
        return round(_EDGE + share * (_HEIGHT - 2 * _EDGE), 1)

    def rule(kind: str, value: float) -> str:
        return f'<line class="{kind}" x1="{_LEFT}" x2="{_WIDTH}" y1="{y(value)}" y2="{y(value)}"/>'

    parts, kinds = [], {}
    for power in range(bottom, top + 1, math.ceil((top - bottom) / _MAX_TICKS)):
        at = 10.0**power
        label = f'<text x="{_LEFT - 6}" y="{y(at) + 4:.1f}" text-anchor="end">1e{power}</text>'
        parts += [rule("grid", at), label]
    for layer, low, high in marks:
        kind = "wide" if layer.dtype in ("float32", "float64") else "narrow"
        is_wider = precision.dtype == "int4" and layer.dtype.startswith("int8")
        kind = "stored" if layer.dtype.endswith("weights") or is_wider else kind
        kind = "over" if kind != "wide" and high > too_high else kind
        kinds[kind] = "out of bounds" if kind == "over" else layer.dtype.partition(",")[0]
        x, width = (
            round(_LEFT + (places[layer.name] + 0.5) * pitch, 1),
            min(max(0.7 * pitch, 1.2), 10),
        )
        span = number(high) if low == high else f"{number(low)} to {number(high)}"
        parts.append(
            f'<line class="mark {kind}" x1="{x}" x2="{x}" y1="{y(high) - 1.5:.1f}" '
            f'y2="{y(low) + 1.5:.1f}" stroke-width="{width:.1f}">'
            f"<title>{text(layer.name)} ({text(layer.op)}, {layer.dtype}): {span}</title></line>"
        )
    for label, at in limits.items():
        parts += [rule("limit", at), f'<text x="{_LEFT + 4}" y="{y(at) - 4:.1f}">{label}</text>']
    picture = "\n".join(parts)
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
    return f"{opening}\n{picture}\n</svg>\n{_legend(kinds.items())}"


def _legend(kinds: Iterable[tuple[str, str]]) -> str:
    return (
        "<p>" + " &nbsp; ".join(f'<span class="{k}">■</span> {name}' for k, name in kinds) + "</p>"
    )

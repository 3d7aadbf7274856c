"""The chart of a comparison: each layer's error, on a logarithmic axis."""

from __future__ import annotations

import math

from dltypes.core.differences import Differences, LayerError
from dltypes.reports.charts import number, text

_WIDTH, _HEIGHT, _LEFT, _EDGE = 960, 300, 44, 14
# No error at all stands at the bottom, and a broken value at the top.
_LEAST, _MOST = 1e-9, 10.0
_MAX_LABEL = 60


def chart(differences: Differences) -> str:
    layers = differences.layers
    errors = [x for each in layers for x in (each.error, each.own_error) if x]
    powers = [math.log10(min(max(x, _LEAST), _MOST)) for x in (*errors, differences.rounding or 1)]
    bottom, top = math.floor(min(powers)) - 1, math.floor(max(powers)) + 1
    pitch = (_WIDTH - _LEFT) / len(layers)

    def x(place: int) -> float:
        return round(_LEFT + (place + 0.5) * pitch, 1)

    def y(value: float) -> float:
        power = math.log10(min(max(value, _LEAST), _MOST)) if value else bottom
        return round(_EDGE + (top - power) / (top - bottom) * (_HEIGHT - 2 * _EDGE), 1)

    def rule(kind: str, at: float) -> str:
        return f'<line class="{kind}" x1="{_LEFT}" x2="{_WIDTH}" y1="{at}" y2="{at}"/>'

    parts = []
    for power in range(bottom, top + 1):
        at = round(_EDGE + (top - power) / (top - bottom) * (_HEIGHT - 2 * _EDGE), 1)
        label = "0" if power == bottom else f"1e{power}"
        parts.append(rule("grid", at))
        parts.append(f'<text x="{_LEFT - 6}" y="{at + 4:.1f}" text-anchor="end">{label}</text>')
    if differences.rounding:
        at = y(differences.rounding)
        parts.append(rule("limit", at))
        parts.append(f'<text x="{_LEFT + 4}" y="{at - 4:.1f}">rounding in one layer</text>')
    line = " ".join(f"{x(place)},{y(each.error)}" for place, each in enumerate(layers))
    parts.append(f'<polyline class="wide" fill="none" stroke="currentColor" points="{line}"/>')
    radius = min(max(pitch / 2, 1.5), 4)
    for place, each in enumerate(layers):
        kind, size = ("over", 5) if each.is_fault else ("narrow", radius)
        for style, value, own in (("wide", each.error, radius / 2), (kind, each.own_error, size)):
            circle = f'<circle class="mark {style}" cx="{x(place)}" cy="{y(value)}" r="{own:.1f}">'
            parts.append(f"{circle}<title>{_title(each)}</title></circle>")
    if faults := [place for place, each in enumerate(layers) if each.is_fault]:
        fault, is_left = differences.faults[0], x(faults[0]) < _WIDTH / 2
        name = (fault.a.module or fault.b.module or fault.a.node)[-_MAX_LABEL:]
        at, anchor = y(layers[faults[0]].own_error) - 9, "start" if is_left else "end"
        position = f'x="{x(faults[0])}" y="{max(at, 10):.1f}" text-anchor="{anchor}"'
        parts.append(f"<text {position}>{text(name)}</text>")
    keys = [("wide", "each model by itself"), ("narrow", "on the same inputs")]
    keys += [("over", "a fault")] if faults else []
    legend = " &nbsp; ".join(f'<span class="{kind}">■</span> {name}' for kind, name in keys)
    opening = (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error along the graph">'
    )
    return "\n".join([opening, *parts, "</svg>", f"<p>{legend}</p>"])


def _title(layer: LayerError) -> str:
    return f"{text(str(layer.a))}: {number(layer.error)}, and {number(layer.own_error)} of its own"

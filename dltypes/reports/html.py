"""A report as one HTML page. It has no script and loads nothing, and every name is escaped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from dltypes.core.differences import Differences
from dltypes.core.finding import Finding, ModelResult, Report
from dltypes.core.precision import Precision, cosine_text, percent_text
from dltypes.reports import charts
from dltypes.reports.differences import chart

_START = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="dltypes">\n'
_HEAD = """<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>dltypes report</title>
<style>
:root { color-scheme: light dark; --faint: #8883; --dim: #777; --narrow: #2b7bba; --wide: #d98200;
  --stored: #3a9d7c; --error: #d33; --warning: #b87400; --note: #2b7bba }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, h2, td, li { overflow-wrap: anywhere }
h3 { margin: 2rem 0 0 }
p { margin: .3rem 0 } .dim, dt { color: var(--dim) }
dl { display: flex; flex-wrap: wrap; gap: .8rem 2.4rem } dd { margin: 0; font-size: 1.25rem }
table { border-collapse: collapse; width: 100%; font-size: .87rem }
th, td { text-align: left; padding: .2rem .7rem .2rem 0; border-bottom: 1px solid var(--faint) }
td:not(:first-child):not(:last-child) { white-space: nowrap }
ul { padding: 0; list-style: none }
li { border-left: 3px solid; padding-left: .8rem; margin: .8rem 0 }
li.error { border-color: var(--error) } li.warning { border-color: var(--warning) }
li.note { border-color: var(--note) }
details { margin: 1rem 0 } summary { cursor: pointer }
svg { width: 100%; font-size: 11px } svg text { fill: var(--dim) } .grid { stroke: var(--faint) }
.narrow { color: var(--narrow) } .wide { color: var(--wide) } .stored { color: var(--stored) }
.over { color: var(--error) } .mark { stroke: currentColor; fill: currentColor }
.limit { stroke: var(--error); stroke-dasharray: 5 4 }
</style>
"""


def is_page(path: Path) -> bool:
    """Whether an earlier report is there."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(_START) + 2).replace(b"\r", b"").startswith(_START.encode())
    except OSError:
        return False


def render(report: Report) -> str:
    parts = [f"<h1>dltypes: {'ok' if report.ok else 'failed'}</h1>"]
    if report.findings:
        parts += ["<ul>", *map(_finding, report.findings), "</ul>"]
    for model in report.models:
        parts += _model(model)
    return _START + _HEAD + "\n".join(parts) + "\n</html>\n"


def _finding(finding: Finding) -> str:
    head = f"<b>{finding.severity} [{finding.code}]</b> {charts.text(finding.file or '')}"
    lines = [(None, finding.message), ("node", finding.node), ("from", finding.source)]
    lines.append(("fix", finding.hint))
    rows = (
        f"<p>{f'<span class=dim>{label}</span> ' if label else ''}{charts.text(line)}</p>"
        for label, line in lines
        if line
    )
    return f'<li class="{finding.severity}">{head}{"".join(rows)}</li>'


def _model(model: ModelResult) -> Iterator[str]:
    if model.differences:
        yield from _differences(model.differences)
        return
    yield f"<h2>{charts.text(model.file or 'The model')}: {model.verdict}</h2>"
    if model.constraints:
        yield f"<p>It runs where {charts.text(', '.join(model.constraints))}.</p>"
    if (precision := model.precision) is None:
        yield '<p class="dim">It has no ranges: those take --data or --dtype.</p>'
        return
    figures = (f"<div><dt>{k}</dt><dd>{escape(v)}</dd></div>" for k, v in _figures(precision))
    yield f"<dl>{''.join(figures)}</dl>"
    if precision.budget_text:
        yield f"<p>Budget: {escape(precision.budget_text)}</p>"
    if precision.padding:
        yield f"<p>Not judged: the padding of {charts.text(', '.join(precision.padding))}</p>"
    if precision.clamped:
        yield f"<p>Clamped: {charts.text(', '.join(precision.clamped))}</p>"
    if not precision.layers:
        return
    yield "<h3>Range of each layer</h3>"
    yield '<p class="dim">From its typical value up to its largest, in the order of the graph.</p>'
    yield charts.ranges(precision)
    if any(layer.error for layer in precision.layers):
        yield "<h3>Error along the graph</h3>"
        yield '<p class="dim">Relative to float32, on some values of the hardest batch.</p>'
        yield charts.errors(precision)
    if kept := precision.kept:
        yield "<h3>What stayed in float32</h3>"
        yield _table(("node", "op", "why"), ((k.name, k.op, k.reason or "") for k in kept))
    rows = (
        (each.name, each.op, each.dtype, *map(charts.number, (each.typical, each.peak, each.error)))
        for each in precision.layers
    )
    table = _table(("node", "op", "dtype", "typical", "largest", "error"), rows)
    yield f"<details><summary>All layers</summary>{table}</details>"


def _differences(found: Differences) -> Iterator[str]:
    yield f"<h2>{charts.text(found.a)} and {charts.text(found.b)}</h2>"
    yield f"<p>Tolerance: {escape(found.tolerance)}</p>"
    verdicts = {True: "matches", False: "differs", None: "random"}
    outputs = (
        (
            each.a,
            *map(charts.number, (each.max_error, each.relative_error)),
            "" if each.worst_cosine is None else cosine_text(each.worst_cosine),
            verdicts[each.matches],
        )
        for each in found.outputs
    )
    if found.layers:
        yield "<h3>Error along the graph</h3>"
        yield '<p class="dim">Relative, at each tensor that both compute, in their order.</p>'
        yield chart(found)
    if found.outputs:
        yield "<h3>Outputs</h3>"
        yield _table(("output", "largest error", "relative", "worst cosine", "result"), outputs)
    if found.layers:
        rows = (
            (str(each.a), *map(charts.number, (each.error, each.own_error)), str(each.b))
            for each in found.layers
        )
        titles = charts.text(found.a), "by itself", "same inputs", charts.text(found.b)
        yield f"<details><summary>All layers</summary>{_table(titles, rows)}</details>"


def _figures(precision: Precision) -> Iterator[tuple[str, str]]:
    yield "dtype", precision.dtype
    yield "measured on", precision.basis
    if precision.bytes_before and precision.bytes_after:
        before, after = precision.bytes_before, precision.bytes_after
        unit, name = (1 << 20, "MiB") if before >= 1 << 20 else (1 << 10, "KiB")
        yield "size", f"{before / unit:,.1f} → {after / unit:,.1f} {name} ({after / before:.0%})"
    if precision.bits_per_weight:
        yield "bits per weight", f"{precision.bits_per_weight:.2f}"
    if precision.latency:
        yield "latency", f"{precision.latency.ratio:.2f}x the source's"
    if precision.worst_cosine is not None and precision.mean_cosine is not None:
        yield "worst cosine", cosine_text(precision.worst_cosine)
        yield "mean cosine", cosine_text(precision.mean_cosine)
    if precision.channel_error is not None:
        yield "worst channel", f"{percent_text(precision.channel_error)} of its spread"
    if precision.top1_agreement is not None:
        yield "top-1 agreement", f"{precision.top1_agreement:.2%}"
        yield "KL divergence", charts.number(precision.kl_divergence)
    if precision.changed_integers:
        yield "changed integers", f"{precision.changed_integers:,}"
    if precision.max_error is not None:
        yield "largest error", charts.number(precision.max_error)
    if precision.headroom is not None:
        yield "least headroom", f"{precision.headroom:,.3g}x"
    if precision.casts is not None:
        yield "casts", f"{precision.casts:,}"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{title}</th>" for title in titles)
    lines = ("".join(f"<td>{charts.text(cell)}</td>" for cell in row) for row in rows)
    return (
        f"<table><tr>{head}</tr>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"
    )

"""What `check` and `convert` show of narrow arithmetic."""

from __future__ import annotations

from collections.abc import Iterator

import click

from dltypes.cli.output import byte_size, plural, print_section, print_written
from dltypes.core.finding import ModelResult
from dltypes.core.precision import Precision, cosine_text, percent_text
from dltypes.core.text import plain

_MAX_REASONS = 8


def print_summary(destination: object, precision: Precision) -> None:
    remark = f"{byte_size(precision.bytes_before)} -> {byte_size(precision.bytes_after)}"
    if precision.latency and precision.latency.is_slower:
        remark = f"slower than its source ({precision.latency.ratio:.2f}x the time), {remark}"
    print_written(destination, remark)


def print_precision(result: ModelResult) -> None:
    if (precision := result.precision) is None:
        return
    click.echo(plain(f"{precision.dtype} on {precision.basis}: {_measures(precision)}"))
    for label, text in _figures(precision):
        click.echo(plain(f"  {label:<16}{text}"))
    if precision.headroom is not None:
        click.echo(plain(f"  least headroom  {precision.headroom:,.3g}x, at {precision.tightest}"))
    if precision.clamped:
        click.echo(plain(f"  clamped         {', '.join(precision.clamped[:_MAX_REASONS])}"))
    if precision.casts is not None:
        click.echo(f"  casts           {precision.casts:,}")
    if len(precision.settings) > 1:
        counts = [(plural(count, "node"), name) for name, count in precision.settings.items()]
        print_section("quantized as", counts, right=[0])
    kept = sorted(precision.kept, key=lambda layer: layer.op not in ("MatMul", "Gemm", "Conv"))
    rows = [(layer.name, layer.reason) for layer in kept[:_MAX_REASONS]]
    if rest := len(kept) - len(rows):
        rows.append((f"... and {rest:,} more", "--report or --format json lists all"))
    print_section(f"kept in float32: {plural(len(kept), 'node')}", rows)


def _figures(precision: Precision) -> Iterator[tuple[str, str]]:
    if precision.channel_error is not None:
        yield "worst channel", f"off by {percent_text(precision.channel_error)} of its spread"
    if precision.top1_agreement is not None:
        agreement = f"top-1 agreement {precision.top1_agreement:.2%}"
        yield "logits", f"{agreement}, KL divergence {precision.kl_divergence:.2g}"
    if precision.changed_integers:
        yield "integers", f"{precision.changed_integers:,} changed"
    if precision.padding:
        yield "not judged", f"the padding that {', '.join(precision.padding)} hides"
    if precision.budget_text:
        yield "budget", precision.budget_text
    if precision.latency:
        yield "latency", str(precision.latency)
    if precision.bits_per_weight:
        yield "size", f"{precision.bits_per_weight:.2f} bits for each weight"


def _measures(precision: Precision) -> str:
    if precision.max_error is None:
        return "it runs"
    if precision.worst_cosine is None or precision.mean_cosine is None:
        is_broken = precision.max_error == float("inf")
        return "an output is broken" if is_broken else f"errors up to {precision.max_error:.2g}"
    worst, mean = map(cosine_text, (precision.worst_cosine, precision.mean_cosine))
    return f"worst cosine {worst}, mean {mean}, errors up to {precision.max_error:.2g}"

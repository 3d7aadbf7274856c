from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dltypes.cli.interface import print_interface
from dltypes.cli.live import live_model, names_live_model
from dltypes.cli.options import format_option, report_option, specs_by_name, trust_option
from dltypes.cli.output import (
    FOUND_PROBLEMS,
    byte_size,
    plural,
    print_finding,
    print_json,
    print_section,
    print_targets,
    print_written,
    showing_progress,
)
from dltypes.cli.page import page_of
from dltypes.cli.precision import print_precision, print_summary
from dltypes.converting.targets import names_graph
from dltypes.core.dtype_names import parse_dtype
from dltypes.core.finding import ConversionError, Report
from dltypes.core.text import plain
from dltypes.errors import UsageError, listing
from dltypes.files import hub
from dltypes.files.detect import identify_checkpoint, is_pretrained_folder
from dltypes.reports.text import by_cause

if TYPE_CHECKING:
    from dltypes.casting.weights import Summary
    from dltypes.converting.request import Conversion

_MODEL_OPTIONS = {
    "task": "--task",
    "inputs": "--input",
    "require": "--require",
    "data": "--data",
    "max_error": "--max-error",
    "device": "--device",
    "signature": "--signature",
    "min_cosine": "--min-cosine",
    "cast_io": "--cast-io",
    "int32_inputs": "--int32-inputs",
    "opset": "--opset",
    "target": "--target",
    "channels_last": "--channels-last",
    "unfreeze": "--unfreeze",
    "page": "--report",
}
_WEIGHT_OPTIONS = {"casting": "--casting", "key": "--key"}
_WORST_TENSORS = 5


@dataclass(frozen=True)
class _Result:
    report: Report
    json_fields: dict[str, Any]
    show: Callable[[], None]


@click.command("convert")
@click.argument("source")
@click.argument("destination")
@click.option("--to", metavar="FORMAT", help="The target format, if the suffix does not say.")
@click.option("--task", metavar="TASK", help="Hugging Face model: what it is for.")
@click.option(
    "--input",
    "inputs",
    metavar="NAME=SPEC",
    multiple=True,
    help="Model: name an input's dims, as in 'input_ids=int64[batch, seq]'.",
)
@click.option(
    "--unfreeze", is_flag=True, default=None, help="ONNX model: free the fixed dims that are named."
)
@click.option("--require", metavar="LIMIT", multiple=True, help="Model: a limit, as in 'n >= 2'.")
@click.option(
    "--data", metavar="FILE", help="Model: real inputs in .npz, .safetensors or a folder."
)
@click.option("--max-error", type=float, metavar="X", help="Model: the allowed absolute error.")
@click.option("--signature", metavar="NAME", help="Model: which of its several signatures.")
@click.option("--device", metavar="D", help="Model: where to verify the result.  [default: cpu]")
@click.option("--opset", type=int, metavar="N", help="Model: the opset of an ONNX result.")
@click.option(
    "--target",
    metavar="NAME[@VERSION]",
    help="Model: the runtime that must take an ONNX result, as in onnxruntime-cpu@1.16.",
)
@click.option(
    "--channels-last",
    metavar="NAME",
    multiple=True,
    help="Model: give this input or output that layout.",
)
@click.option("--dtype", metavar="DTYPE", help="What a model computes in, or weights are cast to.")
@click.option("--min-cosine", type=float, metavar="X", help="Model: that of the worst output row.")
@click.option("--cast-io", is_flag=True, default=None, help="Model: float inputs and outputs too.")
@click.option("--int32-inputs", is_flag=True, default=None, help="Model: take int32 for int64.")
@click.option(
    "--casting",
    type=click.Choice(["exact", "checked", "saturate", "native"]),
    help="Weights: what a cast may change.  [default: checked]",
)
@click.option("--key", metavar="KEY", help="Weights: take one subtree, such as state_dict.")
@click.option("--keep", metavar="GLOB", multiple=True, help="Nodes or weights to leave alone.")
@click.option("--force", is_flag=True, help="Replace DESTINATION if it exists.")
@report_option
@trust_option
@format_option
def command(source: str, destination: str, output_format: str, **options: Any) -> None:
    """Convert a model among torch, JAX, TensorFlow and ONNX or for a runtime, or convert weights.

    SOURCE is a file, a folder, hf://ORG/NAME[@REVISION][/PATH], or the MODULE:NAME of a live
    model, which imports MODULE. Nothing is written if the result differs from its source by more
    than is allowed.
    """
    is_live = names_live_model(source)
    wants_graph = names_graph(options["to"], destination)
    checkpoint = None
    if not is_live and not (wants_graph and _has_a_config(source)):
        checkpoint = identify_checkpoint(Path(local := hub.local(source)))
    for name, flag in (_MODEL_OPTIONS if checkpoint else _WEIGHT_OPTIONS).items():
        if options[name] not in (None, ()):
            kind = "only weights" if checkpoint else "a model with a graph"
            hint = "leave it out"
            if checkpoint and is_pretrained_folder(Path(local)):
                kind, hint = "weights for this destination", "pass --to onnx to convert the model"
            raise UsageError(f"{source}: it holds {kind}, and {flag} does not apply", hint)
    with page_of(options["page"], (source, options["data"]), destination) as reports:
        try:
            with showing_progress():
                if checkpoint:
                    result = _convert_weights(local, checkpoint, destination, options)
                else:
                    model = live_model(source) if is_live else source
                    result = _convert_model(model, destination, options)
        except ConversionError as error:
            line = f"{click.style('refused', 'red', bold=True)} {plain(destination)}: not written"
            result = _Result(error.report, {}, lambda: click.echo(line))
        reports.append(result.report)
    if output_format == "json":
        print_json(
            result.report.to_dict() | {"signature": None, "weights": None} | result.json_fields
        )
    else:
        for first, *alike in by_cause(result.report.findings):
            print_finding(first, alike)
        result.show()
    raise SystemExit(0 if result.report.ok else FOUND_PROBLEMS)


def _has_a_config(source: str) -> bool:
    """Or may have one, which is not worth a download before the request has been checked."""
    return hub.address_of(source) is not None or is_pretrained_folder(Path(source))


def _convert_model(source: Any, destination: str, options: dict[str, Any]) -> _Result:
    from dltypes.converting.conversion import convert_graphs, joined
    from dltypes.converting.form_options import deployment_from, names_from
    from dltypes.converting.precision_options import narrowing_from
    from dltypes.converting.request import Request
    from dltypes.inference.signatures import tracing_from

    tracing = tracing_from(specs_by_name(options["inputs"]) or None, options["require"], None)
    shared = {key: options[key] for key in ("to", "data", "max_error", "force", "trust", "device")}
    tracing = replace(tracing, name=options["signature"], task=options["task"])
    budget = options["min_cosine"], options["max_error"]
    interface = bool(options["cast_io"]), bool(options["int32_inputs"])
    narrowing = narrowing_from(options["dtype"], *budget, options["keep"], *interface)
    request = Request(source, destination, tracing=tracing, narrowing=narrowing, **shared)
    deployment, names = deployment_from(options["target"]), names_from(options["channels_last"])
    request = replace(request, opset=options["opset"], deployment=deployment, channels_last=names)
    conversions = convert_graphs(replace(request, unfreeze=bool(options["unfreeze"])), load=False)
    conversion = joined(conversions)
    fields = {"signature": conversion.signature.to_dict()}
    return _Result(conversion.report, fields, lambda: _print_models(conversions))


def _convert_weights(
    source: str, found: tuple[str, Path], destination: str, options: dict[str, Any]
) -> _Result:
    from dltypes.casting.weights import Request, convert_weights

    if options["dtype"] is None and (options["casting"] or options["keep"]):
        raise UsageError("--casting and --keep are about a cast", "pass --dtype as well")
    dtype = None if options["dtype"] is None else parse_dtype(options["dtype"])
    shared = {key: options[key] for key in ("to", "keep", "force", "key")}
    casting: Any = options["casting"] or "checked"
    request = Request(Path(source), found, destination, dtype=dtype, casting=casting, **shared)
    summary = convert_weights(request)
    return _Result(summary.report, {"weights": summary.to_dict()}, lambda: _print_weights(summary))


def _print_models(conversions: list[Conversion]) -> None:
    for index, conversion in enumerate(conversions):
        if index:
            click.echo()
        _print_model(conversion)


def _print_model(conversion: Conversion) -> None:
    destination = conversion.report.models[0].file
    trials = conversion.report.models[0].comparisons
    if precision := conversion.report.models[0].precision:
        print_summary(destination, precision)
        print_targets(conversion.report)
        print_precision(conversion.report.models[0])
        print_interface(conversion.signature, is_brief=True)
        return
    # Wide values give wide outputs, whose errors say nothing of ordinary ones.
    worst = max(trial.max_error for trial in trials if trial.values is None)
    is_compared = conversion.report.models[0].verdict == "tested"
    how = f"matches its source within {worst:.1e}" if is_compared else "has its source's types"
    print_written(destination, f"{how} in {plural(len(trials), 'run')}")
    print_targets(conversion.report)
    print_interface(conversion.signature, is_brief=True)
    print_section(
        "compared at",
        [
            (
                ", ".join(f"{name} = {size}" for name, size in trial.sizes.items())
                or "its one size",
                f"{trial.max_error:.1e}",
                trial.data or trial.values or "",
            )
            for trial in trials
        ],
    )


def _print_weights(summary: Summary) -> None:
    sizes = f"{byte_size(summary.bytes_before)} -> {byte_size(summary.bytes_after)}"
    counts = f"{plural(summary.tensors, 'tensor')}, {len(summary.losses):,} cast"
    counts += f", {len(summary.decoded):,} decoded" if summary.decoded else ""
    beside = ", with its config" if summary.has_config else ""
    print_written(summary.destination, f"{counts}, {sizes}{beside}")
    schemes = Counter(map(str, summary.decoded.values()))
    print_section("decoded", [(plural(n, "tensor"), text) for text, n in schemes.items()], [0])
    if summary.dropped:
        dropped = listing(summary.dropped)
        print_section("left out, as only the quantized model used them", [(dropped,)])
    print_section(
        "lost most",
        [
            (
                name,
                f"relative error {loss.relative_error:.1e}",
                f"{plural(loss.underflowed, 'value')} became 0" if loss.underflowed else "",
            )
            for name, loss in list(summary.losses.items())[:_WORST_TENSORS]
            if loss.relative_error
        ],
    )
    rows = [(each.name, each.dtype.name, each.reason) for each in summary.kept[:_WORST_TENSORS]]
    if rest := len(summary.kept) - len(rows):
        rows.append((f"... and {rest:,} more", "", "--format json lists all"))
    print_section("kept their dtype", rows)
    if summary.subtrees:
        option = f"--key {shlex.quote(summary.subtrees[0])}"
        subtrees = listing(summary.subtrees)
        click.echo()
        click.echo(plain(f"its tensors are nested under {subtrees}; {option} takes one subtree"))

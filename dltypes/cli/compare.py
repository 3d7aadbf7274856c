from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from dltypes.cli.live import live_model, names_live_model
from dltypes.cli.options import report_format_option, specs_by_name, trust_option
from dltypes.cli.output import (
    FOUND_PROBLEMS,
    mark,
    plural,
    print_finding,
    print_report,
    print_section,
    print_written,
    showing_progress,
)
from dltypes.cli.page import page_of
from dltypes.core.differences import OutputError
from dltypes.core.finding import Report
from dltypes.core.precision import cosine_text
from dltypes.core.text import plain
from dltypes.errors import FileError, UsageError
from dltypes.system import packages, staging

_MAX_OUTPUTS = 12
_REDUCED = "a.onnx", "b.onnx", "inputs.npz"


@click.command("compare")
@click.argument("a")
@click.argument("b")
@click.option("--data", metavar="FILE", help="Real inputs in .npz, .safetensors or a folder.")
@click.option(
    "--input", "inputs", metavar="NAME=SPEC", multiple=True, help="Name or pin an input's dims."
)
@click.option("--max-error", type=float, metavar="X", help="The largest absolute difference.")
@click.option("--min-cosine", type=float, metavar="X", help="That of the worst output row.")
@click.option(
    "--report", "page", metavar="FILE.html", help="Also draw the error along the graph in a page."
)
@click.option(
    "--reduce", "folder", metavar="FOLDER", help="Write the first layer that differs, from both."
)
@trust_option
@report_format_option
def command(
    a: str,
    b: str,
    data: str | None,
    inputs: tuple[str, ...],
    max_error: float | None,
    min_cosine: float | None,
    page: str | None,
    folder: str | None,
    trust: bool,
    output_format: str,
) -> None:
    """Run two models on the same inputs, and name the first layer at which they part.

    A is the reference. Each is a model in any format, hf://ORG/NAME, or the MODULE:NAME of a live
    model, which imports MODULE. One may be a folder of saved inputs and outputs.
    """
    packages.require(["numpy"], "this comparison")
    from dltypes.comparing.comparison import compare_models
    from dltypes.comparing.request import Request
    from dltypes.inference.signatures import tracing_from

    tracing = tracing_from(specs_by_name(inputs) or None, (), None)
    if page and folder and Path(page).resolve().is_relative_to(Path(folder).resolve()):
        raise UsageError(f"{page}: it is in the folder of --reduce", "name a file outside it")
    with page_of(page, (a, b, data)) as reports, _staged(folder) as staged, showing_progress():
        first, second = (live_model(x) if names_live_model(x) else x for x in (a, b))
        limits = max_error, min_cosine
        request = Request(first, second, tracing, data, *limits, trust, bool(page), staged, (a, b))
        reports.append(report := compare_models(request))
        is_reduced = _publish(report, staged, folder)
    if output_format == "text":
        _print_text(report, folder, is_reduced)
    else:
        print_report(report, output_format)
    raise SystemExit(0 if report.ok else FOUND_PROBLEMS)


@contextmanager
def _staged(name: str | None) -> Iterator[Path | None]:
    """Refuses a bad folder at once. Nothing of the user's is replaced."""
    if name is None:
        yield None
        return
    _check_place(name)
    with staging.staging_folder(Path(name).resolve()) as folder:
        (folder / "reduced").mkdir()
        yield folder / "reduced"


def _check_place(name: str) -> None:
    path = Path(name)
    try:
        if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
            hint = "name a new or empty folder, or delete this one"
            raise FileError(f"{name}: it already exists, and is not an empty folder", hint)
        if not path.resolve().parent.is_dir():
            raise FileError(f"{name}: the folder {path.parent} does not exist", "create it")
    except OSError as error:
        raise staging.cannot_write(path, error) from None


def _publish(report: Report, staged: Path | None, name: str | None) -> bool:
    differences = report.models[0].differences
    if not (staged and name and differences and differences.faults):
        return False
    if not all((staged / file).is_file() for file in _REDUCED):
        return False
    _check_place(name)
    staging.publish(staged, Path(name).resolve(), force=False)
    return True


def _print_text(report: Report, folder: str | None, is_reduced: bool) -> None:
    (result,) = report.models
    differences = result.differences
    assert differences is not None
    for finding in report.findings:
        print_finding(finding)
    # Those that differ come first, so that a long list does not hide them.
    outputs = sorted(differences.outputs, key=lambda each: each.matches is not False)
    rows = [_row(each) for each in outputs[:_MAX_OUTPUTS]]
    if rows:
        heading = "", "largest error", "relative", "worst cosine", ""
        print_section("outputs", [heading, *rows], right=(1, 2, 3))
        if more := outputs[_MAX_OUTPUTS:]:
            click.echo(f"  ... and {len(more):,} more; --format json lists all")
        click.echo()
    if folder and is_reduced:
        a, b, data = (shlex.quote(str(Path(folder) / name)) for name in _REDUCED)
        print_written(folder, plain(f"run `dltypes compare {a} {b} --data {data}`"))
    elif folder:
        click.echo(f"{plain(folder)} was not written, since no layer was found to differ")
    within = f"{differences.tolerance}, in {plural(len(result.comparisons), 'run')}"
    wrong = sum(each.matches is False for each in outputs)
    if wrong:
        verb = "differs" if wrong == 1 else "differ"
        outcome = (
            f"{wrong:,} of {plural(len(outputs), 'output')} {verb} beyond {differences.tolerance}"
        )
    elif report.ok:
        outcome = f"the outputs match within {within}"
        outcome = "only random outputs were found" if result.verdict == "unchecked" else outcome
    else:
        outcome = "the comparison did not finish"
    click.echo(f"{mark(report)} {plain(differences.a)} and {plain(differences.b)}: {outcome}")


def _row(output: OutputError) -> tuple[str, ...]:
    if output.matches is None:
        return output.a, "", "", "", "random"
    cosine = "" if output.worst_cosine is None else cosine_text(output.worst_cosine)
    errors = f"{output.max_error:.2g}", f"{output.relative_error:.2g}"
    return output.a, *errors, cosine, "matches" if output.matches else "differs"

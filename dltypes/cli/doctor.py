from __future__ import annotations

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from dltypes import __version__
from dltypes.cli.options import format_option
from dltypes.cli.output import FOUND_PROBLEMS, plural, print_json, print_section, showing_progress
from dltypes.errors import DLTypesError, UsageError
from dltypes.protocols import registry
from dltypes.system import packages
from dltypes.system.progress import progress
from dltypes.system.worker import Worker

if TYPE_CHECKING:
    from dltypes.promotion.probing import Probed

_MAX_MISMATCHES = 20

_MODULES = """numpy ml_dtypes torch jax tensorflow keras onnx onnx_ir onnxscript onnxruntime tf2onnx
    ai_edge_litert tvm transformers cupy""".split()
# module: the adapter that lists its devices
_WITH_DEVICES = {
    "torch": "torch",
    "jax": "jax",
    "tensorflow": "tensorflow",
    "onnxruntime": "onnx",
    "cupy": "cupy",
}


@click.command("doctor")
@click.option("--probe", is_flag=True, help="Also run every op that has a promotion rule.")
@click.option("--framework", "frameworks", metavar="F", multiple=True, help="Probe only these.")
@click.option("--device", metavar="D", help="Where to probe.  [default: cpu]")
@format_option
def command(
    probe: bool, frameworks: tuple[str, ...], device: str | None, output_format: str
) -> None:
    """Show the frameworks, versions and devices that are found.

    With --probe, exit with 1 if a framework here does not follow the promotion rules.
    """
    if (frameworks or device) and not probe:
        raise UsageError("--framework and --device say what to probe", "pass --probe as well")
    probed = _probe(frameworks, device or "cpu") if probe else []
    with showing_progress(), ThreadPoolExecutor(4) as pool:
        progress("asking each framework for its devices")
        found = list(pool.map(_examine, _MODULES))
    about = {
        "dltypes": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }
    if output_format == "json":
        probes = {"probes": [asdict(result) for result in probed]} if probe else {}
        print_json({"version": 1, **about, "packages": found, **probes})
    else:
        click.echo(f"dltypes {__version__} on Python {about['python']}, {about['platform']}")
        rows = [
            (p["name"], p["version"] or "not installed", p["problem"] or ", ".join(p["devices"]))
            for p in found
        ]
        print_section("packages", rows)
        _print_probes(probed, device or "cpu")
    if any(result.mismatches or result.problem for result in probed):
        raise SystemExit(FOUND_PROBLEMS)


def _probe(frameworks: tuple[str, ...], device: str) -> list[Probed]:
    from dltypes.promotion import probing

    modes = probing.modes_to_probe(frameworks, device)
    with showing_progress(), ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        # Each thread gets this one's context, in which the spinner listens.
        jobs = [pool.submit(copy_context().run, probing.probe, mode, device) for mode in modes]
        return [job.result() for job in jobs]


def _print_probes(probed: list[Probed], device: str) -> None:
    def verdict(result: Probed) -> str:
        found = (
            f"{len(result.mismatches):,} differ" if result.mismatches else "all as the rules say"
        )
        left = f"; {result.skipped} that abort the process were not run" if result.skipped else ""
        return result.problem or found + left

    rows = [(result.mode, plural(result.cells, "cell"), verdict(result)) for result in probed]
    print_section(f"promotion on {device}", rows, right=[1])
    for result in probed:
        shown = result.mismatches[:: 1 + len(result.mismatches) // _MAX_MISMATCHES]
        rest = "; --format json lists all" if len(shown) < len(result.mismatches) else ""
        rows = [(m.cell, f"rules: {m.rules}", f"here: {m.real}") for m in shown]
        print_section(f"{result.mode} differs in{rest}", rows)


def _examine(module: str) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": module, "version": None, "devices": [], "problem": None}
    if not packages.is_installed(module):
        return entry
    found = packages.versions(module)
    entry["version"] = next(iter(found.values()), "unknown")
    if len(found) > 1:
        entry["problem"] = (
            f"{' and '.join(found)} overwrite each other: uninstall both, install one"
        )
    if packages.outdated(module):
        entry["problem"] = f"too old: dltypes needs {packages.OLDEST[module]} or newer"
    elif adapter := _WITH_DEVICES.get(module):
        try:
            # In a process of its own: a broken install may abort, and a good one claims the GPU.
            with Worker(module) as worker:
                entry["devices"] = worker.call(_devices, adapter)
        except DLTypesError as error:
            entry["problem"] = f"cannot be imported: {error.message}"
    return entry


def _devices(framework: str) -> list[str]:
    return registry.adapter(framework).tensors().devices()

"""Run a torch program at sizes that its tracer assumed would never come.

torch.export takes every dynamic size to be 2 or more, whatever range it stores. Most programs run
at 1 all the same; one with a `squeeze()` or an `x[:, -2]` does not.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.checking.compatibility import Doubt
from dltypes.core.finding import Finding
from dltypes.core.signature import TRACED_MINIMUM, Signature, input_domain
from dltypes.core.signature_json import parameter_totals
from dltypes.core.sizes import nearest_sizes
from dltypes.errors import DLTypesError, RunError
from dltypes.formats.torch.screen import screen
from dltypes.protocols import SourceModel, Tracing, registry
from dltypes.system import packages
from dltypes.system.progress import progress
from dltypes.system.worker import Worker

MAX_WEIGHT_BYTES = 4 << 30

Sizes = Mapping[str, int]


def settle(doubts: Sequence[Doubt], model: Any, signature: Signature, trust: bool) -> list[Finding]:
    """An error if the model fails, or the doubts' own notes if it cannot be run."""
    is_stored = isinstance(model, Signature) or not signature.provenance.skipped_small_sizes
    if is_stored or signature.name:
        return [doubt.finding for doubt in doubts]
    # Those with one small dim come first, so that a failure is blamed on the right one.
    distinct = {tuple(doubt.model_sizes.values()): doubt for doubt in doubts}
    cases = sorted(distinct.values(), key=lambda doubt: -sum(doubt.model_sizes.values()))
    try:
        failures = _run(model, signature, trust, [doubt.model_sizes for doubt in cases])
    except DLTypesError as error:
        notes = (doubt.finding for doubt in doubts)
        return [replace(note, message=f"{note.message}; not tested: {error}") for note in notes]
    for doubt, cause in zip(cases, failures, strict=True):
        if cause:
            message = f"{doubt.finding.message}; it fails there: {cause}"
            return [replace(doubt.finding, code="dim-range", message=message)]
    return []


def _run(model: Any, signature: Signature, trust: bool, cases: list[Sizes]) -> list[str | None]:
    file = formats.label(model)
    if file is None:
        return _try_sizes(registry.adapter("torch").sources().open_live(model, Tracing()), cases)
    if (parameter_totals(signature) or {"bytes": 0})["bytes"] > MAX_WEIGHT_BYTES:
        raise RunError(f"its weights are over {MAX_WEIGHT_BYTES >> 30} GiB")
    packages.require(("torch",), "running it")
    if not trust:
        screen(Path(file))
    progress(f"running {file} at sizes that its tracing did not cover")
    with Worker("torch") as worker:
        return worker.call(_try_file, Path(file), trust, cases)


def _try_file(path: Path, trust: bool, cases: list[Sizes]) -> list[str | None]:
    return _try_sizes(registry.adapter("torch").sources().open_file(path, trust, Tracing()), cases)


def _try_sizes(opened: AbstractContextManager[SourceModel], cases: list[Sizes]) -> list[str | None]:
    from dltypes.verify.compare import shape_surprise
    from dltypes.verify.inputs import InputGenerator

    failures: list[str | None] = []
    with opened as source:
        generator = InputGenerator(source.signature, source)
        for sizes in cases:
            try:
                _, outputs = generator.run_source(sizes, allow_nan=True)
                failures.append(shape_surprise(source.signature, sizes, outputs))
            except RunError as error:
                # If it also fails at sizes that were traced, the made-up values are at fault.
                traced = {name: max(size, TRACED_MINIMUM) for name, size in sizes.items()}
                inside = nearest_sizes(traced, input_domain(source.signature)) or traced
                generator.run_source(inside, allow_nan=True)
                failures.append(error.message)
    return failures

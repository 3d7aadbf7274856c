"""The steps of a change of precision that run ONNX Runtime. Call them in a worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from dltypes import registry
from dltypes.converting.jobs import run_file
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.isolate import progress
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.protocols.precision import Batch, GraphFile, Measured, Narrowing
from dltypes.staging import cannot_write

_GENERATED_BATCHES = 12

# Read once in each worker.
_nets: dict[Path, Any] = {}


def _net(file: GraphFile) -> Any:
    if file.path not in _nets:
        progress("reading its weights")
        _nets[file.path] = registry.hub_precision().load(file)
    return _nets[file.path]


def generate(file: GraphFile, signature: Signature) -> Sequence[Batch]:
    from dltypes.verify.generated import generated

    return generated(
        signature, registry.hub_precision().runnable(_net(file), True), _GENERATED_BATCHES
    )


def with_baseline(file: GraphFile, narrowing: Narrowing) -> Narrowing | Finding:
    found = registry.hub_precision().with_baseline(_net(file), narrowing, progress)
    return found if isinstance(found, Finding) else replace(narrowing, budget=found)


def write(
    file: GraphFile, narrowing: Narrowing, path: Path, weights_name: str, destination: Path | None
) -> Measured:
    try:
        return registry.hub_precision().narrow(_net(file), narrowing, path, weights_name, progress)
    except OSError as error:
        raise cannot_write(destination, error) from None


def risks_on_a_gpu(file: GraphFile, narrowing: Narrowing) -> list[Finding]:
    batches = [*narrowing.calibration, *narrowing.held_out]
    found = registry.hub_precision().judge(_net(file), narrowing.dtype, batches, progress).findings
    hint = "LiteRT's CPU computes in float32; on its GPU, do not allow precision loss"
    return [
        replace(
            f,
            code="precision-risk",
            message=f"where it computes in float16, {f.message}",
            hint=hint,
        )
        for f in found
        if f.severity == "error"
    ]


def loading(path: Path) -> list[Finding]:
    if refusal := registry.hub_runtime().refusal(path):
        hint = "use a runtime or a device that has those kernels, or choose another dtype"
        return [Finding("runtime-unsupported", refusal, hint, confirmed=True)]
    return []


@lru_cache(maxsize=1)
def _runnable(path: Path, widen: bool) -> Runnable:
    return registry.hub_precision().runnable(_net(GraphFile(path)), widen)


def run_faithfully(path: Path, feeds: Feeds, *_: object) -> list[Array]:
    return _runnable(path, False).run(feeds)


def run_source(file: GraphFile, widen: bool, is_random: bool, _: Path, feeds: Feeds) -> list[Array]:
    if is_random:  # Only fresh numbers show which outputs cannot be compared.
        return run_file(file.path, feeds)
    _net(file)
    return _runnable(file.path, widen).run(feeds)

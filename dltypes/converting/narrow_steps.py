"""The steps of a change of precision that run ONNX Runtime. Call them in a worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from dltypes import precision
from dltypes.converting.jobs import run_file
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.errors import RunError
from dltypes.precision.options import GraphFile, Narrowing
from dltypes.protocols import Array, Feeds, Runnable, registry
from dltypes.protocols.precision import Batch, Measured
from dltypes.system.staging import cannot_write

if TYPE_CHECKING:
    from dltypes.precision.loaded import LoadedModel

_GENERATED_BATCHES = 12

# Read once in each worker.
_nets: dict[Path, LoadedModel] = {}


def _net(file: GraphFile) -> LoadedModel:
    if file.path not in _nets:
        _nets[file.path] = precision.load(file)
    return _nets[file.path]


def generate(file: GraphFile, signature: Signature) -> Sequence[Batch]:
    from dltypes.verify.generated import generated

    return generated(signature, _net(file).runnable(True), _GENERATED_BATCHES)


def with_baseline(file: GraphFile, narrowing: Narrowing) -> Narrowing | Finding:
    found = _net(file).with_baseline(narrowing)
    return found if isinstance(found, Finding) else replace(narrowing, budget=found)


def write(
    file: GraphFile, narrowing: Narrowing, path: Path, weights_name: str, destination: Path | None
) -> Measured:
    try:
        return _net(file).narrow(narrowing, path, weights_name)
    except OSError as error:
        raise cannot_write(destination, error) from None


def risks_on_a_gpu(file: GraphFile, narrowing: Narrowing) -> list[Finding]:
    batches = [*narrowing.calibration, *narrowing.held_out]
    found = _net(file).judge(narrowing.dtype, batches).findings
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
    try:
        registry.runtime().open_file(path)
    except RunError as error:
        refusal = error.message
        hint = "use a runtime or a device that has those kernels, or choose another dtype"
        return [Finding("runtime-unsupported", refusal, hint, confirmed=True)]
    return []


@lru_cache(maxsize=1)
def _runnable(path: Path, widen: bool) -> Runnable:
    return _net(GraphFile(path)).runnable(widen)


def run_faithfully(path: Path, feeds: Feeds, *_: object) -> list[Array]:
    return _runnable(path, False).run(feeds)


def run_source(file: GraphFile, widen: bool, is_random: bool, _: Path, feeds: Feeds) -> list[Array]:
    if is_random:  # Only fresh numbers show which outputs cannot be compared.
        return run_file(file.path, feeds)
    _net(file)
    return _runnable(file.path, widen).run(feeds)

"""The parts of a change of precision that run ONNX Runtime. Host them in a worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from dltypes import precision
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.errors import RunError
from dltypes.precision.options import GraphFile, Narrowing
from dltypes.protocols import Array, Feeds, Runnable, registry
from dltypes.protocols.precision import Batch, Measured
from dltypes.system.staging import cannot_write
from dltypes.verify.generated import generated
from dltypes.verify.onnx_file import OnnxFile

_GENERATED_BATCHES = 12


class SimulatedFile(OnnxFile):
    """A graph that is run in its own arithmetic, also where ONNX Runtime has no such kernels."""

    @cached_property
    def _simulated(self) -> Runnable:
        return precision.load(GraphFile(self._path)).runnable(widen=False)

    def run(self, feeds: Feeds, /) -> list[Array]:
        return self._simulated.run(feeds)


class WideModel(Runnable):
    """The model whose precision changes. `run` gives what the result is compared with."""

    def __init__(self, file: GraphFile, widen: bool, is_random: bool) -> None:
        self._model, self._file = precision.load(file), file
        self._widen, self._is_random = widen, is_random

    @cached_property
    def _reference(self) -> Runnable:
        # Only fresh numbers show which outputs cannot be compared.
        return OnnxFile(self._file.path) if self._is_random else self._model.runnable(self._widen)

    def run(self, feeds: Feeds, /) -> list[Array]:
        return self._reference.run(feeds)

    def generate(self, signature: Signature) -> Sequence[Batch]:
        return generated(signature, self._model.runnable(widen=True), _GENERATED_BATCHES)

    def with_baseline(self, narrowing: Narrowing) -> Narrowing | Finding:
        found = self._model.with_baseline(narrowing)
        return found if isinstance(found, Finding) else replace(narrowing, budget=found)

    def write(
        self, narrowing: Narrowing, path: Path, weights_name: str, destination: Path | None
    ) -> Measured:
        try:
            return self._model.narrow(narrowing, path, weights_name)
        except OSError as error:
            raise cannot_write(destination, error) from None

    def risks_on_a_gpu(self, narrowing: Narrowing) -> list[Finding]:
        batches = [*narrowing.calibration, *narrowing.held_out]
        hint = "LiteRT's CPU computes in float32; on its GPU, do not allow precision loss"
        return [
            replace(
                f,
                code="precision-risk",
                message=f"where it computes in float16, {f.message}",
                hint=hint,
            )
            for f in self._model.judge(narrowing.dtype, batches).findings
            if f.severity == "error"
        ]


def load_failures(path: Path) -> list[Finding]:
    try:
        registry.runtime().open_file(path)
    except RunError as error:
        hint = "use a runtime or a device that has those kernels, or choose another dtype"
        return [Finding("runtime-unsupported", error.message, hint, confirmed=True)]
    return []


def import_recipes() -> None:
    import dltypes.precision.loaded  # noqa: F401

    registry.runtime()

"""An ONNX file as a model that can be run. ONNX Runtime can abort, so host it in a worker."""

from __future__ import annotations

from pathlib import Path

from dltypes.core.device import CPU, Device
from dltypes.errors import RunError
from dltypes.protocols import Array, Feeds, Session, WithoutHints, registry
from dltypes.system import packages


class OnnxFile(WithoutHints):
    """With `same_noise`, its random nodes draw the same numbers in each run."""

    def __init__(self, path: Path, device: Device = CPU, same_noise: bool = False) -> None:
        if not packages.is_installed("onnxruntime"):
            raise RunError("ONNX Runtime is not installed")
        self._path, self._device, self._seed = path, device, 0 if same_noise else None
        self._session: Session | None = None

    def run(self, feeds: Feeds, /) -> list[Array]:
        if self._session is None or self._seed is not None:
            self._session = None  # The old one goes first, to save memory.
            self._session = registry.runtime().open_file(self._path, self._device, self._seed)
        return list(self._session.run(feeds).values())

    def run_exactly(self, feeds: Feeds, /) -> list[Array]:
        from dltypes.verify.perturbed import run_with_workarounds

        return run_with_workarounds(self._path, feeds)

    def run_nudged(self, feeds: Feeds, by: float, seed: int) -> list[Array]:
        from dltypes.verify.perturbed import run_nudged

        return run_nudged(self._path, feeds, by, seed)

    def run_rounded(self, feeds: Feeds, by: float) -> list[Array]:
        from dltypes.verify.perturbed import run_rounded

        return run_rounded(self._path, feeds, by)

    def tensors(self, feeds: Feeds, /) -> Feeds:
        from dltypes.verify.perturbed import all_tensors

        return all_tensors(self._path, feeds)

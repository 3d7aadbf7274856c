"""An ONNX file as a model that can be run. ONNX Runtime can abort, so host it in a worker."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dltypes.core.device import CPU, Device
from dltypes.errors import RunError
from dltypes.protocols import Array, Feeds, Runnable, Session, registry
from dltypes.system import packages

if TYPE_CHECKING:
    from dltypes.verify.perturbed import PerturbedFile


class OnnxFile(Runnable):
    """With `same_noise`, its random nodes draw the same numbers in each run."""

    def __init__(self, path: Path, device: Device = CPU, same_noise: bool = False) -> None:
        if not packages.is_usable("onnxruntime"):
            raise RunError("ONNX Runtime is not installed")
        self._path, self._device, self._seed = path, device, 0 if same_noise else None
        self._session: Session | None = None

    def run(self, feeds: Feeds, /) -> list[Array]:
        if self._session is None or self._seed is not None:
            self._session = None  # The old one goes first, to save memory.
            self._session = registry.runtime().open_file(self._path, self._device, self._seed)
        return list(self._session.run(feeds).values())

    @cached_property
    def perturbed(self) -> PerturbedFile:
        from dltypes.verify.perturbed import PerturbedFile

        return PerturbedFile(self._path)

    def run_exactly(self, feeds: Feeds, /) -> list[Array]:
        return self.perturbed.run_with_workarounds(feeds)

    def tensors(self, feeds: Feeds, /) -> Feeds:
        return self.perturbed.all_tensors(feeds)


class NewerOnnxFile(OnnxFile):
    """A source that is converted because runtimes lack its opset or its kernels. The installed one
    may lack them too, and ONNX's reference implementation then runs it."""

    _stand_in: Callable[[Feeds], list[Array]] | None = None

    def run(self, feeds: Feeds, /) -> list[Array]:
        if self._stand_in is None and self._session is None:
            try:
                self._session = registry.runtime().open_file(self._path, self._device, self._seed)
            except RunError:
                from dltypes.verify.stand_in import stand_in_for

                self._stand_in = stand_in_for(self._path)
        return self._stand_in(feeds) if self._stand_in else super().run(feeds)

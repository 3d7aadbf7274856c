"""An ONNX file as a model that can be run, in a worker process that starts when it is needed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from dltypes.errors import RunError
from dltypes.protocols import Array, Feeds, WithoutHints
from dltypes.system import packages
from dltypes.system.worker import Worker


class OnnxFile(WithoutHints):
    """`run` takes the path and the feeds, and is called in the worker."""

    def __init__(
        self, path: Path, stack: ExitStack, run: Callable[..., list[Array]], *options: Any
    ) -> None:
        self._path, self._stack, self._run, self._options = path, stack, run, options

    @cached_property
    def _worker(self) -> Worker:
        if not packages.is_installed("onnxruntime"):
            raise RunError("ONNX Runtime is not installed")
        return self._stack.enter_context(Worker("ONNX Runtime"))

    def started(self) -> OnnxFile:
        """Now, so that it is ready when the file is."""
        assert self._worker
        return self

    def run(self, feeds: Feeds, /) -> list[Array]:
        return self._worker.call(self._run, self._path, feeds, *self._options)

    def run_exactly(self, feeds: Feeds, /) -> list[Array]:
        return self._worker.call(_run_with_workarounds, self._path, feeds)

    def run_nudged(self, feeds: Feeds, by: float, seed: int) -> list[Array]:
        return self._worker.call(_run_nudged, self._path, feeds, by, seed)

    def run_rounded(self, feeds: Feeds, by: float) -> list[Array]:
        return self._worker.call(_run_rounded, self._path, feeds, by)

    def tensors(self, feeds: Feeds, /) -> Feeds:
        return self._worker.call(_all_tensors, self._path, feeds)


def _run_with_workarounds(path: Path, feeds: Feeds) -> list[Array]:
    from dltypes.verify import perturbed

    return perturbed.run_with_workarounds(path, feeds)


def _run_nudged(path: Path, feeds: Feeds, by: float, seed: int) -> list[Array]:
    from dltypes.verify import perturbed

    return perturbed.run_nudged(path, feeds, by, seed)


def _run_rounded(path: Path, feeds: Feeds, by: float) -> list[Array]:
    from dltypes.verify import perturbed

    return perturbed.run_rounded(path, feeds, by)


def _all_tensors(path: Path, feeds: Feeds) -> Feeds:
    from dltypes.verify import perturbed

    return perturbed.all_tensors(path, feeds)

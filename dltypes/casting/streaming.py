"""Cast or decode a checkpoint's tensors, a piece at a time on every core."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dltypes.casting import decoding, floats
from dltypes.casting.floats import Loss, RefusedValue
from dltypes.casting.planning import Plan
from dltypes.casting.rules import Casting
from dltypes.core.dtype import DType
from dltypes.core.finding import ConversionError, Finding, ModelResult, Report
from dltypes.formats import reading
from dltypes.formats.checkpoint import Piece, Weight
from dltypes.system.progress import progress

# Large enough that NumPy's calls outweigh the interpreter's; small enough to stay in the cache.
PIECE_ELEMENTS = 1 << 18
_MAX_THREADS = 32
_PROGRESS_BYTES = 16 << 20

Converted: TypeAlias = tuple[Any, Loss | None]


def refused(finding: Finding, source: Path) -> ConversionError:
    file = str(source)
    return ConversionError(Report((replace(finding, file=file),), (ModelResult(file, "failed"),)))


class Caster:
    def __init__(self, plan: Plan, source: Path, casting: Casting, total_bytes: int) -> None:
        self._decoded, self._source, self._casting = plan.decoded, source, casting
        self.originals = {weight.name: weight for weight in plan.source.weights}
        self.losses: dict[str, Loss] = {}
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._threads = min(cores or 1, _MAX_THREADS)
        self.pool = ThreadPoolExecutor(self._threads)
        self._total_bytes, self._done_bytes, self._shown_bytes = total_bytes, 0, 0

    def stream(self, weights: Sequence[Weight]) -> Iterator[Any]:
        """The converted bytes in order, with a bounded number of pieces under way."""
        pending: deque[tuple[Weight, int, Future[Converted]]] = deque()
        with reading(self._source):
            for weight in weights:
                for start, task in self._tasks(weight):
                    pending.append((weight, start, self.pool.submit(task)))
                    if len(pending) > 4 * self._threads:
                        yield self._finish(*pending.popleft())
            while pending:
                yield self._finish(*pending.popleft())

    def _tasks(self, weight: Weight) -> Iterator[tuple[int, Callable[[], Converted]]]:
        """Each with the flat index of its first element."""
        if coded := self._decoded.get(weight.name):
            for part in decoding.pieces(coded, PIECE_ELEMENTS):
                yield part.start, partial(decoding.decode, part, weight.dtype, self._casting)
            return
        source = self.originals[weight.name].dtype
        pieces = self.originals[weight.name].pieces(source.nbytes([PIECE_ELEMENTS]))
        for number, piece in enumerate(pieces):
            yield number * PIECE_ELEMENTS, partial(self._cast, piece, source, weight.dtype)

    def _cast(self, piece: Piece, source: DType, target: DType) -> Converted:
        if source is target:
            return piece(), None
        bits = np.frombuffer(piece(), floats.storage(source))
        return floats.cast(bits, source, target, self._casting)

    def _finish(self, weight: Weight, start: int, task: Future[Converted]) -> Any:
        try:
            data, loss = task.result()
        except RefusedValue as value:
            raise self._refusal(weight, start + value.index, value) from None
        if loss is not None:
            before = self.losses.get(weight.name) if start else None
            self.losses[weight.name] = loss if before is None else before + loss
        self._done_bytes += memoryview(data).nbytes
        if not start or self._done_bytes - self._shown_bytes > _PROGRESS_BYTES:
            self._shown_bytes = self._done_bytes
            progress(weight.name, min(self._done_bytes / self._total_bytes, 1))
        return data

    def _refusal(self, weight: Weight, index: int, value: RefusedValue) -> ConversionError:
        place = list(map(int, np.unravel_index(index, weight.shape)))
        found = f"`{weight.name}` has {value.value:.9g} at {place}"
        keep = "leave the tensor alone with --keep"
        if value.overflows:
            message = f"{found}, and the largest {weight.dtype} is {weight.dtype.max:.9g}"
            code = "overflow"
            hint = f"{keep}, choose a wider dtype, or clamp with --casting saturate"
        else:
            message = f"{found}, which {weight.dtype} would round"
            code, hint = "inexact", f"{keep}, or allow rounding with --casting checked"
        return refused(Finding(code, message, hint, weight.name), self._source)

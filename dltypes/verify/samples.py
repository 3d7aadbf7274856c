"""Real inputs as small batches, so that memory does not grow with their number."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.signature import Signature
from dltypes.errors import UsageError
from dltypes.protocols import Array, Feeds
from dltypes.verify.columns import Column
from dltypes.verify.data import as_input, fed_as, fit, require_arrays, sources
from dltypes.verify.data_shapes import WrongShape
from dltypes.verify.sample_axes import sample_axes

_MAX_ROWS = 16
_MAX_VALUES = 1 << 19
# An integer is most often a token, which a model turns into a vector.
_VALUES_PER_INTEGER = 256
# Or into the logits of a vocabulary, of which a batch may hold this many times more.
_OUTPUTS_PER_INPUT = 16
_HELD_OUT_EVERY = 4

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Batch:
    """`rows` are taken along the axes in `cut`; the other columns are the same for every sample."""

    label: str
    count: int
    columns: Mapping[str, Column]
    dtypes: Mapping[str, DType | None]
    cut: Mapping[str, int] = field(default_factory=dict)
    rows: slice | int = 0

    def load(self) -> Feeds:
        return {
            name: as_input(self.label, name, self._read(name), self.dtypes[name])
            for name in self.columns
        }

    def _read(self, name: str) -> Array:
        column = self.columns[name]
        if name not in self.cut:
            return np.asarray(column[...], order="C")
        before = (slice(None),) * self.cut[name]
        return np.asarray(column[(*before, self.rows) if before else self.rows], order="C")


def split(data: Any, signature: Signature) -> list[Batch]:
    """Raises UsageError, without reading a value, where the shapes do not fit the model."""
    return [batch for label, own in sources(data) for batch in _split(label, own, signature)]


def first_batch(data: Any, signature: Signature) -> list[Batch]:
    return _split(*next(sources(data)), signature)[:1]


def as_saved(data: Any, signature: Signature) -> list[Batch]:
    """Takes what `split` takes, but cuts only a file that the model cannot take whole."""
    return [
        batch
        for label, own in sources(data)
        for batch in _split(label, own, signature, prefer_whole=True)
    ]


def _split(
    label: str, columns: Mapping[str, Column], signature: Signature, prefer_whole: bool = False
) -> list[Batch]:
    inputs = signature.inputs
    require_arrays(label, columns, signature)
    own = {name: columns[name] for name in inputs}
    dtypes = {name: spec.dtype for name, spec in inputs.items()}
    cut = sample_axes(own, signature)
    lead = next(iter(cut), None)
    total = 0 if lead is None else own[lead].shape[cut[lead]]

    def check(rows: tuple[int, ...] | None = None) -> None:
        """With `rows` in the place of the axes that are cut."""
        blanks = {}
        for name, column in own.items():
            shape = column.shape
            if rows is not None and name in cut:
                shape = (*shape[: cut[name]], *rows, *shape[cut[name] + 1 :])
            blanks[name] = np.broadcast_to(np.zeros((), fed_as(column.dtype, dtypes[name])), shape)
        fit(label if rows is None else f"each batch of {label}", blanks, signature)

    def in_steps(step: int) -> list[Batch]:
        """The last one takes the rest too."""
        return [
            Batch(_rows_of(label, start, stop), stop - start, own, dtypes, cut, slice(start, stop))
            for start, stop in pairwise([*range(0, total - total % step, step), total])
        ]

    whole = [Batch(label, 1, own, dtypes)]
    if prefer_whole:
        with suppress(UsageError):
            check()
            return whole
    if total and all(len(own[name].shape) == (inputs[name].rank or 0) + 1 for name in cut):
        # If these do not fit either, the error should show the shapes that were saved.
        with suppress(WrongShape):
            check(())
            return [Batch(f"sample {n} of {label}", 1, own, dtypes, cut, n) for n in range(total)]
    # Such as the edges of a graph, which would point beyond a part of its nodes.
    is_indexed = any(
        own[name].dtype.kind in "iu" and not all(isinstance(d, int) for d in spec.shape or ())
        for name, spec in inputs.items()
        if name not in cut
    )
    if lead and total > 1 and not is_indexed and len(own[lead].shape) == inputs[lead].rank:
        stated = (inputs[lead].shape or (None,))[cut[lead]]
        if not isinstance(stated, int):
            for step in _steps([own[name] for name in cut], total, signature):
                # The axis may be limited or tied to another, or the whole has the same fault.
                with suppress(UsageError):
                    for size in {step, step + total % step}:
                        check((size,))
                    return in_steps(step)
        elif 0 < stated < total:
            check((stated,))
            if total % stated:
                message = f"{label}: it has {total} samples, and the model takes {stated} at a time"
                raise UsageError(message, f"save a multiple of {stated}")
            return in_steps(stated)
    check()
    return whole


def _steps(columns: Sequence[Column], total: int, signature: Signature) -> list[int]:
    """The samples in a batch: as many as is usual, or one for a model that takes few."""
    widths = (spec.shape[-1] for spec in signature.outputs.values() if spec.shape)
    widest = max((size for size in widths if isinstance(size, int)), default=0)
    per_integer = max(_VALUES_PER_INTEGER, widest // _OUTPUTS_PER_INPUT)
    values = max(
        math.prod(column.shape) // total * (per_integer if column.dtype.kind == "i" else 1)
        for column in columns
    )
    return [max(1, min(_MAX_ROWS, _MAX_VALUES // max(values, 1), total // _HELD_OUT_EVERY)), 1]


def _rows_of(label: str, start: int, stop: int) -> str:
    return (
        f"sample {start} of {label}"
        if stop == start + 1
        else f"samples {start} to {stop - 1} of {label}"
    )


def hold_out(batches: Sequence[T]) -> tuple[list[T], list[T]]:
    """Those to calibrate on, and every fourth to judge by."""
    last = min(len(batches), _HELD_OUT_EVERY) - 1
    held = set(range(last, len(batches), _HELD_OUT_EVERY)) if last else set()
    return [b for i, b in enumerate(batches) if i not in held], [batches[i] for i in sorted(held)]

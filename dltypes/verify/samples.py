"""Real inputs as small batches, so that memory does not grow with their number."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from dltypes.core.dim import Expr, symbols_of
from dltypes.core.dtype import DType
from dltypes.core.errors import UsageError
from dltypes.core.signature import Signature
from dltypes.protocols import Array, Feeds
from dltypes.tensors import dtype as dtype_of
from dltypes.verify.columns import Column
from dltypes.verify.data import fit, sources

_MAX_ROWS = 16
_MAX_VALUES = 1 << 19
# An integer is most often a token, which a model turns into a vector.
_VALUES_PER_INTEGER = 256
_HELD_OUT_EVERY = 4
_LENGTH = re.compile("seq|time|len|frame|token|node", re.IGNORECASE)

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Batch:
    """`rows` are taken of the columns in `cut`; the others are the same for every sample."""

    label: str
    count: int
    columns: Mapping[str, Column]
    dtypes: Mapping[str, DType | None]
    cut: Sequence[str] = ()
    rows: slice | int = 0

    def load(self) -> Feeds:
        return {
            name: self._fitted(name, column[self.rows] if name in self.cut else column[...])
            for name, column in self.columns.items()
        }

    def _fitted(self, name: str, array: Array) -> Array:
        if (dtype := _fed_as(array.dtype, self.dtypes[name])) == array.dtype:
            return np.asarray(array, order="C")
        if array.dtype.kind == "V" and dtype_of(array).kind == "opaque":
            return np.asarray(array, order="C").view(dtype)
        with np.errstate(all="ignore"):
            cast = np.asarray(array).astype(dtype, order="C")
        lost = cast != array if array.dtype.kind in "iu" else np.isfinite(cast) < np.isfinite(array)
        if lost.any():
            message = (
                f"{self.label}: `{name}` has {array[lost].ravel()[0]}, which {dtype} cannot hold"
            )
            raise UsageError(message, "scale the data, or let the model take a wider dtype")
        return cast


def _fed_as(stored: np.dtype[Any], wanted: DType | None) -> np.dtype[Any]:
    """A float is rounded to the input's own, and an integer takes the input's width."""
    if wanted is None or wanted.kind not in ("floating", "integer"):
        return stored
    # NumPy saves bfloat16 as two raw bytes.
    is_raw = stored.str == "|V2" and wanted.name == "bfloat16"
    return (
        np.dtype(wanted.to("numpy")) if is_raw or dtype_of(stored).kind == wanted.kind else stored
    )


def split(data: Any, signature: Signature) -> list[Batch]:
    """Raises UsageError, without reading a value, where the shapes do not fit the model."""
    return [batch for label, own in sources(data) for batch in _split(label, own, signature)]


def first_batch(data: Any, signature: Signature) -> list[Batch]:
    return _split(*next(sources(data)), signature)[:1]


def _split(label: str, columns: Mapping[str, Column], signature: Signature) -> list[Batch]:
    inputs = signature.inputs
    dtypes = {name: spec.dtype for name, spec in inputs.items()}

    def check(cut: Sequence[str], lead: tuple[int, ...]) -> None:
        blanks = {
            name: np.broadcast_to(
                np.zeros((), _fed_as(column.dtype, dtypes.get(name))),
                (*lead, *column.shape[1:]) if name in cut else column.shape,
            )
            for name, column in columns.items()
        }
        fit(label, blanks, signature)

    own = {name: columns[name] for name in inputs if name in columns}
    cut = [name for name in own if _has_samples(name, own[name], signature)]
    total = own[cut[0]].shape[0] if cut else 0
    cut = [name for name in cut if own[name].shape[0] == total]
    if total and all(len(own[name].shape) == (inputs[name].rank or 0) + 1 for name in cut):
        check(cut, ())
        return [Batch(f"sample {row} of {label}", 1, own, dtypes, cut, row) for row in range(total)]
    # Such as the edges of a graph, which would point beyond a part of its nodes.
    is_indexed = any(
        own[name].dtype.kind in "iu" and not all(isinstance(d, int) for d in spec.shape or ())
        for name, spec in inputs.items()
        if name in own and name not in cut
    )
    if total > 1 and not is_indexed:
        stated = (inputs[cut[0]].shape or (None,))[0]
        step = _step([own[name] for name in cut], stated)
        if isinstance(stated, int) and total > step and total % step:
            check(cut, (step,))
            message = f"{label}: it has {total} samples, and the model takes {step} at a time"
            raise UsageError(message, f"save a multiple of {step}")
        starts = range(0, total - total % step, step)
        spans = list(zip(starts, [*starts[1:], total], strict=False))
        try:
            for size in {stop - start for start, stop in spans} or {total}:
                check(cut, (size,))
        except UsageError:
            pass  # Its first axis is tied to another, or the whole has the same fault.
        else:
            return [
                Batch(
                    _rows_of(label, start, stop), stop - start, own, dtypes, cut, slice(start, stop)
                )
                for start, stop in spans
            ]
    check((), ())
    return [Batch(label, 1, own, dtypes)]


def _has_samples(name: str, column: Column, signature: Signature) -> bool:
    """Not where the model reduces over the first axis, calls it a length, or another its batch."""
    shape = signature.inputs[name].shape
    if not column.shape or shape is None:
        return False
    if len(column.shape) != len(shape) or not isinstance(shape[0], Expr):
        return column.shape[:1] != shape[:1] or len(column.shape) != len(shape)
    if any("batch" in symbol.lower() for dim in shape[1:] for symbol in symbols_of(dim)):
        return False
    if any(
        _LENGTH.search(name) and "batch" not in name.lower()
        for name in symbols_of(shape[0])
        if not name.endswith("_0")
    ):
        return False
    outputs = (spec.shape for spec in signature.outputs.values() if spec.shape is not None)
    return all(any(not isinstance(dim, int) for dim in shape) for shape in outputs)


def _step(columns: Sequence[Column], stated: object) -> int:
    if isinstance(stated, int):
        return max(stated, 1)
    values = max(
        math.prod(column.shape[1:]) * (_VALUES_PER_INTEGER if column.dtype.kind == "i" else 1)
        for column in columns
    )
    return max(
        1, min(_MAX_ROWS, _MAX_VALUES // max(values, 1), columns[0].shape[0] // _HELD_OUT_EVERY)
    )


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

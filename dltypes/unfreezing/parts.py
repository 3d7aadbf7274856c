"""A model of one batch size as one of any: it is run on each part, and the results are joined."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dltypes.core.sizes import sizes_from_shapes
from dltypes.errors import RunError
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.symbolic.dim import evaluate, symbol
from dltypes.unfreezing.edits import Plan, Rows


class InParts(Runnable):
    def __init__(self, source: Runnable, plan: Plan) -> None:
        assert plan.freed.batch is not None
        self._source, self._plan, self._signature = source, plan, plan.freed.signature
        self._batch, self._size = plan.freed.batch, plan.freed.traced[plan.freed.batch]
        self._axes = {
            name: spec.shape.index(symbol(self._batch))
            for name, spec in self._signature.inputs.items()
            if spec.shape and self._batch in spec.symbols
        }

    def run(self, feeds: Feeds, /) -> list[Array]:
        return self._in_parts(self._source.run, feeds)

    def run_exactly(self, feeds: Feeds, /) -> list[Array]:
        return self._in_parts(
            lambda part: self._source.run_exactly(part) or self._source.run(part), feeds
        )

    def _in_parts(self, run: Callable[[Feeds], Sequence[Array]], feeds: Feeds) -> list[Array]:
        shapes = {name: array.shape for name, array in feeds.items()}
        sizes = sizes_from_shapes(self._signature.inputs, shapes)
        count, results = sizes[self._batch], []
        if not count:
            raise RunError("it takes no empty batch")
        # The last part is filled up with rows from the start, whose results are dropped.
        for start in range(0, count, self._size):
            rows = np.arange(start, start + self._size) % count
            part = {name: feeds[name].take(rows, axis) for name, axis in self._axes.items()}
            results.append(run({**feeds, **part}))
        joined = []
        for name, parts in zip(self._signature.outputs, zip(*results, strict=True), strict=True):
            place = self._plan.rows.get(name, Rows(0, 1))
            outer = 1 if place is None else evaluate(place.outer, sizes)
            joined.append(
                parts[0] if place is None else self._joined(name, parts, place.axis, outer, count)
            )
        return joined

    def _joined(
        self, name: str, parts: Sequence[Array], axis: int, outer: int, count: int
    ) -> Array:
        shape = parts[0].shape
        is_even = all(part.shape == shape for part in parts)
        if not is_even or axis >= len(shape) or shape[axis] % (outer * self._size):
            raise RunError(
                f"its output `{name}` has no rows that could be joined", "leave the batch fixed"
            )
        before, inner, after = shape[:axis], shape[axis] // (outer * self._size), shape[axis + 1 :]
        apart = [part.reshape(*before, outer, self._size, inner, *after) for part in parts]
        rows = np.concatenate(apart, axis + 1).take(np.arange(count), axis + 1)
        return rows.reshape(*before, outer * count * inner, *after)

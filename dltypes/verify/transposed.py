"""A source model and its data, seen with the axes of some inputs and outputs in another order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dltypes.protocols import Array, Feeds, Runnable
from dltypes.protocols.models import Step, Usage
from dltypes.verify.columns import Column, Rows

# By name, the argument of `transpose` that takes a source's tensor to the result's.
Orders: TypeAlias = Mapping[str, Sequence[int]]


def _transposed(array: Array, order: Sequence[int] | None) -> Array:
    """An axis in front, as of the samples in a file, stays where it is."""
    if order is None or (extra := array.ndim - len(order)) < 0:
        return array
    return np.asarray(
        array.transpose([*range(extra), *(extra + axis for axis in order)]), order="C"
    )


@dataclass(frozen=True)
class TransposedData:
    """Stands for `data`, which has the source's layout."""

    data: Any
    orders: Orders

    def columns(self, own: Mapping[str, Column]) -> dict[str, Column]:
        return {
            name: _Column(column, self.orders[name]) if name in self.orders else column
            for name, column in own.items()
        }


@dataclass(frozen=True)
class _Column:
    stored: Column
    order: Sequence[int]

    @property
    def shape(self) -> tuple[int, ...]:
        shape, extra = self.stored.shape, len(self.stored.shape) - len(self.order)
        return (*shape[:extra], *(shape[extra + axis] for axis in self.order))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    def __getitem__(self, rows: Rows | tuple[Rows, ...]) -> Array:
        has_samples = len(self.stored.shape) > len(self.order)
        if not isinstance(rows, tuple) and (has_samples or self.order[0] == 0):
            return _transposed(self.stored[rows], self.order)
        return _transposed(self.stored[...], self.order)[rows]


class TransposedModel(Runnable):
    """`outputs` has every output in order, with None for one that stays as it is."""

    def __init__(
        self, model: Runnable, inputs: Orders, outputs: Mapping[str, Sequence[int] | None]
    ) -> None:
        self._model, self._inputs, self._outputs = model, inputs, outputs

    def samples(self) -> Feeds:
        return self._fed(self._model.samples())

    def index_limits(self) -> Mapping[str, int]:
        return self._model.index_limits()

    def sorts_unstably(self) -> bool:
        return self._model.sorts_unstably()

    def states(self) -> Feeds:
        return self._fed(self._model.states())

    def usages(self) -> Sequence[Usage]:
        first = next(iter(self._outputs.values()))

        def step(feeds: Feeds, expected: Array | None) -> Step:
            return Step(
                self._fed(feeds), None if expected is None else _transposed(expected, first)
            )

        return [
            usage._replace(steps=[step(*each) for each in usage.steps])
            for usage in self._model.usages()
        ]

    def run(self, feeds: Feeds, /) -> list[Array]:
        return self._returned(self._model.run(self._own(feeds)))

    def run_exactly(self, feeds: Feeds, /) -> list[Array] | None:
        results = self._model.run_exactly(self._own(feeds))
        return None if results is None else self._returned(results)

    def tensors(self, feeds: Feeds, /) -> Feeds:
        found = self._model.tensors(self._own(feeds)).items()
        return {name: _transposed(array, self._outputs.get(name)) for name, array in found}

    def _fed(self, feeds: Feeds) -> Feeds:
        return {name: _transposed(array, self._inputs.get(name)) for name, array in feeds.items()}

    def _own(self, feeds: Feeds) -> Feeds:
        back = {name: np.argsort(order).tolist() for name, order in self._inputs.items()}
        return {name: _transposed(array, back.get(name)) for name, array in feeds.items()}

    def _returned(self, results: Sequence[Array]) -> list[Array]:
        return list(map(_transposed, results, self._outputs.values()))

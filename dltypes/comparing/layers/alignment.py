"""Pair the tensors of B with those of A by their values, and feed B with A's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dltypes.comparing.layers.graph import Step
from dltypes.comparing.layers.layouts import Layout, layouts_between
from dltypes.comparing.layers.stepping import Run
from dltypes.comparing.measures import is_float, ordinary, relative_error, widened
from dltypes.protocols import Array

# Of the tensors whose moments are nearest, and of the layouts whose samples are.
_MAX_CANDIDATES, _MAX_LAYOUTS = 32, 4
# Moments and samples only sift, so they allow this many times the error.
_SLACK = 4


class Pair(NamedTuple):
    """`layout` takes A's tensor to B's. `error` is theirs on the same inputs."""

    a: str
    b: str
    layout: Layout
    error: float


def moments(value: Any) -> Array | None:
    """What no layout changes. None for a tensor that says nothing of where it came from."""
    if not is_float(value) or value.size < 2:
        return None
    values = ordinary(value)
    if values.size < 2 or values.min() == values.max():
        return None
    sizes = np.abs(values)
    peak = float(sizes.max())
    square = np.square(sizes / peak).mean(dtype=np.float64)
    means = values.mean(dtype=np.float64), sizes.mean(dtype=np.float64)
    return np.array([*means, peak * math.sqrt(square)])


def samples(source: Array, target: Array) -> tuple[Array, Array]:
    """Some values of `target`, and for each layout a row with those of `source` in their place."""
    layouts = layouts_between(source.shape, target.shape)
    picked = source.reshape(-1)[layouts.sources], target.reshape(-1)[layouts.places]
    return widened(picked[0]).astype(np.float64), widened(picked[1]).astype(np.float64)


class Alignment:
    """`tolerance` is the relative error up to which two tensors are the same one.

    A pair in `pinned` was chosen though its values differ, and B goes on from A's values there.
    """

    def __init__(self, a: Run, b: Run) -> None:
        self.a, self.b, self.tolerance = a, b, 0.0
        self.pairs: dict[str, Pair] = {}
        self.pinned: set[str] = set()
        # For each of B's tensors, all those of A that it equals. A cast makes more than one.
        self._equals: dict[str, list[str]] = {}
        self._names: dict[int, list[str]] = defaultdict(list)
        self._moments: dict[int, Array] = {}

    def run_a(self) -> None:
        rows = defaultdict(list)
        for step in self.a.graph.steps:
            if step.outputs[0] in self.a.graph.constant:
                continue
            for name, value in self.a.compute(step).items():
                self.a[name] = value
                is_own = name in self.a.graph.live and not step.is_moving
                if is_own and (own := moments(value)) is not None:
                    self._names[value.size].append(name)
                    rows[value.size].append(own)
        self._moments = {size: np.stack(each) for size, each in rows.items()}

    @property
    def paired_in_a(self) -> set[str]:
        return {name for names in self._equals.values() for name in names}

    def run_b(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if step.outputs[0] in self.b.graph.constant:
                continue
            for name, value in self.b.compute(step).items():
                if name not in self.pinned:
                    found = self.equal_to(step, name, value)
                    self._record(name, found)
                    self.b[name] = self.value_for(found[0], value) if found else value

    def pin(self, pair: Pair, value: Array) -> None:
        """Go on from this value of B's tensor."""
        self.pinned.add(pair.b)
        self._record(pair.b, [pair])
        self.b[pair.b] = value
        self.run_b(self.after(pair.b))

    def after(self, name: str) -> Iterator[Step]:
        """The steps of B that a change of this tensor reaches, short of the pinned ones."""
        changed = {name}
        for step in self.b.graph.steps:
            if not changed.isdisjoint(step.reads):
                changed.update(each for each in step.outputs if each not in self.pinned)
                yield step

    def value_for(self, pair: Pair, like: Array) -> Array:
        """A's tensor in the form that B has it."""
        with np.errstate(over="ignore"):
            return np.array(pair.layout.apply(self.a[pair.a], like.shape), like.dtype, order="C")

    def equal_to(self, step: Step, name: str, value: Any, but: Container[str] = ()) -> list[Pair]:
        """The nearest of A's tensors, if any is within the tolerance, and any that is as near."""
        if name not in self.b.graph.live or step.is_moving or (own := moments(value)) is None:
            return []
        if value.size not in self._moments:
            return []
        gaps = np.abs(self._moments[value.size] - own).max(1) / own[2]
        limit, names = _SLACK * self.tolerance, self._names[value.size]
        nearest = np.argsort(gaps, kind="stable")[:_MAX_CANDIDATES]
        sifted = [
            each
            for index in nearest
            if gaps[index] <= limit and names[index] not in but
            for each in self._sifted(names[index], name, value, float(own[1]))
        ]
        least = min((each.error for each in sifted), default=0)
        close = sorted((each for each in sifted if each.error <= 2 * least), key=_error)
        found = [
            each._replace(
                error=relative_error(each.layout.apply(self.a[each.a], value.shape), value)
            )
            for each in close[: 2 * _MAX_LAYOUTS]
        ]
        best = min(map(_error, found), default=math.inf)
        return [each for each in found if each.error <= min(best * 1.001, self.tolerance)]

    def _sifted(self, a: str, b: str, value: Array, scale: float) -> Iterator[Pair]:
        source = self.a[a]
        rows, wanted = samples(source, value)
        with np.errstate(all="ignore"):
            shares = np.where(rows == wanted, 0, (rows - wanted) / np.fmax(np.abs(wanted), scale))
            shares = np.where(np.isnan(rows) & np.isnan(wanted), 0, shares)
            errors = np.nan_to_num(np.sqrt(np.square(shares).mean(1)), nan=np.inf)
        layouts = layouts_between(source.shape, value.shape).all
        for index in np.argsort(errors, kind="stable")[:_MAX_LAYOUTS]:
            if errors[index] <= _SLACK * self.tolerance:
                yield Pair(a, b, layouts[index], float(errors[index]))

    def _record(self, name: str, found: list[Pair]) -> None:
        self.pairs.pop(name, None)
        self._equals.pop(name, None)
        if found:
            self.pairs[name], self._equals[name] = found[0], [each.a for each in found]


def _error(pair: Pair) -> float:
    return pair.error

"""The orders in which two graphs may hold the same tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np

from dltypes.protocols import Array

Shape = tuple[int, ...]

_SAMPLES = 256
_MAX_RANK = 5
# ONNX Runtime's NCHWc layout keeps this many channels together, by the CPU.
_BLOCKS = (8, 16)


class Layout(NamedTuple):
    """A tensor is viewed with `shape`, transposed by `perm`, and then given the other's shape."""

    shape: Shape
    perm: Shape

    @staticmethod
    def flat(size: int) -> Layout:
        return Layout((size,), (0,))

    @property
    def transposed(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.perm)

    @property
    def inverse(self) -> Layout:
        return Layout(self.transposed, tuple(map(int, np.argsort(self.perm))))

    @property
    def keeps_order(self) -> bool:
        return list(self.perm) == sorted(self.perm)

    def apply(self, x: Array, shape: Shape) -> Array:
        return x.reshape(self.shape).transpose(self.perm).reshape(shape)


class Layouts(NamedTuple):
    """The first `likely` of them are those that the shapes suggest. A row of `sources` has, for a
    layout, where the values at `places` of the other tensor come from."""

    all: Sequence[Layout]
    likely: int
    places: Array
    sources: Array


@lru_cache(256)
def layouts_between(source: Shape, target: Shape) -> Layouts:
    size = math.prod(source)
    random = np.random.default_rng(0)
    places = np.arange(size) if size <= _SAMPLES else np.sort(random.integers(size, size=_SAMPLES))
    found: dict[bytes, tuple[Layout, Array]] = {}

    def add(layouts: Iterator[Layout]) -> None:
        for layout in layouts:
            indices = np.unravel_index(places, layout.transposed)
            own = [indices[layout.perm.index(axis)] for axis in range(len(layout.perm))]
            sources = np.asarray(np.ravel_multi_index(own, layout.shape))
            found.setdefault(sources.tobytes(), (layout, sources))

    add(_likely(source, target))
    likely = len(found)
    add(_others(_squeezed(source), _squeezed(target)))
    layouts, rows = zip(*found.values(), strict=True)
    return Layouts(layouts, likely, places, np.stack(rows))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1) or (1,)


def _orders(shape: Shape) -> Iterator[Shape]:
    return permutations(range(len(shape))) if len(shape) <= _MAX_RANK else iter(())


def _likely(source: Shape, target: Shape) -> Iterator[Layout]:
    ours, theirs = _squeezed(source), _squeezed(target)
    yield from (each for perm in _orders(ours) if (each := Layout(ours, perm)).transposed == theirs)
    yield Layout.flat(math.prod(source))
    if len(source) == 4 and source == target:
        batch, channels, pixels = *source[:2], math.prod(source[2:])
        for block in (block for block in _BLOCKS if not channels % block):
            blocked = Layout((batch, channels // block, block, pixels), (0, 1, 3, 2))
            yield from (blocked, blocked.inverse)


def _others(source: Shape, target: Shape) -> Iterator[Layout]:
    """A transposition with a reshape after it, or before it."""
    yield from (Layout(source, perm) for perm in _orders(source))
    yield from (Layout(target, perm).inverse for perm in _orders(target))

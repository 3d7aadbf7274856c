"""How far rounding alone moves a source's outputs. A conversion may differ by as much."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np

from dltypes.errors import RunError
from dltypes.exchange.specs import dtype
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.system.progress import progress
from dltypes.verify.compare import TOLERANCES, distance, tolerance

Noises: TypeAlias = "list[Array]"

_DRAWS = 3
# One run's noise is a sample, and the other framework's kernels may be a few times as noisy.
_MARGIN = 8
_TYPICAL, _ENOUGH = 0.95, 256
_EXACT_IN_FLOAT32 = 1 << 24
_TWO_ULPS = 2.0**-22


class Perturbable(Protocol):
    """The model's ONNX graph."""

    def run_nudged(self, feeds: Feeds, by: float, seed: int) -> Sequence[Array]:
        """With its tables' rows changed by up to that share, in a seeded pattern."""

    def run_rounded(self, feeds: Feeds, by: float) -> Sequence[Array]:
        """With each result that runtimes round differently changed by that share."""


class Noise:
    """Of one run of the source. It is measured only as far as a difference calls for."""

    def __init__(
        self,
        source: Runnable,
        feeds: Feeds,
        outputs: Sequence[Array],
        graph: Perturbable | None = None,
    ) -> None:
        # The generator does not refer back to this, so the arrays are freed as soon as this is.
        self._measures = _Probe(source, feeds, outputs, graph).measures()
        self._largest: Noises | None = None

    def estimates(self, index: int) -> Iterator[Array]:
        """For each element of an output, the most noise so far, after each further measure."""
        if self._largest is not None:
            yield self._largest[index]
        for noises in self._measures:
            self._largest = list(map(np.maximum, noises, self._largest or noises))
            yield self._largest[index]


@dataclass(frozen=True)
class _Probe:
    source: Runnable
    feeds: Feeds
    outputs: Sequence[Array]
    graph: Perturbable | None

    def measures(self) -> Iterator[Noises]:
        progress("measuring the source's own rounding noise")
        exact, is_exact = None, False
        with suppress(RunError):
            exact = self.source.run_exactly(self.feeds)
        if exact is not None:
            noises, is_exact = list(map(_apart, self.outputs, exact)), True
            del exact
            yield noises
        # Without an exact run, only this shows what becomes of an integer that is made a float.
        nudges = {name: _nudge(x, with_integers=not is_exact) for name, x in self.feeds.items()}
        if any(nudge.any() for nudge in nudges.values()):
            moves_integers = any(
                self.feeds[n].dtype.kind in "iu" and nudges[n].any() for n in nudges
            )
            for noises in _curvatures(partial(self._run_moved, nudges), self.outputs):
                yield [
                    noise if dtype(output).eps or not moves_integers else np.zeros_like(noise)
                    for noise, output in zip(noises, self.outputs, strict=True)
                ]
        if self.graph is not None:
            run, by = partial(self.graph.run_nudged, self.feeds), TOLERANCES["float32"][0] / 4
            with suppress(RunError):
                middle = run(0.0, 0)
                if [x.shape for x in middle] == [x.shape for x in self.outputs]:
                    yield from _curvatures(lambda sign, seed: run(sign * by, seed), middle)
            with suppress(RunError):
                middle = self.graph.run_rounded(self.feeds, 0.0)
                for share in (-_TWO_ULPS, _TWO_ULPS):
                    other = self.graph.run_rounded(self.feeds, share)
                    yield list(map(_ill_conditioned, self.outputs, middle, other))

    def _run_moved(self, nudges: Feeds, sign: int, seed: int) -> Sequence[Array]:
        random, moved = np.random.default_rng(seed), dict(self.feeds)
        for name, nudge in nudges.items():
            if nudge.any():
                x, step = moved[name], sign * nudge * random.uniform(-1, 1, nudge.shape)
                # Added in the input's own dtype, so that both directions move equally far.
                moved[name] = np.asarray(
                    x + step.astype(np.int64 if x.dtype.kind == "u" else x.dtype)
                )
                moved[name] = moved[name].astype(x.dtype)
        return self.source.run(moved)


def _nudge(x: Array, with_integers: bool) -> Array:
    """A quarter of the tolerance. Whole numbers stay, since they may be masks, ids or counts."""
    element = dtype(x)
    if element.kind not in ("floating", "integer"):
        return np.zeros(0)
    values = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
    if element.kind == "integer":
        is_moved = (np.abs(values) > _EXACT_IN_FLOAT32) & with_integers
    else:
        is_moved = values != np.round(values)
    relative, _ = TOLERANCES.get(element.name, TOLERANCES["float32"])
    return np.where(is_moved, np.abs(values) * relative / 4, 0.0)


def _curvatures(
    run: Callable[[int, int], Sequence[Array]], middle: Sequence[Array]
) -> Iterator[Noises]:
    """Second differences over two opposite nudges. What the model does smoothly cancels in them,
    and what is left is its rounding, and the jumps of values that nearly tie."""
    for seed in range(_DRAWS):
        try:
            above, below = run(1, seed), run(-1, seed)
        except RunError:
            return
        yield list(map(_second_difference, below, middle, above))


def _second_difference(below: Array, middle: Array, above: Array) -> Array:
    if not (below.shape == middle.shape == above.shape and dtype(middle).kind == "floating"):
        return np.maximum(_apart(middle, below), _apart(middle, above))
    with np.errstate(all="ignore"):
        halfway = below.astype(np.float64) / 2 + above.astype(np.float64) / 2
    return 2 * distance(middle, halfway)


def _ill_conditioned(output: Array, middle: Array, other: Array) -> Array:
    """Where last bits alone pass the tolerance, as in `log(1 - tanh(x)**2 + 1e-6)`. Moving the
    inputs misses that, since a saturated value stays where it is."""
    if not (output.shape == middle.shape == other.shape and dtype(output).kind == "floating"):
        return np.zeros(output.shape)
    apart = distance(middle, other)
    return np.where(np.isfinite(apart) & (apart > tolerance(output, None)), apart, 0)


def _apart(output: Array, other: Array) -> Array:
    """Integers have no small differences, and nothing is sure of an output whose shape moves."""
    if output.shape != other.shape:
        return np.full(output.shape, np.inf)
    if dtype(output).kind in ("floating", "complex"):
        # float32 is fine enough to measure its own noise, in half the memory.
        is_wider = output.dtype == np.float32 and other.dtype == np.float64
        with np.errstate(over="ignore"):
            return distance(output, other.astype(np.float32) if is_wider else other)
    return np.where(output == other, 0.0, np.inf)


def leeway(noise: Array, tolerance: Array) -> Array:
    """What each element may differ by: a margin over its own noise, or over the typical noise of
    its row or of the output, as a share of each element's tolerance."""
    if not noise.size or not np.all(tolerance):
        return _MARGIN * noise
    rows, usual = np.atleast_1d(noise, tolerance)
    some = (..., slice(None, None, rows.shape[-1] // _ENOUGH | 1))
    shares = np.where(np.isfinite(rows[some]), rows[some], 0) / usual[some]
    typical = np.maximum(
        np.quantile(shares, _TYPICAL, -1, keepdims=True), np.quantile(shares, _TYPICAL)
    )
    shared = typical.astype(usual.dtype) * np.where(np.isfinite(usual), usual, 0)
    return np.asarray(_MARGIN * np.maximum(rows, shared)).reshape(noise.shape)

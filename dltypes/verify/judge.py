"""Tell a fault in one run from what the source itself leaves open: rounding, ties and chance."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from dltypes.core.finding import Finding
from dltypes.errors import RunError
from dltypes.exchange.specs import dtype, spec_of
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.verify.budgeted import Budgeted
from dltypes.verify.compare import Difference, at_one_width, compare, largest, tolerance
from dltypes.verify.dataflow import Dataflow
from dltypes.verify.inputs import Style
from dltypes.verify.noise import Noise, Perturbable, leeway

_RERUNS = 3


@dataclass(frozen=True)
class Run:
    """`style` is None unless the values were out of the ordinary."""

    names: Sequence[str]
    feeds: Feeds
    expected: Sequence[Array]
    actual: Sequence[Array]
    is_real: bool
    style: Style | None
    may_narrow: bool

    def pair(self, index: int) -> tuple[Array, Array]:
        pair = self.expected[index], self.actual[index]
        return at_one_width(*pair) if self.may_narrow else pair


class Mismatch(NamedTuple):
    output: str
    problem: str
    # The worst difference, where the output is made of floats.
    error: float | None


class Judge:
    def __init__(
        self,
        source: Runnable,
        run_result: Callable[[Feeds], Sequence[Array]],
        dataflow: Dataflow,
        max_error: float | None,
        budgeted: Budgeted | None,
    ) -> None:
        self._source, self._run_result, self._dataflow = source, run_result, dataflow
        self._max_error, self._budgeted = max_error, budgeted
        # The outputs that differ from one run of the source to the next, and those that did not.
        self.random: set[str] = set()
        self._steady: set[str] = set()
        # Those whose values were large enough, at least once, for a match to mean something.
        self._conclusive: set[str] = set()
        self._tied: set[str] = set()
        # Each one's largest value on ordinary inputs, which is the scale of a stated error.
        self._scales: dict[str, float] = {}

    def compare(
        self, run: Run, graph: Perturbable | None, untied: Callable[[], Feeds]
    ) -> Mismatch | float:
        """The first output that is wrong, or else the largest error."""
        errors = [0.0]
        for outcome in self.outcomes(run, graph, untied):
            if isinstance(outcome, Mismatch):
                return outcome
            errors.append(outcome)
        return max(errors)

    def outcomes(
        self, run: Run, graph: Perturbable | None, untied: Callable[[], Feeds]
    ) -> Iterator[Mismatch | float]:
        """For each output that can be judged, what is wrong with it, or else its error."""
        noise = Noise(self._source, run.feeds, run.expected, graph)
        own_leeway = cache(lambda: self._source.leeway(run.feeds, run.expected))
        reruns: list[list[Array]] = []
        for index, name in enumerate(run.names):
            # Wide values saturate, and then tie, or fall on a whole number.
            if (
                run.style
                and run.style.wide
                and name in self._dataflow.ranked | self._dataflow.rounded
            ):
                continue
            difference = self._difference(run, index)
            if (difference.problem or name in self.random) and self._is_random(run, index, reruns):
                self.random.add(name)
                continue
            if difference.problem and self._allows_for_noise(run):
                difference = self._beyond_noise(run, index, noise) or difference
                if difference.problem and (allowed := own_leeway()):
                    difference = self._difference(run, index, np.array(allowed[index]))
            if difference.problem and self._is_only_tie_order(name, index, untied):
                difference = Difference(0.0, has_ties=True)
            if difference.problem:
                is_float = dtype(run.expected[index]).eps is not None
                yield Mismatch(name, difference.problem, difference.error if is_float else None)
                continue
            if run.style is None:
                self._conclusive |= {name} if difference.conclusive else set()
                self._tied |= {name} if difference.has_ties else set()
            yield difference.error

    def doubts(self, names: Iterable[str]) -> Iterator[Finding]:
        for name in names:
            if name in self.random:
                message = f"output `{name}` is random, so only its dtype and shape were compared"
                hint = "export in eval mode, or pass the random numbers in as an input"
                yield Finding("random-output", message, hint, name)
            elif name in self._tied:
                message = f"output `{name}` matches its source only where no values tie, or nearly"
                hint = "the source itself leaves those open; do not rely on them"
                yield Finding("inconclusive", message, hint, name)
            elif name not in self._conclusive:
                message = f"output `{name}` is so small, or so noisy, that a match says little"
                hint = "if such values matter, state the allowed difference with --max-error"
                yield Finding("inconclusive", message, hint, name)

    def _allows_for_noise(self, run: Run) -> bool:
        """A stated error is a promise about ordinary inputs, whatever the cause of a difference."""
        return not self._budgeted and (self._max_error is None or run.style is not None)

    def _difference(self, run: Run, index: int, noisy: Array | None = None) -> Difference:
        name, (want, have) = run.names[index], run.pair(index)
        if self._budgeted:
            return self._budgeted.compare(name, want, have, run.feeds, run.is_real)
        computed_in = self._dataflow.coarsest_float
        if dtype(want).kind in ("string", "opaque"):
            return compare(want, have)
        if run.style is None:
            if self._max_error is not None:
                self._scales[name] = max(self._scales.get(name, 0), largest(want))
            return compare(want, have, self._max_error, computed_in=computed_in, leeway=noisy)
        allowed = np.where(_is_out_of_range(want), np.inf, 0 if noisy is None else noisy)
        if self._max_error is not None:
            growth = largest(want) / (self._scales.get(name) or 1)
            allowed = np.maximum(allowed, self._max_error * max(growth, 1))
        return compare(want, have, computed_in=computed_in, leeway=allowed)

    def _beyond_noise(self, run: Run, index: int, noise: Noise) -> Difference | None:
        want, have = run.pair(index)
        if dtype(want).kind in ("string", "opaque") or spec_of(want).dtypes != spec_of(have).dtypes:
            return None
        difference, usual = None, tolerance(want, self._dataflow.coarsest_float)
        for estimate in noise.estimates(index):
            if want.shape != have.shape and np.isinf(estimate).all() and estimate.size:
                return Difference(0.0, has_ties=True)  # Values that nearly tie decide its shape.
            if not (difference := self._difference(run, index, leeway(estimate, usual))).problem:
                break
        return difference

    def _is_random(self, run: Run, index: int, reruns: list[list[Array]]) -> bool:
        """Whether it is, and the two agree in all that stays the same over runs of the source."""
        name, (want, have) = run.names[index], run.pair(index)
        if (want.dtype, want.ndim) != (have.dtype, have.ndim):
            return False
        if name in self._steady and not self._dataflow.is_random:
            return False
        while len(reruns) < (_RERUNS if self._dataflow.is_random else 1):
            reruns.append(self._source.run(run.feeds))
        first, others = run.expected[index], [outputs[index] for outputs in reruns]
        if any(other.shape != first.shape for other in others):
            return True
        if name in self.random or any(compare(first, other).problem for other in others):
            return want.shape == have.shape
        self._steady.add(name)
        return False

    def _is_only_tie_order(self, name: str, index: int, untied: Callable[[], Feeds]) -> bool:
        """Whether what follows from a sort with no order of ties agrees when nothing ties."""
        if name not in self._dataflow.ranked or not self._source.sorts_unstably():
            return False
        feeds = untied()
        try:
            pair = self._source.run(feeds)[index], self._run_result(feeds)[index]
        except RunError:
            return False
        return not compare(*at_one_width(*pair), computed_in=self._dataflow.coarsest_float).problem


def _is_out_of_range(x: Array) -> Array:
    """Where the source overflowed or had no answer. Frameworks promise nothing there."""
    element = dtype(x)
    if element.kind == "integer" and (element.bits or 0) >= 32:
        return np.asarray((x == element.max) | ((x == element.min) & bool(element.min)))
    return ~np.isfinite(x) if element.eps else np.zeros(x.shape, bool)

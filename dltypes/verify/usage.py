"""Compare a model as it is used: a decoder step by step, on the cache that it returns itself."""

from __future__ import annotations

from dltypes.core.dtype import DType
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.verify.compare import Difference, at_one_width, compare, tolerance
from dltypes.verify.noise import Noise, Perturbable, leeway


def compare_step(
    expected: Array,
    actual: Array,
    feeds: Feeds,
    source: Runnable,
    graph: Perturbable | None,
    computed_in: DType | None,
    max_error: float | None,
) -> Difference:
    """`expected` comes from the source's own run, in which it had its own cache.

    The noise is measured between runs on `feeds` alone. Measured against `expected`, a cache that
    is passed on wrongly would count as noise.
    """
    expected, actual = at_one_width(expected, actual)
    difference = compare(expected, actual, max_error, computed_in=computed_in)
    if difference.problem and max_error is None and expected.shape == actual.shape:
        usual = tolerance(expected, computed_in)
        for noise in Noise(source, feeds, source.run(feeds), graph).estimates(0):
            allowed = leeway(noise, usual)
            difference = compare(expected, actual, computed_in=computed_in, leeway=allowed)
            if not difference.problem:
                break
    return difference

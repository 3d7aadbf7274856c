"""The first node at which a converted model parts from its source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dltypes.core.finding import Finding
from dltypes.core.sizes import elements_at
from dltypes.errors import RunError
from dltypes.protocols import Array, Feeds
from dltypes.system.progress import progress
from dltypes.verify.compare import compare, distance, in_coarser_dtype, largest
from dltypes.verify.dataflow import Dataflow

# Both sides' tensors are held at once.
_MAX_ELEMENTS = 1 << 28
# Rounding grows along a graph. A tensor that is off by this much of its size is off by more.
_CLEAR = 1e-3


class Side(NamedTuple):
    """`tensors` gives what it computes, by the names that the ONNX graph has."""

    name: str
    tensors: Callable[[Feeds], Feeds]


def located(
    mismatch: Finding, feeds: Feeds, dataflow: Dataflow, result: Side, references: Sequence[Side]
) -> Finding:
    """Held to the first of the references that shows its tensors."""
    output = mismatch.where or ""
    behind = dataflow.behind(output)
    names = [name for name in dataflow.producers if name in behind]
    if not names:
        return mismatch
    remark = "it makes that output; the nodes before it were not compared"
    if elements_at(dataflow.tensors.values(), mismatch.witness or {}) <= _MAX_ELEMENTS:
        progress("looking for the first node that differs")
        shown = ((side.name, _tensors(side, feeds)) for side in references)
        reference, expected = next(((name, own) for name, own in shown if own), ("", {}))
        actual = _tensors(result, feeds) if expected else {}
        shared = [name for name in names if name in expected and name in actual]
        problems = {
            name: problem
            for name in shared
            if (problem := _problem(expected[name], actual[name], f"{reference}'s"))
        }
        clear = (name for name in problems if _is_clear(expected[name], actual[name]))
        if first := next(clear, None) or next(iter(problems), None):
            output, remark = first, f"the first to diverge is `{first}`, which {problems[first]}"
        elif shared:
            remark = f"it makes that output; node by node, {result.name} agrees with {reference}"
    site = dataflow.site(output)
    return replace(mismatch, node=f"{site.name}: {site.action}; {remark}", source=site.source)


def _tensors(side: Side, feeds: Feeds) -> Feeds:
    try:
        return side.tensors(feeds)
    except RunError:
        return {}


def _problem(expected: Array, actual: Array, other: str) -> str | None:
    return compare(*in_coarser_dtype(expected, actual), other=other).problem


def _is_clear(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape:
        return True
    return bool(distance(*in_coarser_dtype(expected, actual)).max() > _CLEAR * largest(expected))

"""Past a difference, find the first two tensors that play the same part in both graphs.

Their values may have nothing in common, as after a transposed weight. So a guess is put to the
test: B is given A's values there, and the guess is right if the graphs then agree again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from dltypes.comparing.layers.alignment import Alignment, Pair, moments, samples
from dltypes.comparing.layers.layouts import layouts_between
from dltypes.comparing.layers.stepping import Run
from dltypes.comparing.measures import is_float
from dltypes.errors import RunError

# The tensors of each graph that are looked at. An unfused attention block has some forty.
_WINDOW = 64
# A test ends after so many tensors without a pair, or with so many pairs that are no accident.
_PATIENCE, _ENOUGH = 48, 3
_GUESSES, _LAYOUTS = 3, 3
_RELATED, _ALIKE = 0.5, 0.9
_HUGE = 1e3


class _Loose(NamedTuple):
    """An unpaired tensor that a differing output needs. `depth` counts such tensors on its way."""

    name: str
    op: str
    depth: int
    shape: tuple[int, ...]
    size: int


def rejoin(alignment: Alignment, outputs: Sequence[tuple[str, str]]) -> Pair | None:
    """`outputs` are those of A and of B that still differ. The pair has no error yet."""
    paired = alignment.paired_in_a
    ours = _loose(alignment.a, paired, [a for a, _ in outputs])
    theirs = _loose(alignment.b, alignment.pairs.keys(), [b for _, b in outputs])
    ends = {alignment.a.graph.origin(a): alignment.b.graph.origin(b) for a, b in outputs}
    cleared, fallback = alignment.b.graph.behind(alignment.pairs, lambda _: False), None
    for b in theirs:
        alike = [a for a in ours if a.size == b.size]
        related = _by_correlation(alignment, alike, b)
        if related and related[0][0] > _ALIKE and _is_namesake(related[0][1], alike, b):
            return related[0][1]
        guesses = [pair for score, pair in related[:_GUESSES] if score > _RELATED]
        guesses += (pair for pair in _by_structure(alike, b) if pair not in guesses)
        scores = [_agreement(alignment, pair, paired, ends) for pair in guesses]
        if any(scores):
            return guesses[scores.index(max(scores))]
        if fallback is None and b.name not in cleared:
            fallback = _evident(alike, b, related)
    return fallback


def _loose(run: Run, paired: Collection[str], outputs: Sequence[str]) -> list[_Loose]:
    """The first few, from where the pairs end."""
    graph = run.graph
    # A later pair clears only the paths through it: a small tensor may not show a small fault.
    names = graph.behind(outputs, paired.__contains__).difference(paired) & graph.live
    depths: dict[str, int] = {}
    for step in graph.steps:
        if own := names.intersection(step.outputs):
            before = max((depths.get(name, 0) for name in step.values_read), default=0)
            depths |= {name: before + (not step.is_moving) for name in step.outputs if name in own}
    values = ((name, run[name]) for name in sorted(depths, key=depths.__getitem__))
    found = (
        _Loose(name, graph.makers[name].op, depths[name], value.shape, value.size)
        for name, value in values
        if not graph.makers[name].is_moving and is_float(value) and value.size > 1
    )
    return list(islice(found, _WINDOW))


def _by_correlation(
    alignment: Alignment, alike: Sequence[_Loose], b: _Loose
) -> list[tuple[float, Pair]]:
    """Each in its best layout, the most alike first."""
    found, value = [], alignment.b[b.name]
    for a in alike:
        rows, wanted = (_centred(x) for x in samples(alignment.a[a.name], value))
        with np.errstate(all="ignore"):
            scores = np.nan_to_num(rows @ wanted / np.linalg.norm(rows, axis=1))
            scores = np.nan_to_num(scores / np.linalg.norm(wanted))
        best = int(scores.argmax())
        layout = layouts_between(a.shape, b.shape).all[best]
        found.append((round(float(scores[best]), 6), Pair(a.name, b.name, layout, 0.0)))
    return sorted(found, key=lambda each: -each[0])


def _centred(x: np.ndarray) -> np.ndarray:
    """Masks would make all scores of attention look alike."""
    x = np.where(np.isfinite(x) & (x > -_HUGE), x, 0)
    return np.asarray(x - x.mean(-1, keepdims=True))


def _by_structure(alike: Sequence[_Loose], b: _Loose) -> Iterator[Pair]:
    """Those of the same name, the first of the same op, and the first of any op."""
    named = [a for a in alike if a.name == b.name]
    same_op = sorted((a for a in alike if a.op == b.op), key=lambda a: abs(a.depth - b.depth))
    for a in dict.fromkeys([*named, *same_op[:_GUESSES], *alike[:_GUESSES]]):
        layouts = layouts_between(a.shape, b.shape)
        for layout in layouts.all[: min(layouts.likely, _LAYOUTS)]:
            yield Pair(a.name, b.name, layout, 0.0)


def _is_namesake(pair: Pair, alike: Sequence[_Loose], b: _Loose) -> bool:
    """As in a model and its quantized form, where the next layer may be off as well."""
    is_same = any((a.name, a.op, a.shape) == (b.name, b.op, b.shape) for a in alike)
    return is_same and pair.a == b.name and pair.layout.keeps_order


def _evident(
    alike: Sequence[_Loose], b: _Loose, related: Sequence[tuple[float, Pair]]
) -> Pair | None:
    """For when the graphs never agree again, as where all their weights differ."""
    twins = [a for a in alike if (a.op, a.depth, a.shape) == (b.op, b.depth, b.shape)]
    if related and related[0][0] > _ALIKE and any(a.name == related[0][1].a for a in twins):
        return related[0][1]
    return next(_by_structure([a for a in twins if a.name == b.name] or twins, b), None)


def _agreement(
    alignment: Alignment, guess: Pair, paired: Collection[str], ends: dict[str, str]
) -> int:
    """How many new pairs follow from the guess, which are no accident.

    Any tensor gives the same after the same function. A pair counts only once a weight or another
    tensor has come in that is right by itself, or if it is an output.
    """
    if ends.get(guess.a) == guess.b:
        return 1 + _followers(alignment, guess, paired, ends)
    return _followers(alignment, guess, paired, ends)


def _followers(
    alignment: Alignment, guess: Pair, paired: Collection[str], ends: dict[str, str]
) -> int:
    graph, count, misses = alignment.b.graph, 0, 0
    changed, mixed = {guess.b}, set[str]()
    with alignment.b.fork() as run:
        run[guess.b] = alignment.value_for(guess, run[guess.b])
        for step in alignment.after(guess.b):
            others = (name for name in step.values_read if name not in changed)
            is_mixed = not mixed.isdisjoint(step.values_read)
            is_mixed = is_mixed or any(moments(run[name]) is not None for name in others)
            try:
                results = run.compute(step)
            except RunError:
                break
            for name, value in results.items():
                if name in alignment.pinned:
                    continue
                found = alignment.equal_to(step, name, value, but=paired)
                run[name] = alignment.value_for(found[0], value) if found else value
                changed.add(name)
                mixed.update([name] if is_mixed and name in graph.live else [])
                count += any(is_mixed or ends.get(each.a) == name for each in found)
                misses = 0 if found else misses + (name in graph.live and not step.is_moving)
            if count >= _ENOUGH or misses > _PATIENCE:
                break
    return count

"""The runs that put each clause to the test.

Each compares a whole input with a part of it that is run alone. Where a clause says that the rest
must not matter, the whole is run again with other values there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dltypes.core.clauses import CACHE, CAUSAL, INDEPENDENT, PADDING, Clause, cache_pairs
from dltypes.core.signature import Signature, input_domain, symbol_places
from dltypes.core.sizes import nearest_sizes
from dltypes.core.spec import with_symbols
from dltypes.errors import RunError
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.symbolic.constraint import at_least, at_most
from dltypes.symbolic.dim import symbol, symbols_of
from dltypes.verify.dataflow import Dataflow
from dltypes.verify.inputs import InputGenerator

_ROWS = 3
# A whole length and that of its part. The second is past the usual chunks and windows.
_LENGTHS = ((11, 5), (70, 37))
# How many tokens each step on a cache takes.
_STEPS = (3, 1, 1, 3)
_OTHER_BATCH, _OTHER_DIM = 2, 7
# A range that is shared by all rows moves only if the others reach beyond it.
_LOUDER = 4


@dataclass(frozen=True)
class Trial:
    """`part` is the start of `whole` along the dim, or its end, and is `cut` shorter.

    `how` says what the part's run changes. `varied` has other wholes with that same part.
    """

    whole: Feeds
    part: Feeds
    cut: int
    sizes: Mapping[str, int]
    how: str
    at_end: bool = False
    varied: Mapping[str, Feeds] = field(default_factory=dict)

    def kept(self, x: Array, shape: Sequence[int]) -> Array:
        return x[_region(x.shape, shape, self.at_end)]


class Subject(NamedTuple):
    """A model under the contract's names and dims. `samples` are real inputs, if there are any."""

    signature: Signature
    run: Callable[[Feeds], Feeds]
    dataflow: Dataflow
    samples: Feeds
    sample_sizes: Mapping[str, int]


class _Source(Runnable):
    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    def samples(self) -> Feeds:
        return self._subject.samples

    def run(self, feeds: Feeds, /) -> list[Array]:
        return list(self._subject.run(feeds).values())


class Trials:
    """Raises RunError where the model takes none of the inputs that a clause needs."""

    def __init__(self, subject: Subject, clauses: Sequence[Clause]) -> None:
        self._subject, self._signature, self._clauses = subject, subject.signature, clauses
        source, flow = _Source(subject), subject.dataflow
        self._real = InputGenerator(self._signature, source, subject.samples, flow)
        self._made_up = InputGenerator(self._signature, source, None, flow)

    def of(self, clause: Clause) -> Iterator[Trial]:
        makers = {
            INDEPENDENT: self._independent,
            CAUSAL: self._causal,
            PADDING: self._padding,
            CACHE: self._cache,
        }
        return makers[clause.kind](clause)

    def _independent(self, clause: Clause) -> Iterator[Trial]:
        sizes, fewer = self._sizes(clause.value, _ROWS, 1)
        whole = self._real.run_source(sizes)[0]
        for at_end in (False, True):
            how = f"the {'last' if at_end else 'first'} row along `{clause.value}` is run alone"
            other = f"only the other rows along `{clause.value}` change"
            yield self._trial(clause, whole, sizes, fewer, how, other, at_end)

    def _causal(self, clause: Clause) -> Iterator[Trial]:
        for sizes, fewer in self._lengths(clause.value):
            later = f"the positions along `{clause.value}` from {fewer[clause.value]} on"
            texts = f"{later} are left out", f"only {later} change"
            yield self._trial(clause, self._unmasked(sizes), sizes, fewer, *texts)

    def _padding(self, clause: Clause) -> Iterator[Trial]:
        mask, dim = str(clause.key), clause.value
        # A mask over `past + seq` is tried with nothing in the cache.
        axes = self._signature.inputs[mask].shape or ()
        beside = {
            name: 0 for axis in axes if dim in (own := symbols_of(axis)) for name in own - {dim}
        }
        # Padding on the right shows nothing of a causal model. On the left, it moves every position
        # of a model that counts them itself.
        is_causal = Clause(CAUSAL, dim) in self._clauses
        sizes, fewer = self._sizes(dim, *_LENGTHS[0], beside)
        has_left = (is_causal or bool(self._positions())) and not any(sizes[n] for n in beside)
        for at_end in (False, True) if has_left else (False,):
            whole, side = dict(self._unmasked(sizes)), "left" if at_end else "right"
            shown = _region(whole[mask].shape, self._shape(mask, fewer), at_end)
            padded = np.asarray(whole[mask] == 0, whole[mask].dtype)
            padded[shown] = whole[mask][shown]
            whole[mask], padding = padded, f"the padding that `{mask}` marks on the {side}"
            how = f"{padding} is left out" if not at_end or self._positions() else ""
            other = f"only what `{mask}` hides on the {side} changes"
            yield self._trial(clause, whole, sizes, fewer, how, other, at_end, [mask])

    def _cache(self, clause: Clause) -> Iterator[Trial]:
        inputs = self._signature.inputs
        pairs = cache_pairs(clause, inputs)
        cached = {name for port in pairs for name in inputs[port].symbols}
        fresh = [port for port in inputs if port not in pairs]
        bare = [str(dim) for port in fresh for dim in inputs[port].shape or ()]
        dim = next((name for name in bare if name in set(self._signature.symbols) - cached), None)
        if dim is None:
            raise RunError("no dim of its inputs counts the new tokens")
        empty = dict.fromkeys(cached - set(bare), 0)
        sizes = self._sizes(dim, sum(_STEPS), 1, empty)[0]
        with suppress(RunError):  # No limit was proved for an empty cache, so the run decides.
            self._unmasked(sizes | empty)
            sizes |= empty
        feeds, start = dict(self._unmasked(sizes)), sum(sizes[name] for name in empty)
        for name in self._positions():
            counted = np.arange(start, start + feeds[name].shape[-1], dtype=feeds[name].dtype)
            feeds[name] = np.broadcast_to(counted, feeds[name].shape).copy()
        cache, done = {name: feeds[name] for name in pairs}, 0
        for count in _STEPS:
            if (end := done + count) > sizes[dim]:
                break
            whole = self._cut(feeds, sizes | {dim: end}, False)
            grown = {name: sizes[name] + done for name in empty}
            step = {**self._cut(whole, sizes | grown | {dim: count}, True), **cache}
            if done:
                how = f"{count} of {end} tokens {'is' if count == 1 else 'are'} run on the cache"
                yield Trial(whole, step, done, sizes | grown | {dim: count}, how, at_end=True)
            outputs = self._subject.run(step)
            cache, done = {name: outputs[output] for name, output in pairs.items()}, end

    def _trial(
        self,
        clause: Clause,
        whole: Feeds,
        sizes: Mapping[str, int],
        fewer: Mapping[str, int],
        how: str,
        other: str,
        at_end: bool = False,
        fixed: Sequence[str] = (),
    ) -> Trial:
        part, varied = self._cut(whole, fewer, at_end), dict(whole)
        for name, x in self._made_up.make(sizes).items():
            if name not in fixed and x.shape != part[name].shape:
                is_loud = x.dtype.kind == "f" and name not in self._real.masks
                varied[name] = x * x.dtype.type(_LOUDER) if is_loud else x
                varied[name][_region(x.shape, part[name].shape, at_end)] = part[name]
        cut = sizes[clause.value] - fewer[clause.value]
        return Trial(whole, part, cut, sizes, how, at_end, {other: varied})

    def _sizes(
        self, dim: str, whole: int, part: int, others: Mapping[str, int] | None = None
    ) -> tuple[dict[str, int], dict[str, int]]:
        """Two that the limits allow, and that differ only in the dim."""
        places, domain = symbol_places(self._signature), input_domain(self._signature)
        usual = {name: _OTHER_DIM if at["axis"] else _OTHER_BATCH for name, at in places.items()}
        real = {name: size for name, size in self._subject.sample_sizes.items() if usual[name] > 2}
        wanted = {n: size for n, size in {**usual, **real, **(others or {})}.items() if n != dim}
        least = nearest_sizes({dim: 1}, [*domain, at_least(symbol(dim), 1)]) or {dim: 1}
        sizes = nearest_sizes(
            {dim: whole, **wanted}, [*domain, at_least(symbol(dim), least[dim] + 1)]
        )
        if sizes and sizes[dim] > least[dim]:
            rest = {name: size for name, size in sizes.items() if name != dim}
            below = [*domain, at_least(symbol(dim), 1), at_most(symbol(dim), sizes[dim] - 1)]
            fewer = nearest_sizes({**rest, dim: part}, below)
            if fewer and fewer.items() >= rest.items():
                return sizes, fewer
        raise RunError(f"its limits allow no two sizes that differ only in `{dim}`")

    def _lengths(self, dim: str) -> list[tuple[dict[str, int], dict[str, int]]]:
        found = (self._sizes(dim, *lengths) for lengths in _LENGTHS)
        return list({(whole[dim], part[dim]): (whole, part) for whole, part in found}.values())

    def _unmasked(self, sizes: Mapping[str, int]) -> Feeds:
        """A mask that hid the later positions would hide a leak too."""
        feeds, plain = self._real.run_source(sizes)[0], self._made_up.unmasked(sizes)
        return {**feeds, **plain}

    def _positions(self) -> list[str]:
        specs = self._signature.inputs.items()
        whole = (name for name, s in specs if s.rank and s.dtype and s.dtype.kind == "integer")
        return [name for name in whole if "position" in name.lower()]

    def _shape(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return with_symbols(self._signature.inputs[name], sizes).sizes or ()

    def _cut(self, feeds: Feeds, sizes: Mapping[str, int], at_end: bool) -> Feeds:
        return {
            name: np.array(x[_region(x.shape, self._shape(name, sizes), at_end)], order="C")
            for name, x in feeds.items()
        }


def _region(whole: Sequence[int], part: Sequence[int], at_end: bool) -> tuple[slice, ...]:
    pairs = zip(whole, part, strict=True)
    return tuple(slice(max(a - b, 0), a) if at_end else slice(b) for a, b in pairs)

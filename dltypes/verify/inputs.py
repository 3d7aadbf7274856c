"""Make up valid inputs: token ids inside their table, masks of 0 and 1, floats like the samples."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.signature import Signature
from dltypes.core.spec import with_symbols
from dltypes.errors import RunError
from dltypes.exchange.specs import dtype as dtype_of
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.verify.dataflow import Dataflow

# An integer of unknown meaning may be a count of things to allocate, so it stays small.
_LARGEST_INTEGER = 255
# Wide floats reach past where `exp` overflows. Beside real data, they are a few times as large.
_NARROWEST, _WIDEST, _BEYOND_DATA = 1e-3, 120, 4
# float32 cannot tell a Unix time from its neighbours, and float64 cannot in nanoseconds.
_UNIX_TIME, _PAST_FLOAT64 = 1_700_000_000, 1 << 60


@dataclass(frozen=True)
class Style:
    """The default tests most. The first few others are for models that refuse it."""

    # Floats within (0, 1), or the samples' own values; masks that hide nothing.
    cautious: bool = False
    # Masks the other way round.
    flipped: bool = False
    # Integers that are all 0, or that all differ.
    zeros: bool = False
    distinct: bool = False
    # From here on, they look for the edges of ops, and `name` says how.
    name: str | None = None
    wide: bool = False
    positive: bool = False
    integers_near: int = 0
    left_padded: bool = False
    # The bool inputs that have one value throughout.
    constant: tuple[tuple[str, bool], ...] = ()
    # Whether real inputs would have kept its values from being tried.
    is_beyond_data: bool = False


_STYLES = (Style(), Style(cautious=True), Style(cautious=True, zeros=True))
_FLIPPED_STYLES = (Style(flipped=True), Style(cautious=True, flipped=True))
_WITHOUT_TIES = Style(cautious=True, distinct=True)
_MAX_SWITCHES = 4


class InputGenerator:
    """Seeded, so that a conversion gives the same verdict every time."""

    def __init__(
        self,
        signature: Signature,
        source: Runnable,
        real: Feeds | None = None,
        dataflow: Dataflow | None = None,
    ) -> None:
        self._inputs = signature.inputs
        self._source = source
        self._rows = {**(dataflow.tables if dataflow else {}), **source.index_limits()}
        self._real = real or {}
        # A model is chaotic on a made-up cache, and a match there shows little.
        self._states = source.states()
        # Without a graph to read, any input may decide how much is allocated.
        self._free = (
            set(self._inputs) - dataflow.structural - {*self._rows, *self._states}
            if dataflow
            else set()
        )
        self.samples = real or source.samples()
        self._random = np.random.default_rng(0)
        self._accepted = _STYLES[0]

    def edge_styles(self, has_64_bits: bool = True) -> Iterator[Style]:
        """Values that are valid and out of the ordinary, in a style that the source has taken."""
        base, dtypes = self._accepted, {n: s.dtype for n, s in self._inputs.items() if s.dtype}
        masks = [name for name, dtype in dtypes.items() if self._is_mask(name, dtype)]
        free = {name: dtypes[name] for name in dtypes if name in self._free and name not in masks}
        if any(dtype.kind == "floating" for dtype in free.values()):
            yield replace(base, name="wide values", wide=True, is_beyond_data=not self._real)
        widths = [d.bits or 0 for name, d in free.items() if d.kind == "integer" and not self._real]
        for bits, near in ((32, _UNIX_TIME), (64, _PAST_FLOAT64)):
            if max(widths, default=0) >= bits and (has_64_bits or bits < 64):
                yield replace(
                    base, name=f"integers near {near:.1e}", integers_near=near, is_beyond_data=True
                )
        if any(self._inputs[name].rank for name in masks):
            yield replace(base, name="left padding", left_padded=True)
        bools = [name for name in masks if dtypes[name].kind == "bool"]
        # Every combination of a few, and each alone among many.
        if len(bools) < _MAX_SWITCHES:
            settings = [
                tuple(zip(bools, row, strict=True))
                for row in product((False, True), repeat=len(bools))
            ]
        else:
            settings = [((name, value),) for name in bools for value in (False, True)]
        for setting in filter(None, settings):
            text = ", ".join(f"{name} = {str(value).lower()}" for name, value in setting)
            yield replace(base, name=text, constant=setting)

    def run_source(
        self, sizes: Mapping[str, int], *, allow_nan: bool = False
    ) -> tuple[Feeds, list[Array]]:
        """Inputs on which the source runs, and its outputs. NaN is a poor thing to agree on."""
        has_masks = any(self._is_mask(name, spec.dtype) for name, spec in self._inputs.items())
        refusal, fallback = None, None
        for style in _STYLES + _FLIPPED_STYLES if has_masks else _STYLES:
            feeds = self.make(sizes, style)
            try:
                outputs = self._source.run(feeds)
            except RunError as error:
                refusal = refusal or error
                continue
            if allow_nan or not any(np.isnan(x).any() for x in outputs if dtype_of(x).has_nan):
                self._accepted = style
                return feeds, outputs
            if not is_all_nan(outputs):
                fallback = fallback or (feeds, outputs)
        if fallback is None:
            raise refusal or RunError("it returns nothing but NaN")
        return fallback

    def run_at_edge(self, sizes: Mapping[str, int], style: Style) -> tuple[Feeds, list[Array]]:
        """Where the source gives NaN for wide values, it may take only positive ones."""
        outputs = self._source.run(feeds := self.make(sizes, style))
        floats = [output for output in outputs if dtype_of(output).has_nan and output.size]
        if style.wide and not style.positive and any(np.isnan(x).all() for x in floats):
            return self.run_at_edge(sizes, replace(style, positive=True))
        return feeds, outputs

    @property
    def masks(self) -> list[str]:
        return [name for name, spec in self._inputs.items() if self._is_mask(name, spec.dtype)]

    def unmasked(self, sizes: Mapping[str, int]) -> Feeds:
        """The masks alone, with nothing hidden."""
        feeds = self.make(sizes, Style(cautious=True))
        return {name: feeds[name] for name in self.masks if self._inputs[name].rank}

    def untied(self, sizes: Mapping[str, int]) -> Feeds:
        return self.make(sizes, _WITHOUT_TIES)

    def make(self, sizes: Mapping[str, int], style: Style = _STYLES[0]) -> Feeds:
        feeds = {}
        for name, spec in self._inputs.items():
            shape = with_symbols(spec, sizes).sizes
            if shape is None or spec.dtype is None:
                raise RunError(f"cannot make up values for `{name}`, which is {spec}")
            values = self._values(name, spec.dtype, shape, style)
            feeds[name] = np.asarray(values).astype(spec.dtype.to("numpy"), order="C")
        return feeds

    def _sample(self, name: str) -> Array | None:
        sample = self.samples.get(name)
        return sample if sample is not None and sample.size else None

    def _values(self, name: str, dtype: DType, shape: tuple[int, ...], style: Style) -> Array:
        sample = self._sample(name)
        if name in self._states:
            return _resized(self._states[name], shape)
        if name in dict(style.constant):
            return np.full(shape, dict(style.constant)[name])
        if self._is_mask(name, dtype):
            return self._mask(name, dtype, shape, style)
        if name in self._free and dtype.kind == "floating" and style.wide:
            return self._wide(name, shape, style)
        is_long = dtype.kind == "integer" and (dtype.bits or 0) >= 32
        if name in self._free and is_long and style.integers_near:
            return self._large(dtype, shape, style)
        if dtype.kind == "integer" and style.zeros:
            return np.zeros(shape)
        if sample is not None and not style.distinct and (name in self._real or style.cautious):
            return _resized(sample, shape)
        if dtype.kind == "integer":
            return self._integers(name, dtype, shape, style)
        if style.cautious:
            return self._random.uniform(0.1, 0.9, shape)
        known = np.zeros(0) if sample is None else sample.real.astype(np.float64)
        if known.size and np.isfinite(known).all() and known.min() < known.max():
            return self._random.uniform(known.min(), known.max(), shape)
        return self._random.standard_normal(shape)

    def _wide(self, name: str, shape: tuple[int, ...], style: Style) -> Array:
        """Evenly spread over their magnitudes and signs, so that a few values reach them all."""
        count, sample = math.prod(shape), self._sample(name)
        if name in self._real and sample is not None:
            factors = _BEYOND_DATA ** self._random.uniform(-1, 1, shape)
            return np.asarray(_resized(sample, shape).astype(np.float64) * factors)
        places = (np.arange(count) + self._random.random(count)) / max(count, 1)
        # Half are above 10, where most formulas break.
        sizes = np.exp(np.interp(places, (0, 0.5, 1), np.log((_NARROWEST, 10, _WIDEST))))
        signs = 1 if style.positive else (-1) ** (np.arange(count) + self._random.integers(2))
        return self._random.permutation(sizes * signs).reshape(shape)

    def _large(self, dtype: DType, shape: tuple[int, ...], style: Style) -> Array:
        """Close together, so that comparing them needs every bit."""
        near = style.integers_near if (dtype.bits or 0) > 32 else _UNIX_TIME
        signs = self._random.choice((1, 1, 1, -1) if dtype.min else (1,), shape)
        return np.asarray(signs * (near + self._random.integers(-40, 40, shape)))

    def _integers(self, name: str, dtype: DType, shape: tuple[int, ...], style: Style) -> Array:
        sample = self._sample(name)
        if name in self._rows:
            low, high = 0, self._rows[name] - 1
        elif style.distinct:
            return self._random.permutation(math.prod(shape)).reshape(shape)
        elif sample is not None and sample.min() < sample.max():
            low, high = int(sample.min()), int(sample.max())
        else:
            low, high = (1, 1) if style.cautious else (0, _LARGEST_INTEGER)
        high = min(high, int(dtype.max or 0))
        return self._random.integers(low, high, shape, dtype.to("numpy"), endpoint=True)

    def _is_mask(self, name: str, dtype: DType | None) -> bool:
        sample = self._sample(name)
        binary = sample is None or bool(np.isin(sample.real.astype(np.float64), (0, 1)).all())
        return (dtype is not None and dtype.kind == "bool") or (binary and "mask" in name.lower())

    def _mask(self, name: str, dtype: DType, shape: tuple[int, ...], style: Style) -> Array:
        """Each row is a run of ones and then zeros, as padding gives; none is all padding."""
        sample = self._sample(name)
        if not shape or not shape[-1]:
            return np.ones(shape) if sample is None else _resized(sample, shape)
        lengths = self._random.integers(1, shape[-1], (*shape[:-1], 1), endpoint=True)
        if style.left_padded:
            lengths.flat[:1] = (shape[-1] + 1) // 2
        elif style.cautious:
            lengths[...] = shape[-1]
        kept = (np.arange(shape[-1]) < lengths)[..., :: -1 if style.left_padded else 1]
        # In torch's own padding masks, true marks what to ignore.
        if sample is None:
            marks_padding = dtype.kind == "bool" and re.search("pad", name, re.I) is not None
        else:
            marks_padding = not sample[..., :1].any()
        return ~kept if marks_padding != style.flipped else kept


def is_all_nan(outputs: Sequence[Array]) -> bool:
    filled = [x for x in outputs if x.size]
    return bool(filled) and all(dtype_of(x).has_nan and np.isnan(x).all() for x in filled)


def _resized(array: Array, shape: tuple[int, ...]) -> Array:
    """Cut or repeat along each axis."""
    if not shape:
        return array
    indices = (np.arange(new) % old for new, old in zip(shape, array.shape, strict=True))
    return array[np.ix_(*indices)]

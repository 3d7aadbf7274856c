"""What the source's own outputs, over all the samples, say of how to judge each of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import from_array_dtype
from dltypes.core.finding import Finding
from dltypes.core.precision import Limits
from dltypes.protocols import Array, Feeds
from dltypes.protocols.precision import Batch
from dltypes.verify.fidelity.channels import Axis, Moments, Spreads, axes_of
from dltypes.verify.fidelity.logits import Classes, ClassFinder, Head
from dltypes.verify.fidelity.padding import Padding, find_padding
from dltypes.verify.fidelity.rows import as_rows, ordinary
from dltypes.verify.fidelity.ties import Margins, TieFinder, key_of

_CACHE = "present"


@dataclass(frozen=True)
class Origin:
    """What a graph says of one of its outputs."""

    head: Head | None = None
    # Where some of its values are scores: 0 after a sigmoid or a softmax, and -1 after a tanh.
    lowest_score: float | None = None
    # The relative step of its dtype in the source.
    eps: float = 0.0


class Reference(Protocol):
    """A source model, in float32 or wider."""

    @property
    def origins(self) -> Mapping[str, Origin]: ...

    def run(self, feeds: Feeds) -> Feeds: ...

    def run_with_margins(self, batch: Batch) -> tuple[Feeds, Mapping[tuple[str, str], Margins]]:
        """The margins are by output, and by the node that chooses its values."""


@dataclass(frozen=True, eq=False)
class Profile:
    """How one output is judged. The default knows nothing of it, and leaves only its rows."""

    padding: Padding | None = None
    spreads: Mapping[Axis, Spreads] = field(default_factory=dict)
    classes: Classes | None = None
    # The usual size of a value.
    typical: float = 0.0
    ties: Sequence[Mapping[bytes, Array]] = ()
    # If not, only its classes are judged, if it has any.
    by_values: bool = True

    def judged(self, shape: tuple[int, ...], feeds: Feeds) -> Array:
        kept = self.padding.judged(shape, feeds) if self.padding else np.array(True)
        return np.broadcast_to(kept, shape)


Baseline = Mapping[str, Profile]


def by_logits(baseline: Baseline) -> Baseline:
    """Where a model has logits, they stand for themselves and for the KV cache that they read."""
    logits = {name for name, own in baseline.items() if own.classes and own.classes.is_certain}
    return {
        name: replace(own, by_values=False)
        if name in logits or (logits and name.startswith(_CACHE))
        else own
        for name, own in baseline.items()
    }


def measure_baseline(
    reference: Reference,
    batches: Sequence[Batch],
    limits: Limits,
    fed_as: DType | None = None,
    progress: Callable[[str], object] = lambda _: None,
) -> Baseline | Finding:
    """A finding says why nothing can be judged. The result may take its floats as `fed_as`."""
    if finding := next(filter(None, map(_nan_in_data, batches)), None):
        return finding
    progress("looking for padding")
    padding = find_padding(reference.run, batches)
    floats: dict[str, _Survey] = {}
    ties: dict[tuple[str, str], TieFinder] = defaultdict(
        lambda: TieFinder(limits.max_channel_error or 0)
    )
    for number, batch in enumerate(batches):
        progress(f"measuring its outputs: batch {number + 1} of {len(batches)}")
        feeds, (outputs, margins) = batch.load(), reference.run_with_margins(batch)
        for name, array in outputs.items():
            if _has_nan(array):
                return _nan_in_output(name, array, batch)
            if array.size and from_array_dtype(array.dtype).kind == "floating":
                if name not in floats:
                    floats[name] = _Survey(name, reference.origins[name], padding.get(name))
                floats[name].add(array.astype(np.float64), feeds)
        keys = {key_of(feeds), key_of(_rounded(feeds, fed_as))} if margins else set()
        for place, found in margins.items():
            ties[place].add(keys, found)
    if floats and all(name in floats and not floats[name].has_values for name in reference.origins):
        message = "on every sample, each output of the source is infinite or about to be"
        return Finding("no-reference", message, "correct the data, or scale it")
    return {
        name: floats[name].profile(limits)
        if name in floats
        else Profile(padding.get(name), ties=[t.finish() for p, t in ties.items() if p[0] == name])
        for name in reference.origins
    }


class _Survey:
    """Gathers the profile of one float output."""

    def __init__(self, name: str, origin: Origin, padding: Padding | None) -> None:
        self._name, self._origin, self._padding = name, origin, padding
        self._ranks: set[int] = set()
        self._moments: dict[Axis, Moments] = {}
        self._sizes: list[float] = []
        self.has_values = False

    def add(self, values: Array, feeds: Feeds) -> None:
        judged = ordinary(values) & Profile(self._padding).judged(values.shape, feeds)
        if not self._ranks:
            self._moments = {axis: Moments(values, judged, axis) for axis in axes_of(values.ndim)}
            self._finder = ClassFinder(self._name, self._origin.head, values.shape)
        self._ranks.add(values.ndim)
        self.has_values |= bool(judged.any())
        for axis, moments in list(self._moments.items()):
            # An axis whose size varies counts positions or objects, and no channels.
            if axis is None or (len(self._ranks) == 1 and values.shape[axis] == moments.size):
                moments.add(values, judged)
            else:
                del self._moments[axis]
        if len(self._ranks) == 1:
            self._finder.add(values, judged)
        rows = as_rows(np.where(judged, values, 0))
        if (squares := np.einsum("ij,ij->i", rows, rows)).any():
            self._sizes.append(float(np.sqrt(np.median(squares[squares > 0]) / rows.shape[1])))

    def profile(self, limits: Limits) -> Profile:
        classes = self._finder.classes if len(self._ranks) == 1 else None
        lowest_score = 0 if classes and classes.are_probabilities else self._origin.lowest_score
        resolution = least = 0.0
        if allowed := limits.max_channel_error:
            # No conversion can be asked for more digits than the source's own output has.
            resolution = self._origin.eps / allowed
            # A logit has a unit of its own: it may be off by a near tie, however little it varies.
            if classes and classes.is_certain and not classes.are_probabilities:
                least = classes.unit * (limits.near_tie or 0) / allowed
        spreads = {
            axis: moments.spreads(lowest_score, resolution, least)
            for axis, moments in self._moments.items()
        }
        typical = float(np.median(self._sizes)) if self._sizes else 0.0
        return Profile(self._padding, spreads, classes, typical)


def _has_nan(array: Array) -> bool:
    return from_array_dtype(array.dtype).has_nan and bool(np.isnan(array).any())


def _nan_text(array: Array) -> str:
    places = np.isnan(array)
    first = [int(index) for index in np.unravel_index(places.argmax(), array.shape)]
    return f"NaN in {int(places.sum()):,} of {array.size:,} values, first at {first}"


def _nan_in_data(batch: Batch) -> Finding | None:
    for name, array in batch.load().items():
        if _has_nan(array):
            message = f"on {batch.label}, the input `{name}` has {_nan_text(array)}"
            hint = "no error can be measured on NaN: fill in those values, or drop those samples"
            return Finding("no-reference", message, hint, name)
    return None


def _nan_in_output(name: str, array: Array, batch: Batch) -> Finding:
    message = f"on {batch.label}, the source's own output `{name}` has {_nan_text(array)}"
    hint = "no error can be measured on NaN: pass --data on which the source gives numbers"
    return Finding("no-reference", message, hint, name)


def _rounded(feeds: Feeds, dtype: DType | None) -> Feeds:
    with np.errstate(over="ignore"):
        return {
            name: array.astype(dtype.to("numpy")) if dtype and array.dtype.kind == "f" else array
            for name, array in feeds.items()
        }

"""Made-up batches, for a change of precision that was given no real ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import cycle, islice, product

import numpy as np

from dltypes.core.signature import Signature
from dltypes.errors import RunError
from dltypes.exchange.specs import dtype as dtype_of
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.verify.inputs import InputGenerator
from dltypes.verify.plan import plan
from dltypes.verify.samples import Batch, hold_out

_LARGEST_GENERATED = 128
# Of the combinations of flags. Each takes one batch that is held out, and three that are not.
_MAX_SETTINGS, _BATCHES_PER_SETTING = 8, 4


def generated(signature: Signature, source: Runnable, count: int) -> list[Batch]:
    """Each value of a flag is in both parts of `hold_out`, if the model takes it.

    Raises RunError if the model takes none of the inputs.
    """
    cases, settings = plan(signature, {}), _settings(signature)
    small = [case for case in cases if max(case.sizes.values(), default=0) <= _LARGEST_GENERATED]
    share = max(count // len(settings), _BATCHES_PER_SETTING)
    # No error can be measured where the model gives NaN, so those serve only if no others do.
    refusals, spoiled = list[str](), list[Feeds]()

    def accepted(flags: Feeds) -> Iterator[Feeds]:
        generator = InputGenerator(signature, _WithFlags(source, flags))
        for case in islice(cycle(small or cases[:1]), 2 * max(count, share)):
            try:
                feeds, outputs = generator.run_source(case.sizes)
            except RunError as error:
                refusals.append(error.message)
                continue
            if any(dtype_of(each).has_nan and np.isnan(each).any() for each in outputs):
                spoiled.append({**feeds, **flags})
            else:
                yield {**feeds, **flags}

    groups = [group for flags in settings if (group := list(islice(accepted(flags), share)))]
    if not (found := list(_interleaved(groups)) or spoiled[:count]):
        cause = refusals[0] if refusals else "no sizes meet its limits"
        raise RunError(
            f"it fails on every generated input: {cause}", "pass real inputs with --data"
        )
    dtypes = dict.fromkeys(signature.inputs)
    return [Batch("generated inputs", 1, feeds, dtypes) for feeds in found]


def _settings(signature: Signature) -> list[Feeds]:
    """Values for the bool inputs that hold one value: all off, all on, and then the mixed ones."""
    shapes = {
        name: (1,) * len(spec.shape)
        for name, spec in signature.inputs.items()
        if spec.dtype and spec.dtype.kind == "bool" and spec.shape is not None
        if all(dim == 1 for dim in spec.shape)
    }
    alike = [(value,) * len(shapes) for value in (False, True)]
    mixed = islice(product((False, True), repeat=len(shapes)), _MAX_SETTINGS - 1)
    rows = list(dict.fromkeys([*alike, *mixed]))
    return [
        {name: np.full(shapes[name], value) for name, value in zip(shapes, row, strict=True)}
        for row in rows
    ]


def _interleaved(groups: list[list[Feeds]]) -> Iterator[Feeds]:
    """In such an order that the batches that are held out come from each group in turn."""
    count = sum(map(len, groups))
    places, left = set(hold_out(range(count))[1]), [list(group) for group in groups]
    held = []
    for group, _ in zip(cycle(left), places):
        held.append((group if len(group) > 1 else max(left, key=len)).pop())
    rest = (feeds for group in left for feeds in group)
    return (held.pop(0) if place in places else next(rest) for place in range(count))


class _WithFlags(Runnable):
    """A model whose flags are set."""

    def __init__(self, source: Runnable, flags: Feeds) -> None:
        self._source, self._flags = source, flags

    def samples(self) -> Feeds:
        return self._source.samples()

    def index_limits(self) -> Mapping[str, int]:
        return self._source.index_limits()

    def run(self, feeds: Feeds, /) -> list[Array]:
        return self._source.run({**feeds, **self._flags})

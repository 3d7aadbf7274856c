"""Find the sizes that a model's weights give to named dims, such as the `d` of "batch seq d"."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from dltypes.annotations.holdings import Holdings
from dltypes.core.ports import Ports
from dltypes.core.signature import symbols_in
from dltypes.core.sizes import elements_at
from dltypes.core.spec import with_symbols
from dltypes.errors import SpecError

Sizes: TypeAlias = dict[str, int]
Trial: TypeAlias = Callable[[Mapping[str, int]], bool]

# Short position tables need the first, and strided nets the second.
_STEPS = (2, 32)
_MAX_CANDIDATES = 12
_MAX_TRIALS = 1000
_MAX_ELEMENTS = 1 << 22


def working_sizes(
    inputs: Ports, held: Holdings, runs: Trial, real: Mapping[str, int]
) -> Sizes | None:
    """Sizes at which the model runs. It tries its own numbers for as few dims as will do."""
    guesses = (sizes for sizes in _guesses(inputs, held, real) if _is_small(inputs, sizes))
    first = [dict(real)] if real.keys() >= set(symbols_in(inputs)) else []
    tried = itertools.chain(first, itertools.islice(guesses, _MAX_TRIALS))
    return next(filter(runs, tried), None)


def fixed_sizes(inputs: Ports, held: Holdings, runs: Trial, working: Sizes) -> Sizes:
    """The dims that have one of the model's own numbers, and at which no other size runs."""
    own = {size for spec in held.weights for size in spec.shape or ()}
    own |= {size for _, size in held.settings}

    def varies(name: str, size: int) -> bool:
        others = (size // 2, size - 1, size + 1, 2 * size)
        # A size of 1 may run only because it broadcasts.
        trials = ({**working, name: other} for other in dict.fromkeys(others) if other > 1)
        return any(runs(sizes) for sizes in trials if _has_shapes(inputs, sizes))

    return {name: size for name, size in working.items() if size in own and not varies(name, size)}


def _guesses(inputs: Ports, held: Holdings, real: Mapping[str, int]) -> Iterator[Sizes]:
    names = symbols_in(inputs)
    leading = {
        str(spec.shape[0]) for spec in inputs.values() if (spec.rank or 0) > 1 and spec.shape
    }
    named = {name: size for name, size in reversed(held.settings) if name in names and size > 0}
    # They differ, so that two dims are not taken to be tied.
    plain = [
        {n: 2 if n in leading else step * (i % 3 + 1) for i, n in enumerate(names)} | dict(real)
        for step in _STEPS
    ]
    starts = [sizes | named for sizes in plain if named] + plain
    candidates = _candidates(held)
    # Features come last, and a batch first.
    order = sorted(names, key=lambda name: (name in leading, -names.index(name)))
    for count in range(len(names) + 1):
        for chosen in itertools.combinations(order, count):
            for values in itertools.product(candidates, repeat=count):
                for start in starts[:: 1 if count < 2 else len(starts)]:
                    yield start | dict(zip(chosen, values, strict=True))


def _candidates(held: Holdings) -> list[int]:
    """The first layer's sizes, and then the commonest."""
    dims = [size for spec in held.weights for size in spec.sizes or ()]
    settings = [size for _, size in held.settings]
    common = (size for size, _ in Counter([*dims, *settings]).most_common())
    ranked = dict.fromkeys(size for size in (*dims[:4], *common) if size > 0)
    # Last, since a size of 1 broadcasts.
    return sorted(list(ranked)[:_MAX_CANDIDATES], key=lambda size: size == 1)


def _has_shapes(inputs: Ports, sizes: Sizes) -> bool:
    try:
        return all(with_symbols(spec, sizes).sizes is not None for spec in inputs.values())
    except (SpecError, ZeroDivisionError):
        return False


def _is_small(inputs: Ports, sizes: Sizes) -> bool:
    return _has_shapes(inputs, sizes) and elements_at(inputs.values(), sizes) <= _MAX_ELEMENTS

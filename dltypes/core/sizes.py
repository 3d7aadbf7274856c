"""Choose concrete sizes for symbols."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from dltypes.core.spec import TensorSpec
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import Constraint, at_least, bounds, equal
from dltypes.symbolic.dim import Expr, evaluate, symbol, symbols_of
from dltypes.symbolic.solve import smallest_sizes

# It sorts before every real name, so the solver makes it small first.
_DISTANCE = "!distance"
_CLOSE_BY = 128


def nearest_sizes(wanted: Mapping[str, int], domain: Iterable[Constraint]) -> dict[str, int] | None:
    """Sizes within the domain, each as near to the wanted one as the earlier ones allow."""
    domain = list(domain)
    # Most limits are on one symbol each, and then the solver is not needed.
    alone = {name: _nearest_alone(name, size, domain) for name, size in wanted.items()}
    near = {name: size for name, size in alone.items() if size is not None}
    if near.keys() == wanted.keys() and all(
        part.symbols <= near.keys() and part.holds(near) for part in domain
    ):
        return near
    found = smallest_sizes(domain)
    if found is None:
        return None
    distance = symbol(_DISTANCE)
    for name, size in wanted.items():
        offset = symbol(name) - size
        within = [at_least(distance, offset), at_least(distance, -offset)]
        found = smallest_sizes([*domain, *within]) or found
        domain.append(equal(symbol(name), found.setdefault(name, size)))
    return {name: found[name] for name in wanted}


def _nearest_alone(name: str, size: int, domain: Sequence[Constraint]) -> int | None:
    """Under the limits on that symbol alone, if it is close by. The lower of two wins."""
    own = [part for part in domain if part.symbols == {name}]
    low, high = bounds(own).get(name, (None, None))
    start = min(max(size, size if low is None else low), math.inf if high is None else high)
    near = (int(start) + sign * step for step in range(_CLOSE_BY) for sign in (-1, 1))
    return next((n for n in near if all(part.holds({name: n}) for part in own)), None)


def elements_at(specs: Iterable[TensorSpec], sizes: Mapping[str, int]) -> int:
    """Over all the tensors. A dim that the sizes do not settle counts as 1."""

    def elements(spec: TensorSpec) -> int:
        dims = (dim for dim in spec.shape or () if isinstance(dim, int | Expr))
        settled = (dim for dim in dims if symbols_of(dim) <= sizes.keys())
        return abs(math.prod(evaluate(dim, sizes) for dim in settled))

    return sum(map(elements, specs))


def sizes_from_shapes(
    specs: Mapping[str, TensorSpec], shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """The sizes that tensors of these shapes give to the symbols, if they fit at all."""
    pairs = (
        (dim, int(size))
        for name, shape in shapes.items()
        for dim, size in zip(specs[name].shape or (), shape, strict=False)
        if isinstance(dim, Expr)
    )
    return {name: size for name, size in bind(pairs).items() if isinstance(size, int)}

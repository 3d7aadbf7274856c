"""The sizes at which a conversion is compared with its source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dltypes.core.constraint import Constraint, bounds, unequal
from dltypes.core.dim import symbol
from dltypes.core.signature import Signature, input_domain, symbol_places
from dltypes.core.sizes import elements_at, nearest_sizes
from dltypes.core.solve import prove

# Different and mostly odd, so that swapped or rounded dims show.
_SMALL = (3, 7, 5, 11, 4, 13)
_SIZES_PER_DIM = 3
_LARGE = 67
_MAX_EDGE = 2048
_MAX_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Case:
    sizes: Mapping[str, int]
    # False where the source may well refuse: nothing says that it takes these sizes.
    expected: bool = True


def plan(signature: Signature, traced: Mapping[str, int]) -> list[Case]:
    """Typical sizes, then the lowest and the highest of each dim. `traced` are the export's own."""
    domain = input_domain(signature, with_assumed=False)
    groups = _groups(signature, traced)
    wanted = list(_wanted(signature, traced, groups))
    if len(groups) < len(signature.symbols):
        apart = {name: _SMALL[i % len(_SMALL)] for i, name in enumerate(signature.symbols)}
        wanted.append(Case(apart, expected=False))
    cases: dict[tuple[tuple[str, int], ...], Case] = {}

    def add(case: Case, limits: list[Constraint]) -> None:
        found = nearest_sizes(case.sizes, limits)
        if found is not None and not (cases and _is_costly(signature, found, traced)):
            sizes = {name: found[name] for name in signature.symbols}
            assumed = all(p.holds(sizes) for p in signature.assumed if p.symbols <= sizes.keys())
            cases.setdefault(tuple(sizes.items()), Case(sizes, case.expected and assumed))

    for case in wanted:
        add(case, domain)
    # Under tight limits, many wanted sizes have the same nearest one.
    for name in signature.symbols:
        for _ in range(_SIZES_PER_DIM - len({case.sizes[name] for case in cases.values()})):
            unseen = [unequal(symbol(name), case.sizes[name]) for case in cases.values()]
            add(Case({name: wanted[0].sizes[name], **wanted[0].sizes}), [*domain, *unseen])
    return list(cases.values())


def beyond(
    signature: Signature, limits: Sequence[Constraint], traced: Mapping[str, int]
) -> Iterator[Case]:
    """For each limit that the signature lacks, the smallest sizes that break it."""
    for limit in limits:
        answer = prove(limit, input_domain(signature, with_assumed=False))
        # Attention makes a long sequence costly, though its inputs are small.
        is_near = answer.status == "refuted" and max(answer.witness.values()) <= 2 * _MAX_EDGE + 1
        if is_near and not _is_costly(signature, answer.witness, traced):
            yield Case({name: answer.witness[name] for name in signature.symbols}, False)


def _groups(signature: Signature, traced: Mapping[str, int]) -> list[list[str]]:
    """Dims that move together: an export can leave two batch dims unrelated that must agree."""
    groups: dict[object, list[str]] = {}
    for name, place in symbol_places(signature).items():
        groups.setdefault((place["axis"], traced[name]) if name in traced else name, []).append(
            name
        )
    return list(groups.values())


def _wanted(
    signature: Signature, traced: Mapping[str, int], groups: list[list[str]]
) -> Iterator[Case]:
    small = {name: _SMALL[i % len(_SMALL)] for i, group in enumerate(groups) for name in group}
    typical = {name: traced.get(name, size) for name, size in small.items()}
    lowest = dict.fromkeys(small, 1)
    yield Case(typical)
    yield Case({name: typical[name] + size for name, size in small.items()})
    yield Case(small)
    yield Case(lowest)
    stated = bounds([*signature.constraints, *signature.assumed])
    for start in range(min(len(groups), len(_SMALL))):
        names = [name for group in groups[start :: len(_SMALL)] for name in group]
        highest = {name: stated.get(name, (0, None))[1] or math.inf for name in names}
        edge = {
            name: int(high) if high <= _MAX_EDGE else max(_LARGE, 2 * typical[name] + 1)
            for name, high in highest.items()
        }
        # The dims in question come first, so that the others give way to them.
        for first, others in ((dict.fromkeys(names, 1), typical), (edge, dict.fromkeys(small, 2))):
            yield Case(first | {name: size for name, size in others.items() if name not in first})


def _is_costly(signature: Signature, sizes: Mapping[str, int], traced: Mapping[str, int]) -> bool:
    specs = (*signature.inputs.values(), *signature.outputs.values())
    try:
        return elements_at(specs, sizes) > max(_MAX_ELEMENTS, 4 * elements_at(specs, traced))
    except ZeroDivisionError:
        return False

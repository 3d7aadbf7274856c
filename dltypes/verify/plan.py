"""The sizes at which a conversion is compared with its source."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dltypes.core.signature import Signature, input_domain, symbol_places
from dltypes.core.sizes import elements_at, nearest_sizes
from dltypes.symbolic.constraint import Constraint, bounds, unequal
from dltypes.symbolic.dim import symbol
from dltypes.symbolic.solve import prove
from dltypes.verify.dataflow import Dataflow

# Different and mostly odd, so that swapped or rounded dims show.
_SMALL = (3, 7, 5, 11, 4, 13)
_SIZES_PER_DIM = 3
_LARGE = 67
_TOKENS, _PIXELS = 128, 224
_SIDE = re.compile(r"(?i)^[hw]$|height|width")
# Attention makes a long sequence costly though its inputs are small, so a dim goes beyond this only
# where the shapes of the graph's tensors tell the cost.
_MAX_BLIND = 2048
_UNBOUNDED = 720720 << 12  # It is a multiple of every usual stride.
# Of the inputs and outputs, of any one tensor of the graph, and of all of them.
_MAX_ELEMENTS, _MAX_IN_ONE, _MAX_MADE = 1 << 25, 1 << 27, 1 << 30
_LARGE_OUTPUTS = 1 << 22


@dataclass(frozen=True)
class Case:
    sizes: Mapping[str, int]
    # False where the source may well refuse: nothing says that it takes these sizes.
    expected: bool = True


class Planner:
    """`traced` are the sizes that the model was exported with, or those of real data."""

    def __init__(
        self, signature: Signature, traced: Mapping[str, int], dataflow: Dataflow | None = None
    ) -> None:
        self._signature, self._traced, self._dataflow = signature, traced, dataflow or Dataflow()
        self._domain = input_domain(signature, with_assumed=False)
        self._cases: dict[tuple[tuple[str, int], ...], Case] = {}
        self._groups = _groups(signature, traced)
        self._small = {
            name: _SMALL[i % len(_SMALL)] for i, group in enumerate(self._groups) for name in group
        }
        self._typical = {name: traced.get(name, size) for name, size in self._small.items()}
        # The highest sizes of dims that would take too much memory.
        self.out_of_reach: dict[str, int] = {}

    def cases(self) -> list[Case]:
        """Typical sizes, then each dim at its lowest and its highest, then realistic sizes."""
        small, typical, symbols = self._small, self._typical, self._signature.symbols
        self._add(typical)
        self._add({name: typical[name] + size for name, size in small.items()})
        self._add(small)
        self._add(dict.fromkeys(small, 1))
        self._add(dict.fromkeys(small, 0))
        for start in range(min(len(self._groups), len(_SMALL))):
            names = [name for group in self._groups[start :: len(_SMALL)] for name in group]
            self._add(dict.fromkeys(names, 0), typical)
            self._add_highest(names)
        self._add_realistic()
        if len(self._groups) < len(symbols):
            self._add({name: _SMALL[i % len(_SMALL)] for i, name in enumerate(symbols)}, sure=False)
        # Under tight limits, many wanted sizes have the same nearest one.
        for name in symbols:
            for _ in range(_SIZES_PER_DIM - len({c.sizes[name] for c in self._cases.values()})):
                unseen = [unequal(symbol(name), c.sizes[name]) for c in self._cases.values()]
                self._add({name: typical[name]}, typical, unseen)
        return list(self._cases.values())

    def beyond(self, limits: Sequence[Constraint]) -> Iterator[Case]:
        """For each limit that the signature lacks, the smallest sizes that break it."""
        for limit in limits:
            answer = prove(limit, self._domain)
            if answer.status == "refuted" and self.is_affordable(answer.witness, room=2):
                yield Case({name: answer.witness[name] for name in self._signature.symbols}, False)

    def _add(
        self,
        first: Mapping[str, int],
        others: Mapping[str, int] | None = None,
        limits: Sequence[Constraint] = (),
        sure: bool = True,
        room: int = 1,
    ) -> bool:
        """The nearest sizes within the limits. `others` give way to `first`."""
        rest = {name: size for name, size in (others or {}).items() if name not in first}
        found = nearest_sizes({**first, **rest}, [*self._domain, *limits])
        if found is None or (self._cases and not self.is_affordable(found, room)):
            return False
        sizes = {name: found[name] for name in self._signature.symbols}
        assumed = (part for part in self._signature.assumed if part.symbols <= sizes.keys())
        case = Case(sizes, sure and all(part.holds(sizes) for part in assumed))
        self._cases.setdefault(tuple(sizes.items()), case)
        return True

    def _add_highest(self, names: Sequence[str]) -> None:
        twos, ones = (dict.fromkeys(self._small, size) for size in (2, 1))
        highest = {name: size for name in names if (size := self._highest(name))}
        large = {name: max(_LARGE, 2 * self._typical[name] + 1) for name in names}
        if highest:
            if self._add(large | highest, twos) or self._add(large | highest, ones, room=2):
                return
            self.out_of_reach |= highest
        self._add(large, twos)

    def _highest(self, name: str) -> int | None:
        """Under a limit on a sum or a product, it comes with the other dims at their lowest."""
        stated = bounds([*self._signature.constraints, *self._signature.assumed])
        _, high = stated.get(name, (0, None))
        first = next(iter(self._cases.values()), Case(self._typical)).sizes
        is_free = all(part.holds({**first, name: high or _UNBOUNDED}) for part in self._domain)
        if not is_free:
            lowest = {other: 1 for other in self._small if other != name}
            found = nearest_sizes(lowest | {name: high or _UNBOUNDED}, self._domain)
            # Far short of the wanted size, or else only kept from it by a step.
            if found and (high or found[name] < _UNBOUNDED // 2):
                return found[name]
        return high

    def _add_realistic(self) -> None:
        """A batch of sentences or of pictures, halved until it is affordable."""
        places, inputs, wanted = symbol_places(self._signature), self._signature.inputs, {}
        for name, place in places.items():
            shape = inputs[place["input"]].shape or ()
            free = sum(not isinstance(dim, int) for dim in shape[1:])
            if len(shape) >= 3 and (
                _SIDE.search(name) or (place["axis"] and len(shape) > 3 and free > 1)
            ):
                wanted[name] = _PIXELS
            elif place["axis"] or len(shape) == 1:
                wanted[name] = _TOKENS
        # One sentence's logits over a large vocabulary are many enough.
        is_large = elements_at(self._signature.outputs.values(), wanted) > _LARGE_OUTPUTS
        while wanted and not self._add(wanted, dict.fromkeys(places, 1 if is_large else 2)):
            wanted = {name: size // 2 for name, size in wanted.items() if size > _SMALL[-1]}

    def is_affordable(self, sizes: Mapping[str, int], room: int = 1) -> bool:
        ports = [*self._signature.inputs.values(), *self._signature.outputs.values()]
        made = list(self._dataflow.tensors.values())
        longest = max([room * _MAX_BLIND + 1, *(4 * size for size in self._traced.values())])
        if not self._dataflow.is_measurable and max(sizes.values(), default=0) > longest:
            return False
        try:
            biggest = sorted(made, key=lambda spec: elements_at([spec], sizes))[-1:]
            budgets = (ports, _MAX_ELEMENTS), (biggest, _MAX_IN_ONE), (made, _MAX_MADE)
            return all(
                elements_at(specs, sizes) <= max(room * most, 4 * elements_at(specs, self._traced))
                for specs, most in budgets
            )
        except ZeroDivisionError:
            return True


def plan(signature: Signature, traced: Mapping[str, int]) -> list[Case]:
    return Planner(signature, traced).cases()


def _groups(signature: Signature, traced: Mapping[str, int]) -> list[list[str]]:
    """Dims that move together: an export can leave two batch dims unrelated that must agree."""
    groups: dict[object, list[str]] = {}
    for name, place in symbol_places(signature).items():
        groups.setdefault((place["axis"], traced[name]) if name in traced else name, []).append(
            name
        )
    return list(groups.values())

"""Pair up the tensors of two signatures, and the dims of two shapes."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from dltypes.core.ports import Port, Ports
from dltypes.core.spec import Shape, Variadic
from dltypes.symbolic.dim import Dim

_Key = Callable[[Port], str | None]
_COUNTED = re.compile(r"(in|out)put_\d+")


@dataclass(frozen=True)
class Matching:
    pairs: list[tuple[Port, Port]]
    only_wanted: list[Port]
    only_offered: list[Port]


def match_ports(wanted: Ports, offered: Ports, *, results: bool = False) -> Matching:
    """By name; then by alias; then by order, where one side has no name.

    The alias of a result is an exporter's own label, which says nothing unless the order agrees.
    """
    left, right = dict(enumerate(wanted.entries)), dict(enumerate(offered.entries))
    partners: dict[int, Port] = {}

    def pair(index: int, other: int) -> None:
        del left[index]
        partners[index] = right.pop(other)

    def pair_by(key: _Key, other_key: _Key, *, in_order: bool = False) -> None:
        candidates = {other_key(port): other for other, port in right.items()}
        for index, port in list(left.items()):
            other = None if key(port) is None else candidates.pop(key(port), None)
            if other is not None and (other == index or not in_order):
                pair(index, other)

    # `output_1, output_2` against our own `output_0, output_1` is another way of counting.
    counted = [{name for name in ports if _COUNTED.match(name)} for ports in (wanted, offered)]
    recounted = len(counted[0]) == len(counted[1]) and counted[0] != counted[1]
    name = _stored_name if recounted else _name
    pair_by(name, name)
    pair_by(_stored_name, _alias, in_order=results)
    pair_by(_alias, _stored_name, in_order=results)
    unnamed = {other: port for other, port in right.items() if not port.named}
    for index, port in list(left.items()):
        candidates = unnamed if port.named else right
        other = next(iter(candidates), None)
        if not (wanted.ordered and offered.ordered):  # Then types say more than positions do.
            other = next((o for o, p in candidates.items() if _are_alike(port, p)), other)
        if other is not None:
            unnamed.pop(other, None)
            pair(index, other)
    pairs = [(wanted.entries[index], partners[index]) for index in sorted(partners)]
    return Matching(pairs, list(left.values()), list(right.values()))


def _name(port: Port) -> str:
    return port.name


def _stored_name(port: Port) -> str | None:
    return port.name if port.named else None


def _alias(port: Port) -> str | None:
    return port.alias


def _are_alike(one: Port, other: Port) -> bool:
    aligned = align(one.spec.shape, other.spec.shape)
    if aligned is None or one.spec.dtypes.isdisjoint(other.spec.dtypes):
        return False
    return all(a == b for _, a, b in aligned.dims if isinstance(a, int) and isinstance(b, int))


@dataclass(frozen=True)
class Alignment:
    # The axis in the shape, the pattern's dim and the shape's dim.
    dims: list[tuple[int, Dim | None, Dim | None]]
    # The pattern's `*name`, and the part of the shape that it stands for.
    span: tuple[str, Shape] | None = None


def align(pattern: Shape | None, shape: Shape | None) -> Alignment | None:
    """None unless the pattern fits every rank that the shape allows."""
    if pattern is None:
        return Alignment([])
    shape = (Variadic(),) if shape is None else shape
    star = next((i for i, axis in enumerate(pattern) if isinstance(axis, Variadic)), None)
    if len(shape) != len(pattern) if star is None else len(shape) < len(pattern) - 1:
        return None
    shift = len(shape) - len(pattern)
    dims = []
    for index, want in enumerate(pattern):
        if not isinstance(want, Variadic):
            axis = index if star is None or index < star else index + shift
            have = shape[axis]
            if isinstance(have, Variadic):
                return None
            dims.append((axis, want, have))
    match pattern[star] if star is not None else None:
        case Variadic(name=str(name)) if star is not None:
            return Alignment(dims, (name, shape[star : star + shift + 1]))
    return Alignment(dims)

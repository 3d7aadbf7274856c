"""Pair the inputs and outputs of two models, and carry tensors from one's form to the other's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dltypes.core.finding import Finding
from dltypes.core.matching import match_ports
from dltypes.core.ports import Port, Ports, map_specs, unique_name
from dltypes.core.signature import Signature, all_symbols, input_domain, substitute_symbols
from dltypes.core.spec import Quantization, TensorSpec
from dltypes.errors import UsageError, listing
from dltypes.protocols import Array, Feeds
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import FALSE, conjuncts, equal, substituted
from dltypes.symbolic.dim import Dim, Expr, substitute, symbol, symbols_of
from dltypes.symbolic.solve import is_impossible
from dltypes.verify.data import as_input

_MAX_LISTED = 12
_KINDS = {"bool": "integer"}
# What TensorFlow adds to a name on its way into a file.
_DECORATION = re.compile(r"^serving_default_|:\d+$|[\W_]")


@dataclass(frozen=True)
class Link:
    """A port of each model. `perm` takes A's axes to B's, where their layouts differ."""

    a: str
    b: str
    a_spec: TensorSpec
    b_spec: TensorSpec
    perm: tuple[int, ...] | None = None
    is_guessed: bool = False

    def to_b(self, x: Array) -> Array:
        x = x.transpose(self.perm) if self.perm and x.ndim == len(self.perm) else x
        return _stored(self.b, self._real(x, self.a_spec), self.b_spec, self._requantizes)

    def to_a(self, x: Array) -> Array:
        return _stored(self.a, self.from_b(x), self.a_spec, self._requantizes)

    def from_a(self, x: Array) -> Array:
        """In the form in which both are compared: A's layout, and real values."""
        return self._real(x, self.a_spec)

    def from_b(self, x: Array) -> Array:
        x = self._real(x, self.b_spec)
        return x.transpose(np.argsort(self.perm)) if self.perm and x.ndim == len(self.perm) else x

    @property
    def step_of_a(self) -> float:
        """What a difference of 1 in A's stored values is in the compared ones."""
        scheme = _scheme(self.a_spec) if self._requantizes else None
        return scheme[0] if scheme else 1.0

    @property
    def _requantizes(self) -> bool:
        return _scheme(self.a_spec) != _scheme(self.b_spec) and all(
            _kind(spec) == "floating" for spec in (self.a_spec, self.b_spec)
        )

    def _real(self, x: Array, spec: TensorSpec) -> Array:
        if not self._requantizes or (scheme := _scheme(spec)) is None:
            return x
        return np.asarray((x.astype(np.float32) - scheme[1]) * np.float32(scheme[0]))


def _scheme(spec: TensorSpec) -> tuple[float, int] | None:
    """The scale and zero point of a port that has one of each."""
    found = spec.quantization or Quantization()
    if len(found.scale or ()) != 1 or not (spec.dtype and spec.dtype.kind == "integer"):
        return None
    return (found.scale or (1,))[0], (found.zero_point or (0,))[0]


def _stored(name: str, x: Array, spec: TensorSpec, requantizes: bool) -> Array:
    if requantizes and spec.dtype and (scheme := _scheme(spec)):
        low, high = float(spec.dtype.min or 0), float(spec.dtype.max or 0)
        codes = np.clip(np.rint(x / scheme[0]) + scheme[1], low, high)
        return np.asarray(codes, spec.dtype.to("numpy"), order="C")
    return np.asarray(as_input("the other model", name, x, spec.dtype), order="C")


def _kind(spec: TensorSpec) -> str | None:
    if spec.dtype is None:
        return None
    return "floating" if _scheme(spec) else _KINDS.get(spec.dtype.kind, spec.dtype.kind)


@dataclass(frozen=True)
class Pairing:
    """`signature` is A's, with the paired outputs alone, at the sizes that both take.

    `dims` has what each side's own symbols are in it.
    """

    inputs: tuple[Link, ...]
    outputs: tuple[Link, ...]
    signature: Signature
    dims: tuple[Mapping[str, Dim], Mapping[str, Dim]]
    findings: tuple[Finding, ...]

    def feeds_for_b(self, feeds: Feeds) -> dict[str, Array]:
        return {link.b: link.to_b(feeds[link.a]) for link in self.inputs}

    def feeds_for_a(self, feeds: Feeds) -> dict[str, Array]:
        return {link.a: link.to_a(feeds[link.b]) for link in self.inputs}


def pair(a: Signature, b: Signature, labels: Sequence[str]) -> Pairing:
    """Raises UsageError, which lists the ports of both, if they cannot be paired."""

    def refusal(cause: str, hint: str) -> UsageError:
        sides = (
            f"{label} takes {_listed(each.inputs)} and returns {_listed(each.outputs)}"
            for label, each in zip(labels, (a, b), strict=True)
        )
        return UsageError(f"the ports cannot be paired, since {cause}: {'; '.join(sides)}", hint)

    rename = "give the ports that belong together the same name"
    inputs, *left = _links(a.inputs, b.inputs, results=False)
    for label, ports in zip(labels, left, strict=True):
        if needed := [port.name for port in ports if not port.spec.optional]:
            raise refusal(f"only {label} takes {listing(needed)}", rename)
    for link in inputs:
        if not _fits(link.a_spec, link.b_spec, link.perm):
            cause = f"no tensor is both {link.a_spec} and {link.b_spec}, as `{link.a}` must be"
            raise refusal(cause, "export both for the same inputs")
    outputs, *left = _links(a.outputs, b.outputs, results=True)
    if not outputs:
        raise refusal("they have no output in common", rename)
    signature, dims = _joined(a, b, inputs, outputs)
    if FALSE in signature.constraints or is_impossible(input_domain(signature, with_assumed=False)):
        raise refusal("no sizes suit both", "export both for the same sizes")
    findings = [*_adapted("input", inputs, labels), *_adapted("output", outputs, labels)]
    for label, ports in zip(labels, left, strict=True):
        if ports:
            message = f"only {label} has {listing(p.name for p in ports)}, which was not compared"
            findings.append(Finding("unpaired-output", message, rename, ports[0].name))
    return Pairing(tuple(inputs), tuple(outputs), signature, dims, tuple(findings))


def _listed(ports: Ports) -> str:
    shown = [f"`{name}` {spec}" for name, spec in list(ports.items())[:_MAX_LISTED]]
    more = f" and {len(ports) - _MAX_LISTED} more" if len(ports) > _MAX_LISTED else ""
    return ", ".join(shown) + more if shown else "nothing"


def _links(a: Ports, b: Ports, results: bool) -> tuple[list[Link], list[Port], list[Port]]:
    """By name; then where only one has that type; then by order, if all that are left fit so."""
    matched = match_ports(a, b, results=results)
    # A pair that only its position made is dropped if the types say otherwise.
    partners = {x.name: y for x, y in matched.pairs if _same_name(x, y) or _may_pair(x, y)}

    def left() -> tuple[list[Port], list[Port]]:
        taken = {port.name for port in partners.values()}
        return (
            [port for port in a.entries if port.name not in partners],
            [port for port in b.entries if port.name not in taken],
        )

    def pair_unique(belong: Callable[[Port, Port], bool]) -> None:
        ours, theirs = left()
        found = [(x, y) for x in ours for y in theirs if belong(x, y)]
        for x, y in found:
            if sum(x is one or y is other for one, other in found) == 1:
                partners[x.name] = y

    pair_unique(_same_name)
    pair_unique(lambda x, y: x.spec.dtypes == y.spec.dtypes and _may_pair(x, y))
    pair_unique(_may_pair)
    ours, theirs = left()
    if len(ours) == len(theirs) and all(map(_may_pair, ours, theirs)):
        partners |= {x.name: y for x, y in zip(ours, theirs, strict=True)}
    links = [
        Link(x.name, y.name, x.spec, y.spec, _layout(x.spec, y.spec), _is_guessed(x, y, a, b))
        for x in a.entries
        if (y := partners.get(x.name))
    ]
    return links, *left()


def _same_name(a: Port, b: Port) -> bool:
    ours, theirs = (
        {_DECORATION.sub("", n).lower() for n in (p.name, p.alias) if n} for p in (a, b)
    )
    return a.named == b.named and bool(ours & theirs - {""})


def _is_guessed(x: Port, y: Port, a: Ports, b: Ports) -> bool:
    return len(a) + len(b) > 2 and x.name != y.name and not _same_name(x, y)


def _may_pair(a: Port, b: Port) -> bool:
    return _fits(a.spec, b.spec, _layout(a.spec, b.spec))


def _fits(a: TensorSpec, b: TensorSpec, perm: Sequence[int] | None) -> bool:
    kinds = {_kind(a), _kind(b)} - {None}
    return (len(kinds) < 2 or a.dtype is b.dtype) and _shapes_fit(a, b, perm)


def _shapes_fit(a: TensorSpec, b: TensorSpec, perm: Sequence[int] | None) -> bool:
    if a.rank is None or b.rank is None:
        return True
    return a.rank == b.rank and all(
        x == y for x, y in _dim_pairs(a, b, perm) if isinstance(x, int) and isinstance(y, int)
    )


def _dim_pairs(a: TensorSpec, b: TensorSpec, perm: Sequence[int] | None) -> list[tuple[Dim, Dim]]:
    if a.shape is None or b.shape is None or a.rank is None or a.rank != b.rank:
        return []
    pairs = zip((a.shape[axis] for axis in perm or range(a.rank)), b.shape, strict=True)
    return [(x, y) for x, y in pairs if isinstance(x, int | Expr) and isinstance(y, int | Expr)]


def _layout(a: TensorSpec, b: TensorSpec) -> tuple[int, ...] | None:
    """Channels first against channels last, where more of the fixed dims agree that way."""
    if (rank := a.rank or 0) < 3 or rank != b.rank:
        return None
    orders = None, (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))

    def agreement(perm: Sequence[int] | None) -> int:
        same = sum(isinstance(x, int) and x == y for x, y in _dim_pairs(a, b, perm)[1:])
        return same if _shapes_fit(a, b, perm) else -1

    best = max(orders, key=agreement)  # The first of those that agree as well.
    return best if agreement(best) > 0 else None


def _joined(
    a: Signature, b: Signature, inputs: Sequence[Link], outputs: Sequence[Link]
) -> tuple[Signature, tuple[dict[str, Dim], dict[str, Dim]]]:
    taken = {*all_symbols(a), *all_symbols(b)}
    apart: dict[str, Dim] = {}
    for name in all_symbols(b):  # The same name may mean another dim there.
        apart[name] = symbol(name if name not in all_symbols(a) else unique_name(name, taken, "_"))
    b = substitute_symbols(b, apart)
    pairs = [p for x in inputs for p in _dim_pairs(a.inputs[x.a], b.inputs[x.b], x.perm)]
    pins = bind((x, y) for x, y in pairs if isinstance(y, int))
    pairs = [(substitute(x, pins), y) for x, y in pairs]
    theirs = bind((y, x) for x, y in pairs)
    ties = [equal(x, substitute(y, theirs)) for x, y in pairs if symbols_of(y) <= theirs.keys()]
    partners = {link.a: link.b for link in inputs}

    def restate(port: Port) -> TensorSpec:
        if port.spec.rank is not None:
            return port.spec
        return replace(port.spec, shape=b.inputs[partners[port.name]].shape)

    names = {link.a for link in outputs}
    joint = substitute_symbols(a, pins)
    joint = replace(
        joint,
        inputs=map_specs(Ports(p for p in joint.inputs.entries if p.name in partners), restate),
        outputs=Ports(port for port in joint.outputs.entries if port.name in names),
        constraints=conjuncts(
            [*joint.constraints, *ties, *(substituted(each, theirs) for each in b.constraints)]
        ),
        assumed=conjuncts([*joint.assumed, *(substituted(each, theirs) for each in b.assumed)]),
    )
    joint = replace(joint, assumed=tuple(each for each in joint.assumed if each != FALSE))
    return joint, (pins, {name: substitute(new, theirs) for name, new in apart.items()})


def _adapted(role: str, links: Sequence[Link], labels: Sequence[str]) -> Iterator[Finding]:
    hint = "if that is wrong, give the ports that belong together the same name"
    if guessed := [f"`{link.a}` with `{link.b}`" for link in links if link.is_guessed]:
        more = f" and {len(guessed) - _MAX_LISTED} more" if len(guessed) > _MAX_LISTED else ""
        message = f"{role}s were paired by type and order: {', '.join(guessed[:_MAX_LISTED])}{more}"
        yield Finding("adapted-port", message, hint)
    changes: dict[str, list[Link]] = {}
    for link in links:
        dtypes = link.a_spec.dtype, link.b_spec.dtype
        if link.perm:
            changes.setdefault("transposed", []).append(link)
        elif None not in dtypes and dtypes[0] is not dtypes[1]:
            changes.setdefault("cast", []).append(link)
    for how, (first, *others) in changes.items():
        message = (
            f"{role} `{first.a}` is {first.a_spec} in {labels[0]} and {first.b_spec} in "
            f"{labels[1]}, so it was {how}"
        )
        also = f", as were {listing(link.a for link in others)}" if others else ""
        yield Finding("adapted-port", message + also, "a caller must do the same", first.a)

"""An annotated function as a signature, and a signature as a check on batches of data."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dltypes.annotations.checker import Checker
from dltypes.annotations.matching import Bindings, match
from dltypes.annotations.patterns import INSTANCE, Each, Either, Fields, Leaf, Pattern, leaf_of
from dltypes.core.ports import UNKNOWN_PORTS, Path, Ports, leaves, port_at
from dltypes.core.signature import Provenance, Signature, limits_on_inputs
from dltypes.core.spec import TensorSpec, Variadic
from dltypes.errors import MismatchError, SpecError
from dltypes.protocols import registry


class Inexpressible(SpecError):
    """A hint that has tensors in it, and says more than a signature can."""


class AnnotatedCall(NamedTuple):
    """Inputs that a function accepts. A loose hint names dims that the weights may fix."""

    inputs: Ports
    is_loose: bool
    # The inputs that may also be given with dims of 1.
    broadcasting: frozenset[str]
    # Of a function with loose hints: the arguments that have no spec and no default.
    unannotated: tuple[str, ...]
    # Those whose tensor classes the hints name.
    frameworks: frozenset[str]


def annotated_signature(function: Any) -> Signature | None:
    """None unless it is a function or a method with a spec among its hints."""
    checker = (
        _checker(function) if inspect.isfunction(function) or inspect.ismethod(function) else None
    )
    if checker is None or (not checker.parameters and checker.result is None):
        return None
    taken = [
        found
        for name, _, rest, pattern in checker.parameters
        for found in _leaves((name,), Each(pattern) if rest else pattern)
    ]
    returned = list(_leaves((), checker.result)) if checker.result is not None else []
    inputs = Ports(port_at(path, leaf.spec, "input") for path, leaf in taken)
    outputs = Ports(port_at(path, _as_result(leaf), "output") for path, leaf in returned)
    provenance = Provenance(is_loose=any(leaf.is_loose for _, leaf in (*taken, *returned)))
    return Signature(
        inputs, UNKNOWN_PORTS if checker.result is None else outputs, provenance=provenance
    )


def annotated_call(function: Any, skipped: Collection[str] = ()) -> AnnotatedCall | None:
    """For one call, any one choice of a union will do."""
    if (checker := _checker(function)) is None:
        return None
    declared = inspect.signature(function).parameters
    needed = [
        name
        for name, each in declared.items()
        if each.default is each.empty
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and name not in skipped
    ]
    taken: list[tuple[Path, Leaf]] = []
    for name, _, rest, pattern in checker.parameters:
        try:
            found = list(_leaves((name,), Each(pattern) if rest else pattern, any_choice=True))
        except Inexpressible:
            if name in needed:
                raise
            continue
        for path, leaf in found if name not in skipped else ():
            is_needed = name in needed and len(path) == 1
            taken.append((path, _changed(leaf, optional=False) if is_needed else leaf))
    if not taken:
        return None
    inputs = Ports(port_at(path, leaf.spec, "input") for path, leaf in taken)
    is_loose = any(leaf.is_loose for _, leaf in taken)
    broadcasting = (name for name, (_, leaf) in zip(inputs, taken, strict=True) if leaf.broadcasts)
    given = {path[0] for path, _ in taken}
    unannotated = tuple(name for name in needed if is_loose and name not in given)
    classes = (cls for _, leaf in taken for cls in leaf.classes)
    owners = frozenset(owner for cls in classes for owner in registry.owners(cls, "tensors"))
    return AnnotatedCall(inputs, is_loose, frozenset(broadcasting), unannotated, owners)


def _checker(function: Any) -> Checker | None:
    bare = inspect.unwrap(function) if callable(function) else None
    if not (inspect.isfunction(bare) or inspect.ismethod(bare)):
        return None
    checker: Checker | None = getattr(function, "__dltypes_checker__", None)
    instance = getattr(function, "__self__", None)
    if checker is not None and checker.is_resolved and instance is None:
        return checker
    return Checker(function, {**(checker.scope if checker else {}), INSTANCE: instance})


def _changed(leaf: Leaf, **fields: Any) -> Leaf:
    return leaf._replace(spec=replace(leaf.spec, **fields))


def _as_result(leaf: Leaf) -> TensorSpec:
    """An input `#n` is taken at its whole size. Of such a result, no size is promised."""
    if not leaf.broadcasts or leaf.spec.shape is None:
        return leaf.spec
    shape = tuple(
        axis if place not in leaf.broadcasts else Variadic() if isinstance(axis, Variadic) else None
        for place, axis in enumerate(leaf.spec.shape)
    )
    return replace(leaf.spec, shape=shape)


def _leaves(path: Path, pattern: Pattern, any_choice: bool = False) -> Iterator[tuple[Path, Leaf]]:
    place = ".".join(map(str, path)) or "return"
    if isinstance(pattern, Leaf):
        if pattern.lost:
            hint = (
                "write a number, a name or integer arithmetic on names, or pass the specs yourself"
            )
            raise Inexpressible(f"in the hint of `{place}`, {pattern.lost}", hint)
        yield path, pattern
    elif isinstance(pattern, Fields):
        for key, _, field in pattern.fields:
            yield from _leaves((*path, key), field, any_choice)
    elif isinstance(pattern, Each) and isinstance(pattern.member, Leaf):
        for _, leaf in _leaves(path, pattern.member):
            yield path, _changed(leaf, sequence=True)
    elif isinstance(pattern, Either) and (choice := _one_choice(pattern, any_choice)) is not None:
        for inner, leaf in _leaves(path, choice, any_choice):
            yield inner, _changed(leaf, optional=pattern.allows_none or leaf.spec.optional)
    else:
        raise Inexpressible(
            f"the hint of `{place}` is more than a signature holds",
            "use one spec for each tensor, as in `float16|float32[n]`",
        )


def _one_choice(pattern: Either, any_choice: bool) -> Pattern | None:
    """jaxtyping spells a choice of dtypes or of array classes as a union of whole hints."""
    first = pattern.choices[0]
    loose = [choice for choice in pattern.choices if isinstance(choice, Leaf) and choice.is_loose]
    if len(loose) < len(pattern.choices):
        return first if len(pattern.choices) == 1 and not pattern.allows_other else None
    if len({(leaf.spec.shape, leaf.broadcasts, leaf.lost) for leaf in loose}) == 1:
        return _changed(loose[0], dtypes=frozenset().union(*(leaf.spec.dtypes for leaf in loose)))
    # Values cannot be made up for a typed random key, and can for its words.
    numeric = (leaf for leaf in loose if any(dtype.max for dtype in leaf.spec.dtypes))
    return next(numeric, first) if any_choice else None


def validated(wanted: Signature | TensorSpec, batches: Iterable[Any]) -> Iterator[Any]:
    is_spec = isinstance(wanted, TensorSpec)
    specs = {"it": wanted} if isinstance(wanted, TensorSpec) else dict(wanted.inputs)
    limits = limits_on_inputs(wanted, wanted.constraints) if isinstance(wanted, Signature) else []
    patterns = {name: _pattern(spec) for name, spec in specs.items()}
    for number, batch in enumerate(batches):
        bound: Bindings = {}
        try:
            given = {"it": batch} if is_spec else _by_name(batch, specs)
            match([(name, pattern, given.get(name)) for name, pattern in patterns.items()], bound)
            sizes = {name: entry[0] for name, entry in bound.items() if isinstance(entry[0], int)}
            for limit in limits:
                if limit.symbols <= sizes.keys() and not limit.holds(sizes):
                    found = ", ".join(f"{name} = {sizes[name]}" for name in sorted(limit.symbols))
                    raise MismatchError(f"it breaks `{limit}`, with {found}")
        except MismatchError as error:
            raise error.at(f"batch {number}") from None
        yield batch


def _pattern(spec: TensorSpec) -> Pattern:
    pattern: Pattern = Each(leaf_of(spec)) if spec.sequence else leaf_of(spec)
    return Either((pattern,), True, False) if spec.optional else pattern


def _by_name(batch: Any, specs: Mapping[str, TensorSpec]) -> Mapping[str, Any]:
    """Further entries, such as labels, are left alone."""
    if isinstance(batch, Mapping) or hasattr(batch, "_asdict"):
        top = batch if isinstance(batch, Mapping) else batch._asdict()
        return {**{".".join(map(str, path)): leaf for path, leaf in leaves(batch)}, **top}
    if not isinstance(batch, list | tuple):
        return dict(zip(specs, [batch], strict=False))
    if batch and isinstance(batch[0], Mapping):  # Features and labels, as Keras has them.
        return _by_name(batch[0], specs)
    return dict(zip(specs, batch, strict=False))

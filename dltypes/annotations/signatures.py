"""An annotated function as a signature, and a signature as a check on batches of data."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dltypes.annotations.checker import Checker
from dltypes.annotations.matching import Bindings, match
from dltypes.annotations.patterns import Each, Either, Fields, Leaf, Pattern, leaf_of
from dltypes.core.ports import UNKNOWN_PORTS, Path, Ports, leaves, port_at
from dltypes.core.signature import Signature, limits_on_inputs
from dltypes.core.spec import TensorSpec
from dltypes.errors import MismatchError, SpecError


def annotated_signature(function: Any) -> Signature | None:
    """None unless it is a function or a method with a spec among its hints."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return None
    checker = getattr(function, "__dltypes_checker__", None)
    if checker is None or not checker.is_resolved:
        checker = Checker(function, checker.scope if checker else {})
    if not checker.parameters and checker.result is None:
        return None
    inputs = [
        port_at(path, spec, "input")
        for name, _, rest, pattern in checker.parameters
        for path, spec in _specs((name,), Each(pattern) if rest else pattern)
    ]
    results = _specs((), checker.result) if checker.result is not None else None
    outputs = Ports(port_at(path, spec, "output") for path, spec in results or ())
    return Signature(Ports(inputs), UNKNOWN_PORTS if results is None else outputs)


def _specs(path: Path, pattern: Pattern) -> Iterator[tuple[Path, TensorSpec]]:
    if isinstance(pattern, Leaf):
        yield path, pattern.spec
    elif isinstance(pattern, Fields):
        for key, _, field in pattern.fields:
            yield from _specs((*path, key), field)
    elif isinstance(pattern, Each) and isinstance(pattern.member, Leaf):
        yield path, replace(pattern.member.spec, sequence=True)
    elif isinstance(pattern, Either) and len(pattern.choices) == 1 and not pattern.allows_other:
        for inner, spec in _specs(path, pattern.choices[0]):
            yield inner, replace(spec, optional=True)
    else:
        raise SpecError(
            f"the hint of `{'.'.join(map(str, path)) or 'return'}` is more than a signature holds",
            "use one spec for each tensor, as in `float16|float32[n]`",
        )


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

"""Apply what a caller declares about a model's inputs: name its dims, tie them, or narrow them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from dltypes.core.matching import align, match_ports
from dltypes.core.ports import Port, map_specs, require_inputs
from dltypes.core.signature import (
    Signature,
    all_symbols,
    input_domain,
    limits_on_inputs,
    substitute_symbols,
)
from dltypes.core.spec import TensorSpec
from dltypes.errors import SpecError, did_you_mean, listing
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import FALSE, Constraint, conjuncts, describe, equal
from dltypes.symbolic.dim import Dim, Expr, substitute, symbol, symbols_of
from dltypes.symbolic.solve import is_impossible


def declare(
    model: Signature, declared: Signature | None, require: Sequence[Constraint] = ()
) -> Signature:
    """The model's signature in the caller's words. Refuses what contradicts the model."""
    if declared is not None:
        model = _rename(model, declared)
        require = [*limits_on_inputs(declared, declared.constraints), *require]
    elif not require:
        return model
    model = replace(model, constraints=conjuncts([*model.constraints, *require]))
    check_limits(model)
    return model


def check_limits(signature: Signature) -> None:
    """Refuse limits that name no dim, or that no input meets."""
    names = all_symbols(signature)
    for constraint in signature.constraints:
        for name in sorted(constraint.symbols.difference(names)):
            hint = did_you_mean(name, names, f"the dims are {listing(names)}")
            raise SpecError(f"`{constraint}` limits `{name}`, which is in no spec", hint)
    if is_impossible([*input_domain(signature, with_assumed=False), *signature.constraints]):
        stated = FALSE not in signature.constraints
        limits = f" {listing(describe(signature.constraints))}" if stated else ""
        raise SpecError(
            f"no input meets the limits{limits}", "sizes start at 1 unless a limit says 0"
        )


def _rename(model: Signature, declared: Signature) -> Signature:
    # A caller's names are for this very model, so a wrong one is a mistake, not a position.
    if all(port.named for port in model.inputs.entries):
        named = [port.name for port in declared.inputs.entries if port.named]
        aliases = [port.alias for port in model.inputs.entries if port.alias in named]
        require_inputs(named, [*model.inputs, *filter(None, aliases)])
    matched = match_ports(declared.inputs, model.inputs)
    require_inputs((port.name for port in matched.only_wanted), model.inputs)
    places = [(have, *pair) for want, have in matched.pairs for pair in _dim_pairs(want, have)]
    values = bind((own, new) for _, _, own, new in places if own is not None)
    # A dim that keeps its old name must not be tied by accident to a new one.
    taken = set(declared.symbols) | set(all_symbols(model))
    for name in sorted(set(declared.symbols).intersection(all_symbols(model)) - values.keys()):
        numbered = (f"{name}{number}" for number in itertools.count(2))
        values[name] = symbol(next(new for new in numbered if new not in taken))
        taken.add(str(values[name]))
    renamed = substitute_symbols(model, values)
    limits = list(renamed.constraints)
    for port, axis, own, new in places:
        if own is not None and (found := substitute(own, values)) != new:
            # Calling the dim `2*k` just `n` is fine: then n must be even.
            derived = isinstance(own, Expr) and not own.symbol and isinstance(new, Expr)
            if not derived or symbols_of(found) != symbols_of(new):
                raise _contradiction(port, axis, own, found, new, model.format == "onnx")
            limits.append(equal(found, new))
    if FALSE in limits:
        stated = listing(describe(model.constraints))
        raise SpecError(f"the declared sizes break the model's limits {stated}")
    stated_dims = {(port.name, axis): new for port, axis, _, new in places}

    def restate(port: Port) -> TensorSpec:
        shape = port.spec.shape
        axes = tuple(stated_dims.get((port.name, i), axis) for i, axis in enumerate(shape or ()))
        return replace(port.spec, shape=shape and axes)

    return replace(
        renamed,
        inputs=map_specs(renamed.inputs, restate),
        constraints=conjuncts(limits),
        assumed=tuple(part for part in renamed.assumed if part != FALSE),
    )


def _dim_pairs(want: Port, have: Port) -> list[tuple[int, Dim | None, Dim]]:
    """`(axis, the model's dim, the declared dim)` for each dim that the caller states."""
    aligned = align(want.spec.shape, have.spec.shape)
    if want.spec.dtypes.isdisjoint(have.spec.dtypes) or aligned is None:
        raise SpecError(
            f"`{have.name}` is declared as {want.spec}, but the model takes {have.spec}",
            "a declaration can name and narrow dims, not change a dtype or a rank",
        )
    return [(axis, own, new) for axis, new, own in aligned.dims if new is not None]


def _contradiction(
    port: Port, axis: int, own: Dim, found: Dim, new: Dim, is_onnx: bool
) -> SpecError:
    place = f"axis {axis} of `{port.name}` is declared as `{new}`"
    if isinstance(own, Expr):
        return SpecError(
            f"{place}, but the model ties it to other dims, which makes it `{found}`",
            f"write `{found}` there; the model takes {port.spec}",
        )
    other = " or free it with `convert --unfreeze`," if is_onnx and isinstance(new, Expr) else ""
    return SpecError(
        f"{place}, but the model was exported with it fixed at {own}",
        f"write {own} there,{other} or export the model again with that dim dynamic",
    )

"""A model's ports under the names and dims that a contract has for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from dltypes.core.matching import match_ports
from dltypes.core.ports import Port, Ports
from dltypes.core.signature import Signature, limits_on_inputs
from dltypes.symbolic.dim import Expr, symbol, symbols_of

if TYPE_CHECKING:
    from dltypes.protocols import Feeds


@dataclass(frozen=True)
class Naming:
    """`inputs` and `outputs` lead from the names in `signature` to those in `model`."""

    signature: Signature
    model: Signature
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    # The outputs that the contract speaks of.
    promised: Sequence[str]

    def for_model(self, feeds: Feeds) -> Feeds:
        return {self.inputs[name]: x for name, x in feeds.items()}

    def own_dims(self, dim: str) -> set[str]:
        """The model's symbols for a dim. There are none unless it has exactly the same axes."""
        pairs = [
            pair
            for name, own in self.inputs.items()
            for pair in zip(
                self.signature.inputs[name].shape or (),
                self.model.inputs[own].shape or (),
                strict=True,
            )
        ]
        found = {name for stated, own in pairs if stated == symbol(dim) for name in symbols_of(own)}
        is_same = all((dim in symbols_of(a)) == bool(found & symbols_of(b)) for a, b in pairs)
        return found if is_same else set()


def naming_of(model: Signature, contract: Signature) -> Naming:
    """Both must have a symbol for every input dim."""
    stated = {own.name: port for port, own in match_ports(contract.inputs, model.inputs).pairs}
    ports = [_as_stated(port, stated.get(port.name)) for port in model.inputs.entries]
    matched = match_ports(contract.outputs, model.outputs, results=True).pairs
    names = {own.name: port.name for port, own in matched}
    results = [Port((names.get(name, name),), spec) for name, spec in model.outputs.items()]
    limits = (*contract.constraints, *contract.assumed)
    if not contract.inputs.known or contract.format != "contract":
        limits += (*model.constraints, *model.assumed)
    signature = Signature(Ports(ports), Ports(results))
    return Naming(
        replace(signature, constraints=tuple(limits_on_inputs(signature, limits))),
        model,
        dict(zip(signature.inputs, model.inputs, strict=True)),
        dict(zip(signature.outputs, model.outputs, strict=True)),
        list(names.values()) or list(signature.outputs),
    )


def _as_stated(own: Port, stated: Port | None) -> Port:
    shape = stated.spec.shape if stated else None
    is_plain = shape is not None and all(isinstance(dim, int | Expr) for dim in shape)
    fits = is_plain and len(shape or ()) == own.spec.rank
    return Port(((stated or own).name,), replace(own.spec, shape=shape) if fits else own.spec)

"""jaxtyping's `Float` and `*batch` ask a model for only one of their dtypes and ranks."""

from __future__ import annotations

from dataclasses import replace

from dltypes.annotations.representatives import with_one_rank
from dltypes.core.matching import match_ports
from dltypes.core.ports import Port, Ports, map_specs
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec, Variadic


def with_the_model_s_choices(contract: Signature, model: Signature) -> Signature:
    pairs = match_ports(contract.inputs, model.inputs).pairs
    own = {want.name: have.spec for want, have in pairs}

    def narrowed(port: Port) -> TensorSpec:
        shared = port.spec.dtypes & own.get(port.name, port.spec).dtypes
        spec = replace(port.spec, dtypes=shared or port.spec.dtypes)
        # A bare `...` has no dims to hold the model to.
        return replace(spec, shape=own[port.name].shape) if _is_bare(port, own) else spec

    # An export leaves out an optional argument.
    kept = Ports(p for p in contract.inputs.entries if p.name in own or not p.spec.optional)
    inputs = with_one_rank(map_specs(kept, narrowed), own)
    spans = {}
    for name, spec in kept.items():
        for place, axis in enumerate(spec.shape or ()):
            if isinstance(axis, Variadic) and axis.name:
                count = (inputs[name].rank or 0) + 1 - len(spec.shape or ())
                spans[axis] = (inputs[name].shape or ())[place : place + count]

    def spelled_out(port: Port) -> TensorSpec:
        if port.spec.shape is None:
            return port.spec
        parts = (spans.get(a, (a,)) if isinstance(a, Variadic) else (a,) for a in port.spec.shape)
        return replace(port.spec, shape=tuple(axis for part in parts for axis in part))

    return replace(contract, inputs=inputs, outputs=map_specs(contract.outputs, spelled_out))


def _is_bare(port: Port, own: dict[str, TensorSpec]) -> bool:
    return port.spec.shape is None and port.name in own

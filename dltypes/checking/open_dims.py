"""A Triton config says only that a dim is dynamic. The model says which dims agree."""

from __future__ import annotations

from dataclasses import replace

from dltypes.core.matching import align, match_ports
from dltypes.core.ports import Port, map_specs
from dltypes.core.signature import Signature, limits_on_inputs, symbols_in
from dltypes.core.spec import TensorSpec
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import conjuncts, substituted
from dltypes.symbolic.dim import Dim, Expr, substitute, symbol


def with_the_model_s_dims(contract: Signature, model: Signature) -> Signature:
    """Each `?` becomes the model's own dim there, with its limits, which the config cannot state.

    A limit on the batch alone is left for the config to meet.
    """
    aligned = {
        want.name: found.dims
        for want, have in match_ports(contract.inputs, model.inputs).pairs
        if (found := align(want.spec.shape, have.spec.shape))
    }
    pairs = ((own, sent) for dims in aligned.values() for _, sent, own in dims)
    stated = bind((own, sent) for own, sent in pairs if isinstance(own, Expr) and sent is not None)
    taken = set(contract.symbols)
    names: dict[str, Dim] = {n: symbol(f"{n}_" if n in taken else n) for n in model.symbols}
    names |= stated

    def filled(port: Port) -> TensorSpec:
        shape = list(port.spec.shape or ())
        for axis, sent, own in aligned.get(port.name, ()):
            if sent is None and isinstance(own, Expr):
                shape[axis] = substitute(own, names)
        return replace(port.spec, shape=tuple(shape))

    inputs = map_specs(contract.inputs, filled)
    limits = limits_on_inputs(model, [*model.constraints, *model.assumed])
    inherited = [substituted(each, names) for each in limits if each.symbols - stated.keys()]
    known = set(symbols_in(inputs))
    inherited = [limit for limit in inherited if limit.symbols <= known]
    return replace(
        contract, inputs=inputs, constraints=conjuncts([*contract.constraints, *inherited])
    )

"""`--channels-last`: which axis of an input or output moves, and the signature afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from dltypes.core.finding import Finding
from dltypes.core.ports import Port, Ports, map_specs
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.errors import UsageError, did_you_mean, excerpt, listing

if TYPE_CHECKING:
    import onnx_ir as ir

    from dltypes.verify.transposed import Orders

# A batch axis, the channels, and at least one more.
_LEAST_RANK = 3


class Layout(NamedTuple):
    inputs: Orders
    outputs: Orders

    def applied_to(self, signature: Signature) -> Signature:
        inputs = _transposed(signature.inputs, self.inputs)
        return replace(
            signature, inputs=inputs, outputs=_transposed(signature.outputs, self.outputs)
        )


def _transposed(ports: Ports, orders: Orders) -> Ports:
    def spec(port: Port) -> TensorSpec:
        order, shape = orders.get(port.name), port.spec.shape
        if order is None or shape is None or port.spec.rank != len(order):
            return port.spec
        return replace(port.spec, shape=tuple(shape[axis] for axis in order))

    return map_specs(ports, spec)


def require_images(names: Sequence[str], signature: Signature) -> None:
    ports = [*signature.inputs, *signature.outputs]
    for name in names:
        if name not in ports:
            hint = did_you_mean(name, ports, f"it has {listing(ports)}")
            raise UsageError(f"the model has no input or output `{excerpt(name)}`", hint)
        for spec in filter(None, (signature.inputs.get(name), signature.outputs.get(name))):
            if spec.sequence or (spec.rank or 0) < _LEAST_RANK:
                message = f"`{name}` is {spec}, which has no channels to put last"
                raise UsageError(message, f"name a tensor with {_LEAST_RANK} axes or more")


def put_channels_last(
    graph: ir.Graph, signature: Signature, names: Sequence[str]
) -> tuple[Layout, list[Finding]]:
    from dltypes.ir.layouts import channel_axis, transpose_input, transpose_output

    require_images(names, signature)
    values = {value.name: value for value in (*graph.outputs, *graph.inputs)}
    # An exported output that has an input's name was given another.
    outputs = dict(zip(signature.outputs, dict.fromkeys(graph.outputs), strict=True))
    ports = [(name, values[name], signature.inputs) for name in names if name in signature.inputs]
    ports += [(name, outputs[name], signature.outputs) for name in names if name in outputs]
    orders: dict[ir.Value, list[int]] = {}
    findings = []
    for name, value, side in {port[1]: port for port in ports}.values():
        rank = side[name].rank or 0
        axis = channel_axis(value, rank)
        if axis == rank - 1:
            message = f"`{name}` has its channels last already, and stays {side[name]}"
            findings.append(Finding("layout-kept", message, "leave out --channels-last", name))
            continue
        if axis is None:
            message = f"no op shows where `{name}` has its channels, so axis 1 was moved last"
            hint = f"make sure that {side[name]} has them there"
            findings.append(Finding("layout-assumed", message, hint, name))
        moved = 1 if axis is None else axis
        orders[value] = [*(each for each in range(rank) if each != moved), moved]
    for value, order in orders.items():
        (transpose_input if value.is_graph_input() else transpose_output)(graph, value, order)
    inputs = {name: orders[values[name]] for name in signature.inputs if values[name] in orders}
    return Layout(inputs, {n: orders[v] for n, v in outputs.items() if v in orders}), findings

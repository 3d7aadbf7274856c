"""The signature of a live Keras model."""

from __future__ import annotations

from typing import Any

import keras

from dltypes.core.ports import UNKNOWN_PORTS, Port, Ports, leaves
from dltypes.core.signature import Signature
from dltypes.formats.keras.reader import interface_port, numbered_repeats
from dltypes.formats.tensorflow.saved_model import variable_ports
from dltypes.protocols import Tracing
from dltypes_keras.tensors import layer_of, spec_of


def signatures(model: Any, tracing: Tracing) -> list[Signature] | None:
    if not isinstance(model, keras.Model):
        return None
    weights = ((weight.path, spec_of(weight)) for weight in model.weights)
    parameters = variable_ports((name, spec) for name, spec in weights if spec)
    graph = getattr(model, "_functional", None) or model  # A Sequential model wraps its graph.
    if not isinstance(graph, keras.Function):
        note = "this subclassed or unbuilt model has no inputs or outputs of its own"
        return [Signature(UNKNOWN_PORTS, UNKNOWN_PORTS, parameters, format="keras", notes=(note,))]
    inputs = Ports(_ports(graph.input, named=True))
    outputs = numbered_repeats(_ports(graph.output, named=False))
    return [Signature(inputs, outputs, parameters, format="keras")]


def _ports(tensors: Any, named: bool) -> list[Port]:
    return [
        interface_port(path, layer_of(tensor).name, spec, named=named)
        for path, tensor in leaves(tensors)
        if (spec := spec_of(tensor))
    ]

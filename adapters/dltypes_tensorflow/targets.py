"""An ONNX graph as a `tf.Module`, and as a SavedModel."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import tensorflow as tf

from dltypes.core.device import Device
from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.core.identifiers import identifiers, with_parameters
from dltypes.core.signature import Signature
from dltypes.errors import RunError
from dltypes.lowering.program import FLOAT8, ORDINARY, UNDER_8_BITS, Program, untraceable
from dltypes.protocols import Array
from dltypes.protocols.models import Call
from dltypes.system.quiet import without_logging
from dltypes_tensorflow.exchange import find
from dltypes_tensorflow.primitives import WITHOUT_KERNELS, TensorFlowPrimitives
from dltypes_tensorflow.sizes import fixed
from dltypes_tensorflow.tensors import to_numpy, without_tf32

# Each release has added some of the narrow ones.
DTYPES = ORDINARY | {d for d in FLOAT8 | UNDER_8_BITS if hasattr(tf.dtypes.experimental, d.name)}


class Converted(tf.Module):  # type: ignore[misc]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _weight(name: str, array: Array, is_trained: bool) -> Any:
    if array.dtype.name in WITHOUT_KERNELS:
        return tf.constant(array)
    return tf.Variable(array, is_trained, name=identifiers([name])[0])


class TensorFlowModel:
    params = None
    findings: Sequence[Finding] = ()
    narrowed: Mapping[str, DType] = MappingProxyType({})

    def __init__(self, program: Program, signature: Signature, device: str, mode: str) -> None:
        self._program, self._signature, self._device = program, signature, device
        self._names = identifiers(signature.inputs)
        self._primitives = TensorFlowPrimitives(for_litert=mode == "tflite")
        self.model = Converted()
        program.store_kernels_as_hwio()
        with tf.device(device):
            self.model.weights = {
                name: _weight(name, array, is_trained)
                for name, array, is_trained in program.weights()
            }
        # LiteRT's converter folds a product with zeros, and its adapter guards only constants.
        weights = self.model.weights.items() if mode == "tflite" else ()
        self._zeros = {name: v.numpy() for name, v in weights if not v.numpy().any()}
        self.model.function = with_parameters(self._run, self._names)
        self.untraceable = untraceable(program, self._trace, only_axes=True)

    def _run(self, *inputs: Any, observe: Callable[[str, Any], None] | None = None) -> Any:
        held = {**self.model.weights, **self._zeros}
        weights = {name: tf.convert_to_tensor(v) for name, v in held.items()}
        given = tf.nest.map_structure(lambda x: x if x is None else tf.convert_to_tensor(x), inputs)
        return self._program.run(self._primitives, given, weights, observe)

    def _trace(self) -> None:
        self._specs = []
        for name, spec in zip(self._names, self._signature.inputs.values(), strict=True):
            if spec.rank is None or spec.dtype is None:
                raise RunError(f"the rank of `{name}` is not known", "state it with --input")
            self._specs.append(
                tf.TensorSpec(fixed(spec.shape or ()), spec.dtype.to("tensorflow"), name)
            )
        function = tf.function(self.model.function, input_signature=self._specs, autograph=False)
        with without_logging(logging.WARNING):
            function.get_concrete_function()
        self.model.function = function

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        with tf.device(self._device), without_tf32("GPU" in self._device):
            return [to_numpy(x) for x in self.model(*map(tf.constant, inputs))]

    def tensors(self, inputs: Sequence[Array]) -> dict[str, Array]:
        found: dict[str, Array] = {}
        with tf.device(self._device), without_tf32("GPU" in self._device):
            self._run(*inputs, observe=found.__setitem__)
        return found

    def save(self, path: Path) -> None:
        def named(*inputs: Any) -> dict[str, Any]:
            return dict(zip(self._signature.outputs, self._run(*inputs), strict=True))

        serve = tf.function(with_parameters(named, self._names), self._specs, autograph=False)
        saved = tf.Module()
        saved.weights, saved.__call__ = self.model.weights, self.model.function
        with without_logging(logging.WARNING):
            tf.saved_model.save(saved, str(path), signatures={"serving_default": serve})


def build(program: Program, signature: Signature, device: Device, mode: str) -> TensorFlowModel:
    return TensorFlowModel(program, signature, _name(device), mode)


def load(path: Path, signature: Signature, device: Device) -> Call:
    place = _name(device)
    with tf.device(place):
        loaded = tf.saved_model.load(str(path))

    def call(inputs: Sequence[Array]) -> list[Array]:
        with tf.device(place), without_tf32("GPU" in place):
            given = zip(identifiers(signature.inputs), map(tf.constant, inputs), strict=True)
            results = loaded.signatures["serving_default"](**dict(given))
        return [to_numpy(results[name]) for name in signature.outputs]

    return call


def _name(device: Device) -> str:
    found = find(device)
    return f"/{'GPU' if found.kind == 'cuda' else found.kind.upper()}:{found.number}"

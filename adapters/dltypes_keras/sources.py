"""A Keras model as the source of a conversion, traced on the TensorFlow backend."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dltypes.core.dtype_names import TENSORFLOW_CODES
from dltypes.core.ports import Port, Ports, leaves, map_specs, nest, ports_of
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.errors import FileError, RunError, UsageError, failing_as
from dltypes.formats.keras.screen import screen
from dltypes.protocols import Array, Tracing

# Keras picks its backend when it is imported, so that waits until the backend is chosen.
if TYPE_CHECKING:
    from dltypes_tensorflow.to_onnx import FunctionSource

__all__ = ["open_file", "open_live", "open_provable", "to_numpy"]


def to_numpy(value: Any) -> Array:
    # `np.asarray` alone fails on a bfloat16 tensor of rank 0.
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


@contextmanager
def open_file(path: Path, trust: bool, tracing: Tracing) -> Iterator[FunctionSource]:
    if not trust:
        screen(path)
    # The process is a worker, and a file belongs to no backend.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras

    hint = "if it has classes of your own, load it yourself and pass the model to convert_model"
    with failing_as(FileError, f"{path.name}: Keras cannot load it", hint):
        model = keras.saving.load_model(path, compile=False, safe_mode=not trust)
    with open_live(model, Tracing(name=tracing.name)) as source:
        yield source


@contextmanager
def open_live(model: Any, tracing: Tracing) -> Iterator[FunctionSource]:
    import keras

    if not isinstance(model, keras.Layer):
        raise UsageError(f"a {type(model).__name__} is not a model", "pass a keras.Model")
    if (backend := keras.backend.backend()) != "tensorflow":
        raise UsageError(
            f"Keras runs on {backend} here, and a live model converts only from tensorflow",
            "save it with model.save('model.keras') and convert that file, which works anywhere",
        )
    if tracing.name is not None:
        raise UsageError(f"no signature `{tracing.name}`", "a Keras model has one, with no name")
    yield _traced(model, tracing)


def open_provable(
    model: Any, signature: Signature, trust: bool
) -> AbstractContextManager[FunctionSource]:
    tracing = Tracing()
    return (
        open_file(model, trust, tracing) if isinstance(model, Path) else open_live(model, tracing)
    )


def _traced(model: Any, tracing: Tracing) -> FunctionSource:
    import tensorflow as tf

    from dltypes_keras.models import signatures
    from dltypes_tensorflow.to_onnx import FunctionSource, quietly

    if not model.built:  # Tracing would give it random weights.
        raise UsageError("the model is not built", "call it once, or load its weights")
    (stated,) = signatures(model, tracing) or [Signature(format="keras")]
    inputs = stated.inputs if stated.inputs.known else _given_inputs(tracing)
    inputs = map_specs(inputs, lambda port: replace(port.spec, optional=False))
    graph = getattr(model, "_functional", None) or model
    paths = [path for path, _ in leaves(graph.input)] if stated.inputs.known else _paths(inputs)
    found: list[Any] = []

    def call(*tensors: Any) -> list[Any]:
        nested = nest((("x", *path), x) for path, x in zip(paths, tensors, strict=True))["x"]
        found[:] = [model(nested, training=False)]
        return [x for _, x in leaves(found[0])]

    specs = [
        tf.TensorSpec(
            None if s.rank is None else [d if isinstance(d, int) else None for d in s.shape or ()],
            s.dtype and s.dtype.to("tensorflow"),
        )
        for s in inputs.values()
    ]
    hint = "check that the model runs inside a tf.function with these inputs"
    with failing_as(RunError, "TensorFlow cannot trace the model", hint), quietly():
        function = tf.function(call).get_concrete_function(*specs)
    outputs = ports_of(found[0], "output", _spec_of)
    if stated.outputs.known:
        traced = {path: _spec_of(x) for path, x in leaves(found[0])}
        in_order = [path for path, _ in leaves(graph.output)]
        if list(traced) != in_order:  # Keras may return a dict in another order, or unwrap a list.
            outputs = _renamed(stated.outputs, in_order, traced)
        else:
            pairs = zip(stated.outputs.entries, traced.values(), strict=True)
            outputs = Ports(replace(port, spec=spec) for port, spec in pairs)
    return FunctionSource(function, replace(stated, inputs=inputs, outputs=outputs, notes=()))


def _renamed(stated: Ports, paths: list[Any], traced: dict[Any, TensorSpec]) -> Ports:
    by_path = dict(zip(paths, stated.entries, strict=True))
    return Ports(
        replace(by_path.get(path, own), spec=spec)
        for own, (path, spec) in zip(stated.entries, traced.items(), strict=True)
    )


def _spec_of(x: Any) -> TensorSpec:
    import tensorflow as tf

    x = tf.TensorSpec(x.shape, tf.as_dtype(x.dtype))
    dims = None if x.shape.rank is None else x.shape.as_list()
    return tensor_spec(TENSORFLOW_CODES[x.dtype.as_datatype_enum], dims)


def _given_inputs(tracing: Tracing) -> Ports:
    """A subclassed model has no inputs of its own."""
    if tracing.declared is not None:
        return tracing.declared.inputs
    if tracing.examples is not None:
        return ports_of(tracing.examples, "input", _spec_of)
    raise UsageError(
        "this subclassed Keras model has no inputs of its own",
        "pass the live model to convert_model with `inputs=`, or export a SavedModel",
    )


def _paths(inputs: Ports) -> list[Any]:
    """Where each input is in the model's one argument: alone, in a list, or in a dict."""

    def path(index: int, port: Port) -> Any:
        return port.path if port.named else (index,)

    return [()] if len(inputs) == 1 else [path(*pair) for pair in enumerate(inputs.entries)]

"""A SavedModel or a `tf.function` as the source of a conversion."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from dltypes import formats
from dltypes.core.ports import Ports, leaves
from dltypes.core.signature import Signature
from dltypes.errors import FileError, UsageError, failing_as, listing
from dltypes.files import read_signatures
from dltypes.files.detect import identify
from dltypes.formats.tensorflow.screen import screen
from dltypes.protocols import Tracing
from dltypes_tensorflow import models
from dltypes_tensorflow.tensors import to_numpy
from dltypes_tensorflow.to_onnx import FunctionSource, quietly

__all__ = ["open_file", "open_live", "open_provable", "to_numpy"]


@contextmanager
def open_file(path: Path, trust: bool, tracing: Tracing) -> Iterator[FunctionSource]:
    stored = _chosen(read_signatures(path), tracing.name)
    if stored.name is None:
        raise UsageError(f"{path.name}: it has no signature", "save it with `signatures=`")
    if not trust:
        screen(path)
    hint = "if it has a custom op, load it yourself and pass the object to convert_model"
    with failing_as(FileError, f"{path.name}: TensorFlow cannot load it", hint), quietly():
        loaded = tf.saved_model.load(str(identify(path)[1]))
    yield _source(loaded.signatures[stored.name], stored)


@contextmanager
def open_live(model: Any, tracing: Tracing) -> Iterator[FunctionSource]:
    with quietly():
        functions = _functions(model, tracing)
    signature = _chosen(
        [models.function_signature(f, name) for name, f in functions.items()], tracing.name
    )
    function = functions[signature.name]
    examples = [leaf for _, leaf in leaves(tracing.examples) if hasattr(leaf, "__array__")]
    is_whole = len(examples) == len(signature.inputs)
    names = list(signature.inputs)
    if isinstance(tracing.examples, dict):
        names = [".".join(map(str, path)) for path, _ in leaves(tracing.examples)]
    samples = dict(zip(names, map(to_numpy, examples), strict=False))
    yield _source(
        function, signature, samples if is_whole and {*names} == {*signature.inputs} else {}
    )


def open_provable(
    model: Any, signature: Signature, trust: bool
) -> AbstractContextManager[FunctionSource]:
    tracing = Tracing(name=signature.name)
    return (
        open_file(model, trust, tracing) if isinstance(model, Path) else open_live(model, tracing)
    )


def _functions(model: Any, tracing: Tracing) -> dict[str | None, Any]:
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return {None: model}
    if served := getattr(model, "signatures", None):
        return dict(served)
    if hasattr(model, "get_concrete_function"):
        return {None: models.trace(model, tracing)}
    if callable(model):
        call = model.__call__
        is_traced = hasattr(call, "get_concrete_function")
        return {None: models.trace(call if is_traced else tf.function(call), tracing)}
    raise UsageError(
        f"a {type(model).__name__} cannot be called and has no signatures",
        "pass one of its tf.functions",
    )


def _chosen(signatures: list[Signature], name: str | None) -> Signature:
    signatures = formats.ranked(signatures)
    if name is None and not formats.has_default(signatures):
        message = f"it has the signatures {listing(signatures[0].available)}, and no default one"
        raise UsageError(message, "pick one with --signature (signature=)")
    return formats.pick(signatures, name)


def _source(function: Any, wanted: Signature, samples: Any = None) -> FunctionSource:
    """Wrap the function, so that it takes and returns flat tensors in the wanted order."""
    structure = function.structured_input_signature
    flat = tf.nest.flatten([structure, function.structured_outputs])
    kinds = (tf.SparseTensorSpec, tf.RaggedTensorSpec, tf.SparseTensor, tf.RaggedTensor)
    if any(isinstance(leaf, (*kinds, tf.OptionalSpec)) for leaf in flat):
        raise UsageError(
            "the model takes or returns a sparse, ragged or optional tensor",
            "wrap it in a tf.function whose inputs and outputs are dense",
        )
    own = models.function_signature(function)
    specs = [leaf for _, leaf in leaves(structure) if isinstance(leaf, tf.TensorSpec)]
    by_name = dict(zip(own.inputs, specs, strict=True))

    def call(*tensors: Any) -> list[Any]:
        given = dict(zip(wanted.inputs, tensors, strict=True))
        args, kwargs = _filled(structure, (given[name] for name in own.inputs))
        results = [x for _, x in leaves(function(*args, **kwargs)) if tf.is_tensor(x)]
        return [dict(zip(own.outputs, results, strict=True))[name] for name in wanted.outputs]

    with quietly():
        inputs = [tf.TensorSpec(by_name[name].shape, by_name[name].dtype) for name in wanted.inputs]
        wrapped = tf.function(call, autograph=False).get_concrete_function(*inputs)
    # An input with a default value is an ordinary one in the result.
    ports = (replace(p, spec=replace(p.spec, optional=False)) for p in wanted.inputs.entries)
    signature = replace(wanted, inputs=Ports(ports, ordered=wanted.inputs.ordered))
    return FunctionSource(wrapped, signature, samples)


def _filled(tree: Any, tensors: Iterator[Any]) -> Any:
    """With a tensor for each spec. `tf.nest` would visit a dict's keys in another order."""
    if isinstance(tree, dict):
        return {key: _filled(child, tensors) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        children = [_filled(child, tensors) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return next(tensors) if isinstance(tree, tf.TensorSpec) else tree

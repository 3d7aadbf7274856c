"""Reports `keras.ops` and Keras's layers to the audit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import keras
import numpy as np

from dltypes.core.dtype_names import parse_dtype
from dltypes.promotion.calls import arguments, array_api_call, code_of, noting_defaults
from dltypes.promotion.ops import OPS
from dltypes.protocols import Array
from dltypes.protocols.audit import Call, Hook, Observer
from dltypes_keras.defaults import READERS
from dltypes_keras.probe import LOGICAL, NAMES

PACKAGES = ("keras",)
PLUMBING = ("keras.src.utils.traceback_utils",)

_SYNONYMS = {"concatenate": "concat", "stack": "concat", "cumsum": "cumulative_sum", "cast": "cast"}
_LAYERS = {
    "linear": "Dense EinsumDense",
    "conv": "Conv1D Conv2D Conv3D Conv1DTranspose Conv2DTranspose Conv3DTranspose",
    "embedding": "Embedding",
    "attention": "Attention MultiHeadAttention",
    "layer_norm": "LayerNormalization",
    "batch_norm": "BatchNormalization",
    "softmax": "Softmax",
    "max_pool": "MaxPooling1D MaxPooling2D MaxPooling3D",
}
_BY_CLASS = {
    getattr(keras.layers, name): op for op, names in _LAYERS.items() for name in names.split()
}


def as_received(fn: Any, arguments: Any) -> Any:
    return arguments


def values(x: Any, result: Any) -> Array | None:
    return np.asarray(x.numpy()) if isinstance(x, keras.Variable) else None


@contextmanager
def reporting_to(observer: Observer) -> Iterator[Mapping[CodeType, Hook]]:
    ops = {NAMES.get(op, op): op for op in OPS if OPS[op] != "layer"} | _SYNONYMS
    ops |= {name: op for op, name in LOGICAL.items()}
    hooks: dict[CodeType, Hook] = {
        code_of(getattr(keras.ops, name)): partial(_function, op)
        for name, op in ops.items()
        if hasattr(keras.ops, name)
    }
    hooks[code_of(keras.layers.Layer.__call__)] = _layer
    yield noting_defaults(hooks, observer, "keras", READERS)


def _function(op: str, frame: FrameType) -> Call | None:
    given = arguments(frame)
    return None if _is_building(given) else array_api_call("keras", op, given, frame.f_locals)


def _is_building(given: list[Any]) -> bool:
    """A model is being put together, and nothing is computed."""
    return any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(given))


def _layer(frame: FrameType) -> Call | None:
    layer, *given = arguments(frame)
    op = _BY_CLASS.get(type(layer))
    if op is None or _is_building(given):
        return None
    is_mixed = layer.compute_dtype != layer.variable_dtype
    inputs = [] if op == "embedding" else keras.tree.flatten(given)
    return Call(
        "keras",
        op,
        _WithWeights(inputs, layer),
        mixed=parse_dtype(layer.compute_dtype) if is_mixed else None,
        label=layer.name,
    )


class _WithWeights(list[Any]):
    """A layer that is called for the first time has no weights until it returns."""

    def __init__(self, inputs: list[Any], layer: Any) -> None:
        super().__init__(inputs)
        self._layer = layer

    def __iter__(self) -> Iterator[Any]:
        yield from super().__iter__()
        yield from self._layer.weights

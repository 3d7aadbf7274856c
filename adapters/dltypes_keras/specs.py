"""Specs to and from `keras.Input`."""

from __future__ import annotations

from typing import Any

import keras

from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.core.translate import (
    check_extras,
    nested_without_limits,
    one_dtype,
    ranked_dims,
    without_symbols,
)

_TARGET = "keras.Input"


def spec_to_native(spec: TensorSpec, name: str | None, mode: str) -> Any:
    check_extras(spec, _TARGET, supported=["optional"])
    dtype = one_dtype(spec, _TARGET).to("keras")
    shape = tuple(without_symbols(ranked_dims(spec, _TARGET), _TARGET))
    name = name and name.replace("/", "_")  # Keras keeps the slash for paths.
    return keras.Input(batch_shape=shape, dtype=dtype, name=name, optional=spec.optional)


def inputs_to_native(signature: Signature, mode: str) -> Any:
    return nested_without_limits(signature, _TARGET, lambda s, name: spec_to_native(s, name, mode))

"""Specs to and from `tf.TensorSpec`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.core.translate import (
    check_extras,
    dims_or_unranked,
    nested_without_limits,
    one_dtype,
    without_symbols,
)

_TARGET = "tf.TensorSpec"


def spec_to_native(spec: TensorSpec, name: str | None, mode: str) -> Any:
    check_extras(spec, _TARGET, supported=["optional"])
    dtype, dims = one_dtype(spec, _TARGET).to("tensorflow"), dims_or_unranked(spec, _TARGET)
    native = tf.TensorSpec(None if dims is None else without_symbols(dims, _TARGET), dtype, name)
    return tf.OptionalSpec(native) if spec.optional else native


def inputs_to_native(signature: Signature, mode: str) -> Any:
    return nested_without_limits(signature, _TARGET, lambda s, name: spec_to_native(s, name, mode))

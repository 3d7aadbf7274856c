from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.errors import warn_lost
from dltypes.protocols import Array
from dltypes_tensorflow.dtypes import from_native


def spec_of(value: Any) -> TensorSpec | None:
    if isinstance(value, tf.OptionalSpec):
        element = spec_of(value._element_spec)
        return element and replace(element, optional=True)
    if isinstance(value, tf.RaggedTensorSpec | tf.SparseTensorSpec):
        warn_lost("that a tensor is ragged or sparse; it has the dense shape", "a dltypes spec")
    shape = getattr(value, "shape", None)
    if not isinstance(shape, tf.TensorShape):
        return None
    return tensor_spec(from_native(value.dtype), None if shape.rank is None else shape.as_list())


def to_numpy(value: Any) -> Array:
    """`np.asarray` alone fails on a bfloat16 tensor of rank 0."""
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def devices() -> list[str]:
    return [d.name.removeprefix("/physical_device:") for d in tf.config.list_physical_devices()]


@contextmanager
def without_tf32(on_gpu: bool) -> Iterator[None]:
    """By default a GPU rounds float32 operands to 10 bits, which no comparison would survive."""
    switches = tf.config.experimental
    is_switched = on_gpu and switches.tensor_float_32_execution_enabled()
    try:
        if is_switched:
            switches.enable_tensor_float_32_execution(False)
        yield
    finally:
        if is_switched:
            switches.enable_tensor_float_32_execution(True)

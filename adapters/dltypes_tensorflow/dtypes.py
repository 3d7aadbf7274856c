from __future__ import annotations

from typing import Any

import tensorflow as tf

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import TENSORFLOW_CODES, code_of, from_code, too_old


def to_native(dtype: DType) -> Any:
    try:
        return tf.as_dtype(code_of(dtype, TENSORFLOW_CODES, "tensorflow"))
    except TypeError:
        raise too_old("tensorflow", dtype) from None


def from_native(value: Any) -> DType | None:
    if not isinstance(value, tf.DType):
        return None
    return from_code(value.base_dtype.as_datatype_enum, TENSORFLOW_CODES, "TensorFlow")

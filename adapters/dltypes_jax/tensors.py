from __future__ import annotations

from typing import Any

import jax

from dltypes.core.dtype_names import from_array_dtype
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.formats.jax.export import read_dim


def spec_of(value: Any) -> TensorSpec | None:
    if isinstance(value, type) or not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return None
    shape = [dim if isinstance(dim, int) else read_dim(str(dim)) for dim in value.shape]
    return tensor_spec(from_array_dtype(value.dtype), shape)


def devices() -> list[str]:
    found = dict.fromkeys([*jax.devices("cpu"), *jax.devices()])
    return [str(d) if d.platform == "cpu" else f"{d} ({d.device_kind})" for d in found]

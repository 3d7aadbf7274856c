from __future__ import annotations

from typing import Any

import numpy as np
import sympy
import torch

from dltypes.core.dtype_names import from_array_dtype, parse_dtype
from dltypes.core.spec import Quantization, TensorSpec, tensor_spec
from dltypes.protocols import Array
from dltypes.symbolic.dim import Dim
from dltypes.symbolic.expression import parse_exported_dim


def spec_of(value: Any) -> TensorSpec | None:
    if not isinstance(value, torch.Tensor):
        return None
    dtype = parse_dtype(str(value.dtype))
    if torch.nn.parameter.is_lazy(value):
        return tensor_spec(dtype, None)
    if value.is_nested and value.layout == torch.strided:
        return tensor_spec(dtype, [value.size(0), *[None] * (value.dim() - 1)])
    shape = [read_size(size) for size in value.shape]
    if dtype.element and dtype.lanes > 1 and shape and shape[-1] is not None:
        dtype, shape = dtype.element, [*shape[:-1], shape[-1] * dtype.lanes]
    return tensor_spec(dtype, shape, quantization=_quantization(value))


def view_of(tensor: Any) -> object:
    """Equal for two tensors that are the same view of the same memory."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or not tensor.data_ptr():
        return id(tensor)
    return tensor.data_ptr(), spec_of(tensor), tensor.stride(), tensor.is_conj(), tensor.is_neg()


def read_size(size: Any) -> Dim | None:
    if not isinstance(size, torch.SymInt):
        return int(size)
    return None if size.node.is_nested_int() else parse_exported_dim(sympy.srepr(size.node.expr))


def _quantization(tensor: Any) -> Quantization | None:
    if not tensor.is_quantized:
        return None
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return Quantization((tensor.q_scale(),), (tensor.q_zero_point(),))
    return Quantization(
        tuple(tensor.q_per_channel_scales().tolist()),
        tuple(tensor.q_per_channel_zero_points().tolist()),
        tensor.q_per_channel_axis(),
    )


def devices() -> list[str]:
    gpus = [f"cuda:{i} ({torch.cuda.get_device_name(i)})" for i in range(torch.cuda.device_count())]
    return ["cpu", *gpus, *(["mps"] if torch.backends.mps.is_available() else [])]


def to_numpy(value: Any) -> Array:
    """A copy of a tensor or a number. It goes by bytes, since NumPy lacks bfloat16 and float8.

    The view that `exchange` takes would leave the caller's tensor unable to be resized.
    """
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    flat = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
    array: Array = flat.view(torch.uint8).numpy().view(parse_dtype(str(value.dtype)).to("numpy"))
    return array.reshape(tuple(value.shape))


def from_numpy(array: Array, device: Any) -> Any:
    """A copy, so that a model that writes to its input harms nothing."""
    tensor = torch.empty(array.shape, dtype=from_array_dtype(array.dtype).to("torch"), device="cpu")
    in_order = array if array.dtype.isnative else array.byteswap()
    tensor.reshape(-1).view(torch.uint8).numpy()[:] = in_order.flatten().view(np.uint8)
    return tensor.to(device)

"""A TensorProto's values. Before 1.19, `onnx.numpy_helper` gives other types for ml_dtypes' own."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from dltypes.protocols import Array


def to_array(tensor: onnx.TensorProto, folder: str = "") -> Array:
    if _is_numpys_own(tensor.data_type):
        return onnx.numpy_helper.to_array(tensor, folder)
    return np.array(ir.serde.deserialize_tensor(tensor, folder).numpy())


def from_array(array: Array, name: str) -> onnx.TensorProto:
    if _is_numpys_own(element_type(array)):
        return onnx.numpy_helper.from_array(np.array(array), name)
    return ir.serde.serialize_tensor(ir.Tensor(np.array(array), name=name))


def element_type(array: Array) -> int:
    if array.dtype.kind in "OU":
        return int(ir.DataType.STRING)
    return int(ir.DataType.from_numpy(np.dtype(array.dtype.type)))


def _is_numpys_own(code: int) -> bool:
    return code < int(ir.DataType.BFLOAT16)

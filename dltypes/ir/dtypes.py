"""Read and set the dtypes of `onnx_ir` values."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import cache

import onnx_ir as ir

from dltypes.core.dtype import DTYPES, HALVES, DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.ir.nodes import values_of

FLOAT32, FLOAT64 = DTYPES["float32"], DTYPES["float64"]
FLOATS = (*HALVES, FLOAT32, FLOAT64)


@cache
def data_type(dtype: DType) -> ir.DataType:
    return ir.DataType(dtype.to("onnx"))


def dtype_of(value: ir.Value | None) -> DType | None:
    """Return a tensor's dtype, if it is known. A sequence or an optional has none."""
    kind = value.type if value else None
    return ONNX_CODES.get(kind.dtype) if isinstance(kind, ir.TensorType) else None


def set_dtype(value: ir.Value, dtype: DType) -> None:
    """Give the value a new type object, since clones share the old one."""
    kind, value.type = value.type, None
    if kind and (kind.denotation or not isinstance(kind, ir.TensorType)):
        value.type = copy.deepcopy(kind)
    value.dtype = data_type(dtype)


def dtypes_of(model: ir.Model) -> dict[str, DType]:
    values = values_of(model.graph).items()
    return {name: dtype for name, value in values if (dtype := dtype_of(value))}


def is_float(value: ir.Value | None) -> bool:
    return dtype_of(value) in FLOATS


def floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value and is_float(value)]

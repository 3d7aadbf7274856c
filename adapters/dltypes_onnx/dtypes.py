from __future__ import annotations

from typing import Any

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES, SPELLINGS, code_of, from_code

# As ONNX's schemas and ONNX Runtime's kernels write a type: `tensor(float)`.
CODES_BY_TEXT = {
    f"tensor({SPELLINGS['onnx'][dtype].partition('.')[2].lower()})": code
    for code, dtype in ONNX_CODES.items()
}


def to_native(dtype: DType) -> Any:
    return code_of(dtype, ONNX_CODES, "onnx")


def from_native(value: Any) -> DType | None:
    # Only `onnx_ir.DataType` comes here: a `TensorProto` code is a bare int, which has no owner.
    return from_code(value, ONNX_CODES, "ONNX") if isinstance(value, int) else None

"""Dtypes and specs from whatever stands for one: text, a framework's own type, or a tensor."""

from __future__ import annotations

from typing import Any

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES, TENSORFLOW_CODES, from_code, parse_dtype
from dltypes.core.parse import parse_spec
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.errors import SpecError
from dltypes.protocols import registry

_CODES = {"onnx": ONNX_CODES, "tensorflow": TENSORFLOW_CODES}


def dtype(x: Any, framework: str | None = None) -> DType:
    """The dtype that a name, any framework's dtype, a spec or a tensor stands for.

    `framework` settles what differs between them: `float`, `int`, and integer codes.
    """
    if isinstance(x, DType):
        return x
    if isinstance(x, str):
        return parse_dtype(x, framework)
    if any(x is builtin for builtin in (bool, int, float, complex, str)):
        # Unlike `torch.int` and `torch.float`, Python's types are as wide in torch as in NumPy.
        return parse_dtype(x.__name__, "numpy" if framework == "torch" else framework)
    for owner in registry.owners(x, "dtypes"):
        if found := registry.adapter(owner).dtypes().from_native(x):
            return found
    if isinstance(x, int) and not isinstance(x, bool):
        return _from_integer(x, framework)
    described = x if isinstance(x, TensorSpec) else _native_spec(x)
    if described is None or described.dtype is None:
        shown = f"`{described}`" if described else f"a {type(x).__name__}"
        raise SpecError(f"{shown} does not have one dtype", "pass a name, a dtype or a tensor")
    return described.dtype


def spec_of(tensor: Any) -> TensorSpec:
    """The spec of any framework's tensor. Its values are not read."""
    found = tensor if isinstance(tensor, TensorSpec) else _native_spec(tensor)
    if found is None:
        raise SpecError(
            f"a {type(tensor).__name__} is not a tensor or a spec",
            "pass one from NumPy, torch, JAX, TensorFlow, Keras or ONNX",
        )
    return found


def is_tensor(value: Any) -> bool:
    return _native_spec(value) is not None


def _native_spec(value: Any) -> TensorSpec | None:
    found = (
        registry.adapter(owner).tensors().spec_of(value)
        for owner in registry.owners(value, "tensors")
    )
    return next(filter(None, found), None)


def _from_integer(code: int, framework: str | None) -> DType:
    if framework in _CODES:
        return from_code(code, _CODES[framework], framework)
    readings = [f"{codes[code]} in {name}" for name, codes in _CODES.items() if code in codes]
    raise SpecError(
        f"the bare number {code} is ambiguous" + (f": {', '.join(readings)}" if readings else ""),
        'pass framework="onnx" or framework="tensorflow"',
    )


def as_spec(text: Any, framework: str | None = None) -> TensorSpec:
    """A spec from text, a dtype, a tensor or a framework's own kind of spec."""
    if isinstance(text, str):
        return parse_spec(text, framework)
    return tensor_spec(text, None) if isinstance(text, DType) else spec_of(text)

"""An operand from whatever a caller writes for one."""

from __future__ import annotations

import ast
import re
from dataclasses import replace
from typing import Any

from dltypes.casting.rules import is_number
from dltypes.core.spec import TensorSpec
from dltypes.errors import SpecError, excerpt
from dltypes.exchange import specs
from dltypes.promotion.operands import Number, Operand, number


def read_operand(value: Any) -> Operand:
    if isinstance(value, str):
        return _parsed(value.strip())
    if found := of_value(value):
        return found
    if isinstance(value, TensorSpec):
        return Operand(specs.dtype(value), "0-d" if value.shape == () else "tensor")
    return Operand(specs.dtype(value))


def of_value(value: Any) -> Operand | None:
    """Of a tensor or a scalar."""
    if isinstance(value, type | TensorSpec):
        return None
    if any(cls.__module__ == "numpy" and cls.__name__ == "generic" for cls in type(value).__mro__):
        item = value.item()
        if not isinstance(item, Number):
            return None
        return Operand(specs.dtype(value), "numpy", value=item)
    if isinstance(value, Number):
        return number(value)
    if not specs.is_tensor(value):
        return None
    spec = specs.spec_of(value)
    form: Any = "0-d" if spec.shape == () else "tensor"
    return Operand(specs.dtype(spec), form, getattr(value, "weak_type", False) is True)


def _parsed(text: str) -> Operand:
    if (value := _literal(text)) is not None:
        return number(value)
    if scalar := re.fullmatch(r"((?:np|numpy)\.\w+)\((.*)\)", text):
        value = _literal(scalar[2] or "2")
        if value is None:
            raise SpecError(f"`{excerpt(scalar[2])}` is not a number", "write np.float32(0.5)")
        dtype = specs.dtype(scalar[1])
        if not is_number(dtype):
            raise SpecError(f"`{excerpt(text)}` is not a number", "write np.float32(0.5)")
        import numpy as np

        try:
            with np.errstate(over="raise"):
                return Operand(dtype, "numpy", value=dtype.to("numpy").type(value).item())
        except (ArithmeticError, TypeError, ValueError):
            raise SpecError(f"{value} is not a value of {dtype}") from None
    if not text.startswith("weak-"):
        return read_operand(specs.as_spec(text))
    operand = read_operand(specs.as_spec(text.removeprefix("weak-")))
    if operand.dtype.name not in "int32 int64 float32 float64 complex64 complex128".split():
        raise SpecError(f"JAX has no weak {operand.dtype}", "write weak-int32 or weak-float32")
    return replace(operand, weak=True)


def _literal(text: str) -> Number | None:
    if text.lstrip("+-") in ("inf", "nan"):
        return float(text)
    try:
        value = ast.literal_eval(text) if len(text) < 100 else None
    except (SyntaxError, ValueError, TypeError):
        return None
    return value if isinstance(value, Number) else None

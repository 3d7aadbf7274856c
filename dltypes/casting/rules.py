"""What the casting modes allow, as far as the two dtypes alone decide it."""

from __future__ import annotations

import math
import sys
from typing import Literal, TypeAlias, get_args

from dltypes.core.dtype import DTYPES, DType, FloatLayout

Casting: TypeAlias = Literal["exact", "checked", "saturate", "native"]
MODES: tuple[Casting, ...] = get_args(Casting)

BFLOAT16, FLOAT32, FLOAT64 = DTYPES["bfloat16"], DTYPES["float32"], DTYPES["float64"]
FLOAT4, STRING, OBJECT = DTYPES["float4_e2m1fn"], DTYPES["string"], DTYPES["object"]


def is_number(dtype: DType) -> bool:
    return dtype.kind in ("bool", "integer", "floating", "complex")


def named(names: str) -> frozenset[DType]:
    return frozenset(DTYPES[name] for name in names.split())


def scalar_of(dtype: DType) -> DType:
    """The dtype itself, or that of a complex number's parts."""
    return dtype.element or dtype


def complex_of_parts(part: DType) -> DType:
    return next(d for d in DTYPES.values() if d.kind == "complex" and d.element is part)


def signed_integer(dtype: DType) -> DType:
    """The signed integer type of the same width."""
    return DTYPES[f"int{dtype.bits}"]


def layout_of(dtype: DType) -> FloatLayout:
    assert dtype.layout is not None
    return dtype.layout


def largest(dtype: DType) -> float:
    return math.ldexp(*layout_of(dtype).largest)


def integer_range(dtype: DType) -> tuple[int, int]:
    return int(dtype.min or 0), int(dtype.max or 0)


def nan_code(dtype: DType) -> int:
    """The bits of the one NaN that casts give; those of zero in a type with no NaN."""
    layout = layout_of(dtype)
    sign_bit = 1 << layout.exponent_bits + layout.mantissa_bits
    if layout.nan == "ieee":
        return sign_bit - (1 << layout.mantissa_bits - 1)
    return {"all-ones": sign_bit - 1, "negative-zero": sign_bit, "none": 0}[layout.nan]


def meets_subnormals(source: DType, target: DType) -> bool:
    """Whether the hardware's casts between the two take or give subnormals that matter."""
    wide = BFLOAT16, FLOAT32, FLOAT64
    return FLOAT64 in (source, target) and source in wide and target in wide


def thread_flushes() -> bool:
    """A library, or `torch.set_flush_denormal`, can switch subnormals off."""
    return sys.float_info.min / 2 == 0


def is_always_allowed(source: DType, target: DType, casting: Casting) -> bool:
    """Whether the mode lets every value of `source` through."""
    if casting in ("saturate", "native") or target.holds(source):
        return True
    if casting == "exact" or (source.kind == "complex" and target.kind != "complex"):
        return False
    narrow, wide = scalar_of(source), scalar_of(target)
    if wide.layout is None or wide.has_nan < narrow.has_nan or wide.has_inf < narrow.has_inf:
        return False
    return (wide.min or 0) <= (narrow.min or 0) and (narrow.max or 0) <= (wide.max or 0)

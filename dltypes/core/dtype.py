"""Every dtype of every supported framework, described by its bit layout."""

from __future__ import annotations

import math
import operator
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from dltypes.core import bridge
from dltypes.errors import SpecError

if TYPE_CHECKING:
    from decimal import Decimal

Kind = Literal["bool", "integer", "floating", "complex", "quantized", "string", "opaque"]

# Where a float format keeps its NaN: in a reserved top exponent with the infinities, in the one
# pattern of all ones, in the place of negative zero, or nowhere.
NanEncoding = Literal["ieee", "all-ones", "negative-zero", "none"]


@dataclass(frozen=True)
class FloatLayout:
    exponent_bits: int
    mantissa_bits: int
    bias: int
    nan: NanEncoding = "ieee"

    @property
    def has_zero(self) -> bool:
        # With no mantissa there are no subnormals, and exponent 0 is an ordinary power of two.
        return self.mantissa_bits > 0

    @property
    def min_exponent(self) -> int:
        return int(self.has_zero) - self.bias

    @property
    def subnormal_exponent(self) -> int:
        return self.min_exponent - self.mantissa_bits

    @property
    def largest_code(self) -> int:
        """The bits of the largest finite value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "all-ones": 1}.get(self.nan, 0)
        return (1 << self.exponent_bits + self.mantissa_bits) - 1 - reserved

    @property
    def largest(self) -> tuple[int, int]:
        """The largest finite value, as `significand * 2**exponent`."""
        exponent, mantissa = divmod(self.largest_code, 1 << self.mantissa_bits)
        return (1 << self.mantissa_bits) + mantissa, exponent - self.bias - self.mantissa_bits


def _scaled(significand: int, exponent: int) -> float | Decimal:
    if -1074 <= exponent <= 1024 - significand.bit_length():
        return math.ldexp(significand, exponent)
    from decimal import Decimal  # Only float128 lies outside a Python float.

    return significand * Decimal(2) ** exponent


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance for each, so `is` compares them.

    A complex, quantized or packed type reports the range and precision of its `element`.
    """

    name: str
    kind: Kind
    bits: int | None
    signed: bool = False
    layout: FloatLayout | None = None
    element: DType | None = None
    lanes: int = 1

    @property
    def max(self) -> int | float | Decimal | None:
        """The largest finite value."""
        if self.element:
            return self.element.max
        if self.layout:
            return _scaled(*self.layout.largest)
        if self.kind == "integer" and self.bits:
            return (1 << self.bits - self.signed) - 1
        return 1 if self.kind == "bool" else None

    @property
    def min(self) -> int | float | Decimal | None:
        """The lowest finite value."""
        if self.element:
            return self.element.min
        largest = self.max
        if largest is None:
            return None
        if self.signed:
            return -largest if self.layout else -largest - 1
        if self.layout:
            return 0.0 if self.layout.has_zero else self.smallest_normal
        return 0

    @property
    def eps(self) -> float | None:
        """The gap between 1 and the next larger value, for a float type."""
        layout = self._float_layout
        return 2.0**-layout.mantissa_bits if layout else None

    @property
    def smallest_normal(self) -> float | Decimal | None:
        layout = self._float_layout
        return _scaled(1, layout.min_exponent) if layout else None

    @property
    def smallest_subnormal(self) -> float | Decimal | None:
        layout = self._float_layout
        return _scaled(1, layout.subnormal_exponent) if layout else None

    @property
    def has_inf(self) -> bool:
        return self._float_layout is not None and self._float_layout.nan == "ieee"

    @property
    def has_nan(self) -> bool:
        return self._float_layout is not None and self._float_layout.nan != "none"

    @property
    def _float_layout(self) -> FloatLayout | None:
        return (self.element or self).layout

    def nbytes(self, shape: Iterable[int], *, packed: bool = True) -> int:
        """The bytes that a tensor of this shape takes.

        Types under 8 bits are packed, as in ONNX and safetensors. With `packed=False` each
        element takes a whole byte, as in NumPy and torch.
        """
        if self.bits is None:
            raise SpecError(f"{self} has no fixed size, so its bytes depend on the values")
        try:
            sizes = [operator.index(size) for size in shape]
        except TypeError:
            raise SpecError(f"nbytes needs a shape of integers, not {shape!r}") from None
        if any(size < 0 for size in sizes):
            raise SpecError(f"nbytes needs sizes of 0 or more, not {sizes}")
        bits = self.bits if packed else max(self.bits, 8)
        return (math.prod(sizes) * bits + 7) // 8

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` is also a value of this type."""
        if self is other:
            return True
        if self.kind == "quantized" or self.lanes > 1:
            return False
        if other.kind == "complex" and self.kind != "complex":
            return False
        return _holds_scalars(self.element or self, other.element or other)

    def to(self, framework: str) -> Any:
        """This dtype as the framework's own object, or an error that names the nearest one."""
        return bridge.native_dtype(self, framework)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"dltypes.dtype({self.name!r})"

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        return _interned, (self.name,)


def _holds_scalars(wide: DType, narrow: DType) -> bool:
    if wide.min is None or wide.max is None or narrow.min is None or narrow.max is None:
        return False
    if not (wide.min <= narrow.min and narrow.max <= wide.max):
        return False
    if wide.layout is None:
        return narrow.layout is None
    if narrow.layout is None:
        return narrow.max <= 2 << wide.layout.mantissa_bits
    return (
        wide.layout.mantissa_bits >= narrow.layout.mantissa_bits
        and wide.layout.subnormal_exponent <= narrow.layout.subnormal_exponent
        and wide.has_inf >= narrow.has_inf
        and wide.has_nan >= narrow.has_nan
        and _has_negative_zero(wide) >= _has_negative_zero(narrow)
    )


def _has_negative_zero(dtype: DType) -> bool:
    return dtype.signed and dtype.layout is not None and dtype.layout.nan != "negative-zero"


def _interned(name: str) -> DType:
    return DTYPES[name]


# NumPy's float128 is the C long double: 80-bit extended precision on x86, quadruple elsewhere.
_LONG_DOUBLE_MANTISSA = 63 if platform.machine().lower() in ("x86_64", "amd64") else 112

_FLOATS = {
    "float4_e2m1fn": (4, FloatLayout(2, 1, 1, "none")),
    "float6_e2m3fn": (6, FloatLayout(2, 3, 1, "none")),
    "float6_e3m2fn": (6, FloatLayout(3, 2, 3, "none")),
    "float8_e4m3fn": (8, FloatLayout(4, 3, 7, "all-ones")),
    "float8_e5m2": (8, FloatLayout(5, 2, 15)),
    "float8_e3m4": (8, FloatLayout(3, 4, 3)),
    "float8_e4m3": (8, FloatLayout(4, 3, 7)),
    "float8_e4m3fnuz": (8, FloatLayout(4, 3, 8, "negative-zero")),
    "float8_e4m3b11fnuz": (8, FloatLayout(4, 3, 11, "negative-zero")),
    "float8_e5m2fnuz": (8, FloatLayout(5, 2, 16, "negative-zero")),
    "float8_e5m3fnu": (8, FloatLayout(5, 3, 15, "all-ones")),
    "float8_e8m0fnu": (8, FloatLayout(8, 0, 127, "all-ones")),
    "float16": (16, FloatLayout(5, 10, 15)),
    "bfloat16": (16, FloatLayout(8, 7, 127)),
    "float32": (32, FloatLayout(8, 23, 127)),
    "float64": (64, FloatLayout(11, 52, 1023)),
    "float128": (128, FloatLayout(15, _LONG_DOUBLE_MANTISSA, 16383)),
}

# name: (kind, bits, element, lanes)
_COMPOUNDS: dict[str, tuple[Kind, int, str, int]] = {
    "float4_e2m1fn_x2": ("floating", 8, "float4_e2m1fn", 2),
    "complex32": ("complex", 32, "float16", 1),
    "bcomplex32": ("complex", 32, "bfloat16", 1),
    "complex64": ("complex", 64, "float32", 1),
    "complex128": ("complex", 128, "float64", 1),
    "complex256": ("complex", 256, "float128", 1),
    # A torch tensor of these two has the logical shape, so each element is 2 or 4 bits.
    "quint2x4": ("quantized", 2, "uint2", 1),
    "quint4x2": ("quantized", 4, "uint4", 1),
    "qint8": ("quantized", 8, "int8", 1),
    "quint8": ("quantized", 8, "uint8", 1),
    "qint16": ("quantized", 16, "int16", 1),
    "quint16": ("quantized", 16, "uint16", 1),
    "qint32": ("quantized", 32, "int32", 1),
}

_OPAQUE_BITS = {
    **dict.fromkeys(("bits1x8", "bits2x4", "bits4x2", "bits8"), 8),
    "bits16": 16,
    "datetime64": 64,
    "timedelta64": 64,
    "float0": 0,
    "key_fry": 64,
    "key_rbg": 128,
    "key_unsafe_rbg": 128,
    **dict.fromkeys(("object", "void", "resource", "variant"), None),
}


def _all_dtypes() -> dict[str, DType]:
    found = [DType("bool", "bool", 8)]
    for bits in (1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64):
        found += [DType(f"int{bits}", "integer", bits, True), DType(f"uint{bits}", "integer", bits)]
    for name, (bits, layout) in _FLOATS.items():
        has_sign_bit = layout.exponent_bits + layout.mantissa_bits < bits
        found.append(DType(name, "floating", bits, has_sign_bit, layout))
    scalars = {dtype.name: dtype for dtype in found}
    for name, (kind, bits, part, lanes) in _COMPOUNDS.items():
        found.append(DType(name, kind, bits, scalars[part].signed, None, scalars[part], lanes))
    found.append(DType("string", "string", None))
    found += [DType(name, "opaque", size) for name, size in _OPAQUE_BITS.items()]
    return {dtype.name: dtype for dtype in found}


DTYPES = _all_dtypes()
HALVES = (DTYPES["float16"], DTYPES["bfloat16"])

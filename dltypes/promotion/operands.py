"""What promotion looks at in an operand, and what comes of an op."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from dltypes.core.dtype import DTYPES, DType

Form = Literal["tensor", "0-d", "numpy", "python"]
Number: TypeAlias = bool | int | float | complex


def dtypes(names: str) -> tuple[DType, ...]:
    return tuple(DTYPES[name] for name in names.split())


BOOL = DTYPES["bool"]
SIGNED = INT8, INT16, INT32, INT64 = dtypes("int8 int16 int32 int64")
UNSIGNED = UINT8, UINT16, UINT32, UINT64 = dtypes("uint8 uint16 uint32 uint64")
FLOATS = FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = dtypes("float16 bfloat16 float32 float64")
COMPLEX = COMPLEX64, COMPLEX128 = dtypes("complex64 complex128")
INTEGERS = (*SIGNED, *UNSIGNED)
# Those that every framework has.
FLOAT8 = dtypes("float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz")
INEXACT = (*FLOATS, *COMPLEX, *FLOAT8)
# The dtypes that are for computing in, and all that have rules.
STANDARD = (BOOL, *INTEGERS, *FLOATS, *COMPLEX)
COVERED = (*STANDARD, *FLOAT8)

_PYTHON = {bool: BOOL, int: INT64, float: FLOAT64, complex: COMPLEX128}
_KINDS = ("bool", "integer", "floating", "complex")


def kind_rank(dtype: DType) -> int:
    return _KINDS.index(dtype.kind)


def is_within(value: int | float, dtype: DType) -> bool:
    return dtype.min <= value <= dtype.max  # type: ignore[operator]


@dataclass(frozen=True)
class Operand:
    """A Python number has the widest dtype of its kind. Only JAX heeds `weak`."""

    dtype: DType
    form: Form = "tensor"
    weak: bool = False
    # Of a scalar. Only a Python number's can decide the dtype.
    value: Number | None = None

    @property
    def is_tensor(self) -> bool:
        return self.form in ("tensor", "0-d")

    @property
    def integer(self) -> int | None:
        """The value of a Python int."""
        return self.value if self.form == "python" and type(self.value) is int else None

    def __str__(self) -> str:
        if self.form == "python":
            return repr(self.value)
        if self.form == "numpy":
            return f"np.{self.dtype}({'' if self.value is None else format(self.value, 'g')})"
        return f"{'weak-' if self.weak else ''}{self.dtype}{'[]' if self.form == '0-d' else ''}"


def number(value: Number) -> Operand:
    kind = next(kind for kind in _PYTHON if isinstance(value, kind))
    return Operand(_PYTHON[kind], "python", value=kind(value))


@dataclass(frozen=True)
class Outcome:
    """The result of an op that a framework accepts."""

    dtype: DType
    # What the operands are converted to first.
    common: DType
    weak: bool = False
    # Of a sum of 16-bit floats: the dtype of its partial results, on the worst axis.
    accumulator: DType | None = None
    # What each operand is converted to, where they do not all become `common`.
    reads: tuple[DType, ...] | None = None


class Refusal(Exception):
    """Raised by a rule. The reason is a clause that follows the framework's name."""

    def __init__(self, reason: str, *, aborts: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        # Whether the framework ends the process, instead of raising.
        self.aborts = aborts

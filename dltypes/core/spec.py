"""The type of one tensor: its dtypes and its shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from dltypes.core import bridge
from dltypes.core.dtype import DTYPES, DType
from dltypes.core.scheme import Scheme
from dltypes.errors import SpecError, excerpt
from dltypes.symbolic.dim import Dim, Expr, substitute, symbols_of

MAX_RANK = 64
_FLOAT32_MAX = float(DTYPES["float32"].max or 0)
_INT64_END = 1 << 63

DTYPE_KINDS: dict[str, frozenset[DType]] = {
    "any": frozenset(DTYPES.values()),
    **{
        kind: frozenset(dtype for dtype in DTYPES.values() if dtype.kind == kind)
        for kind in ("floating", "integer", "complex")
    },
}
ANY_DTYPE = DTYPE_KINDS["any"]


@dataclass(frozen=True, repr=False)
class Variadic:
    """Any number of dims: `...`, or `*name` where the same ones stand in several places."""

    name: str | None = None

    def __repr__(self) -> str:
        return f"*{self.name}" if self.name else "..."


# None is a dim about which nothing is said.
Axis: TypeAlias = Dim | Variadic | None
Shape: TypeAlias = tuple[Axis, ...]


@dataclass(frozen=True)
class Quantization:
    """`real = scale * (stored - zero_point)`, with one pair for the tensor or for each index of
    `axis`. A contract may state only some of the three."""

    scale: tuple[float, ...] | None = None
    zero_point: tuple[int, ...] | None = None
    axis: int | None = None

    def __post_init__(self) -> None:
        if self.scale and not all(0 < scale <= _FLOAT32_MAX for scale in self.scale):
            raise SpecError("a `scale` must be a float32 number above 0")
        if not all(-_INT64_END <= zero < _INT64_END for zero in self.zero_point or ()):
            raise SpecError("a `zero_point` does not fit in 64 bits")
        if self.axis is not None and not -MAX_RANK <= self.axis < MAX_RANK:
            raise SpecError(f"`axis` is out of range: a tensor has at most {MAX_RANK} dims")
        counts = {len(values) for values in (self.scale, self.zero_point) if values is not None}
        if 0 in counts or len(counts - {1}) > 1:
            raise SpecError("`scale` and `zero_point` must have one value, or the same number")
        if counts - {1} and self.axis is None:
            raise SpecError("several scales or zero points need the `axis` that they run along")

    def fields(self) -> dict[str, Any]:
        """What is stated, as contracts and JSON write it: one value stands alone."""
        stated: dict[str, Any] = {
            key: values[0] if len(values) == 1 else list(values)
            for key, values in (("scale", self.scale), ("zero_point", self.zero_point))
            if values is not None
        }
        return stated if self.axis is None else {**stated, "axis": self.axis}


@dataclass(frozen=True, repr=False)
class TensorSpec:
    """The tensors that fit: any of `dtypes`, with `shape` (None for any rank).

    `sequence` makes it a list of such tensors, and `optional` lets it be left out.
    """

    dtypes: frozenset[DType]
    shape: Shape | None = None
    quantization: Quantization | None = None
    optional: bool = False
    sequence: bool = False
    # Of a checkpoint's quantized tensor, whose dtype is that of its codes.
    scheme: Scheme | None = None

    def __post_init__(self) -> None:
        shape = self.shape or ()
        if len(shape) > MAX_RANK:
            raise SpecError(f"a shape has {len(shape)} dims, and the limit is {MAX_RANK}")
        if sum(isinstance(axis, Variadic) for axis in shape) > 1:
            raise SpecError("a shape can have only one `...` or `*name`")
        if any(isinstance(axis, int) and axis < 0 for axis in shape):
            raise SpecError("a dim cannot be negative", "write `?` or a name for a dynamic dim")
        if any(isinstance(axis, int) and axis >> 63 for axis in shape):
            raise SpecError("a dim does not fit in 64 bits")
        if self.shape == (Variadic(),):
            object.__setattr__(self, "shape", None)
        axis = self.quantization.axis if self.quantization else None
        if axis is not None and self.rank is not None and not -self.rank <= axis < self.rank:
            raise SpecError(f"`axis` is {axis}, but {self} has {self.rank} dims")

    @property
    def dtype(self) -> DType | None:
        """The dtype, if exactly one fits."""
        return next(iter(self.dtypes)) if len(self.dtypes) == 1 else None

    @property
    def rank(self) -> int | None:
        if self.shape is None or any(isinstance(axis, Variadic) for axis in self.shape):
            return None
        return len(self.shape)

    @property
    def symbols(self) -> tuple[str, ...]:
        """The symbols in the shape, in order of appearance."""
        names = (name for axis in self.shape or () for name in sorted(symbols_of(axis)))
        return tuple(dict.fromkeys(names))

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if every dim is a number."""
        sizes = tuple(axis for axis in self.shape or () if isinstance(axis, int))
        return sizes if sizes == self.shape else None

    @property
    def dtype_text(self) -> str:
        if self.dtype:
            return self.dtype.name
        left = self.dtypes
        names: list[str] = []
        for kind, members in DTYPE_KINDS.items():
            if members <= left:
                left, names = left - members, [*names, kind]
        return "|".join(names + [name for name, dtype in DTYPES.items() if dtype in left])

    def to(self, framework: str, *, name: str | None = None) -> Any:
        """This spec in a framework's own terms. Warns with `LossWarning` of what that drops."""
        return bridge.spec_adapter(framework).spec_to_native(self, name, framework)

    def validate(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield each tensor once it is found to fit. A symbol may differ from one to the next."""
        return bridge.validated(self, batches)

    def __str__(self) -> str:
        if self.shape is None:
            return self.dtype_text
        axes = ", ".join("?" if axis is None else str(axis) for axis in self.shape)
        return f"{self.dtype_text}[{axes}]"

    def __repr__(self) -> str:
        extras = "".join(f", {key}={value}" for key, value in extra_fields(self).items())
        return f"TensorSpec({str(self)!r}{extras})"


def tensor_spec(dtype: DType | None, shape: Any, **options: Any) -> TensorSpec:
    """A spec of one dtype. None stands for a dtype or a rank that is not known."""
    dtypes = ANY_DTYPE if dtype is None else frozenset((dtype,))
    return TensorSpec(dtypes, None if shape is None else tuple(shape), **options)


def extra_fields(spec: TensorSpec) -> dict[str, Any]:
    """All that the spec's text does not say."""
    flags = {"optional": spec.optional, "sequence": spec.sequence}
    stated = {key: True for key, value in flags.items() if value}
    return stated | (spec.quantization.fields() if spec.quantization else {})


def with_extra_fields(spec: TensorSpec, fields: Mapping[str, Any]) -> TensorSpec:
    """The inverse of `extra_fields`."""

    def checked(key: str, value: Any, types: tuple[type, ...], noun: str) -> Any:
        if type(value) not in types:
            raise SpecError(f"`{key}` must be {noun}, not {excerpt(repr(value))}")
        return value

    def numbers(key: str, types: tuple[type, ...], noun: str) -> tuple[Any, ...] | None:
        if key not in fields:
            return None
        values = fields[key] if isinstance(fields[key], list) else [fields[key]]
        return tuple(checked(key, value, types, noun) for value in values)

    quantization = Quantization(
        numbers("scale", (float, int), "a number or a list of numbers"),
        numbers("zero_point", (int,), "an integer or a list of integers"),
        checked("axis", fields["axis"], (int,), "an integer") if "axis" in fields else None,
    )
    return replace(
        spec,
        quantization=quantization if quantization.fields() else None,
        optional=checked("optional", fields.get("optional", False), (bool,), "true or false"),
        sequence=checked("sequence", fields.get("sequence", False), (bool,), "true or false"),
    )


def map_dims(spec: TensorSpec, rewrite: Callable[[Expr], Dim | None]) -> TensorSpec:
    if not spec.symbols or spec.shape is None:
        return spec
    return replace(spec, shape=tuple(rewrite(a) if isinstance(a, Expr) else a for a in spec.shape))


def with_symbols(spec: TensorSpec, values: Mapping[str, Dim]) -> TensorSpec:
    return map_dims(spec, lambda dim: substitute(dim, values))

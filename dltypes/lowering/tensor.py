"""The tensor that ops are written in. It stays in NumPy while it is a constant or a shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import from_array_dtype
from dltypes.lowering import host, layout, ranges, sizes
from dltypes.lowering.primitives import Size, Unsupported, target
from dltypes.lowering.subbyte import CARRIERS, carrier
from dltypes.protocols import Array

BOOL, INT32, INT64, FLOAT32, FLOAT64 = (
    DTYPES[name] for name in ("bool", "int32", "int64", "float32", "float64")
)
_COMPARISONS = ("less", "less_equal", "equal")


def _operator(name: str, *, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        a, b = self, self.like(other)
        return b.binary(name, a) if swap else a.binary(name, b)

    return method


class Ratio(NamedTuple):
    """The sizes `top / bottom` that a float stands for. `ratios` works with them."""

    top: Tensor
    bottom: Tensor
    # Whether the float may lie just above a ratio that is an integer.
    is_high: bool = False
    # Whether it came from a division, and so is exact wherever the ratio is an integer.
    is_quotient: bool = False


class Tensor:
    """`dtype` is the graph's, even where the target holds the data in another one."""

    __array_priority__ = 1000
    ratio: Ratio | None = None
    range: ranges.Range | None = None
    # Whether it is the sum or the difference of a tensor and a number.
    is_offset = False

    def __init__(self, data: Any, dtype: DType, *, is_host: bool = False) -> None:
        self.data = data
        self.dtype = dtype
        self.is_host = is_host

    @cached_property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.data.shape if self.is_host else target.get().shape(self.data))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "floating"

    @property
    def is_constant(self) -> bool:
        return self.is_host and self.data.dtype != object

    @property
    def native(self) -> Any:
        """Return it as the target's own tensor."""
        if not self.is_host:
            return self.data
        primitives = target.get()
        if analysis := ranges.analysis.get():
            analysis.note_host(self)
        if self.is_constant:
            held = self._carried()
            return primitives.constant(held.data, held.dtype)
        items = [primitives.from_size(size, self.dtype) for size in self.data.flat]
        vector = primitives.concat(*(primitives.reshape(item, [1]) for item in items), axis=0)
        return primitives.reshape(vector, self.shape)

    def read(self) -> Array | None:
        """Return the values, where they are known now."""
        if self.is_host:
            return self.data if self.is_constant else None
        return target.get().read(self.data)

    def numbers(self) -> list[Any]:
        array = self.read()
        if array is None:
            raise Unsupported("it needs a constant where it gets a value that is computed")
        return list((array.astype(np.float64) if self.is_float else array).reshape(-1).tolist())

    def sizes(self) -> list[Size]:
        if self.is_host and not self.is_constant:
            return list(self.data.flat)
        if (array := self.read()) is not None:
            return [int(item) for item in array.flat]
        found = target.get().sizes_in(self.reshape([-1]).cast(INT64).native)
        if found is None:
            raise Unsupported("a shape depends on the values of a tensor")
        return found

    def like(self, value: Any) -> Tensor:
        """Make a number or a size a tensor of this one's dtype."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, int | float):
            return constant(np.array(value).astype(self.dtype.to("numpy")))
        return of_sizes([value], []).cast(self.dtype)

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise Unsupported(f"its axis {axis} is outside a tensor of rank {self.rank}")
        return axis % self.rank

    def unary(self, name: str) -> Tensor:
        return apply("unary", [self], BOOL if name.startswith("is") else self.dtype, name)

    def binary(self, name: str, other: Any) -> Tensor:
        other = self.like(other)
        if other.dtype is not self.dtype:
            raise Unsupported(f"it mixes {self.dtype} and {other.dtype}")
        return apply("binary", [self, other], BOOL if name in _COMPARISONS else self.dtype, name)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    equals, maximum, minimum = _operator("equal"), _operator("maximum"), _operator("minimum")

    def __neg__(self) -> Tensor:
        return self.unary("negative")

    def __abs__(self) -> Tensor:
        return self.unary("abs") if self.dtype.signed else self

    def __invert__(self) -> Tensor:
        return self.unary("logical_not" if self.dtype is BOOL else "bitwise_invert")

    def __matmul__(self, other: Tensor) -> Tensor:
        return apply("matmul", [self, other], self.dtype)

    def clip(self, low: Any, high: Any) -> Tensor:
        return self.maximum(low).minimum(high)

    def cast(self, dtype: DType) -> Tensor:
        """For a dtype under 8 bits, the values must be its own already."""
        if dtype is self.dtype:
            return self
        if dtype in CARRIERS:
            held = self.cast(carrier(dtype))
            return _on_host(held.data, dtype) if held.is_constant else Tensor(held.native, dtype)
        x = self._carried()
        return x if dtype is x.dtype else apply("cast", [x], dtype, dtype)

    def _carried(self) -> Tensor:
        if (dtype := carrier(self.dtype)) is self.dtype:
            return self
        return _on_host(self.data, dtype) if self.is_host else Tensor(self.data, dtype)

    def widened(self) -> Tensor:
        """Cast it to float32, unless it is float64."""
        return self if self.dtype is FLOAT64 else self.cast(FLOAT32)

    def reshape(self, shape: Sequence[Size]) -> Tensor:
        return apply("reshape", [self], self.dtype, list(shape))

    def broadcast(self, shape: Sequence[Size]) -> Tensor:
        if len(shape) == self.rank and all(map(sizes.is_same, shape, self.shape)):
            return self
        return apply("broadcast", [self], self.dtype, list(shape))

    def unsqueeze(self, *axes: int) -> Tensor:
        rank, dims = self.rank + len(axes), iter(self.shape)
        added = {axis % rank for axis in axes}
        return self.reshape([1 if axis in added else next(dims) for axis in range(rank)])

    def squeeze(self, *axes: int) -> Tensor:
        gone = set(map(self.axis, axes))
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in gone])

    def along(self, axis: int, rank: int) -> Tensor:
        """Shape a vector to broadcast along that axis."""
        return self.reshape([-1, *[1] * (rank - axis % rank - 1)])

    def transpose(self, *order: int) -> Tensor:
        is_same = order == tuple(range(self.rank))
        return self if is_same else apply("transpose", [self], self.dtype, order)

    def move(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(*order)

    def slice(self, axis: int, start: Size, stop: Size, step: int = 1) -> Tensor:
        axis = self.axis(axis)
        if step == 1 and sizes.is_same(start, 0) and sizes.is_same(stop, self.shape[axis]):
            return self
        return apply("slice", [self], self.dtype, axis, start, stop, step)

    def at(self, axis: int, index: Size) -> Tensor:
        return self.slice(axis, index, index + 1).squeeze(axis)

    def split(self, axis: int, lengths: Iterable[Size]) -> list[Tensor]:
        parts, start = [], 0
        for length in lengths:
            parts.append(self.slice(axis, start, start + length))
            start = start + length
        return parts

    def flip(self, axis: int) -> Tensor:
        return apply("flip", [self], self.dtype, self.axis(axis))

    def pad(self, widths: Sequence[tuple[Size, Size]], value: float = 0) -> Tensor:
        """Pad the last axes. A negative width cuts."""
        x, widths = self, [*[(0, 0)] * (self.rank - len(widths)), *widths]
        is_symbolic = not all(sizes.is_fixed(*pair) for pair in widths)
        if is_symbolic and (result := fused("pad_or_cut", [x], widths, value)):
            return result
        added = [(sizes.larger(before, 0), sizes.larger(after, 0)) for before, after in widths]
        if not all(sizes.is_same(width, 0) for pair in added for width in pair):
            x = apply("pad", [x], x.dtype, added, value)
        for axis, (before, after) in enumerate(widths):
            if not (sizes.is_at_least(before, 0) and sizes.is_at_least(after, 0)):
                stop = x.shape[axis] + sizes.smaller(after, 0)
                x = x.slice(axis, sizes.larger(0 - before, 0), stop)
        return x

    def take(self, indices: Tensor, axis: int = 0) -> Tensor:
        """The indices are not negative."""
        return apply("take", [self, indices.cast(INT64)], self.dtype, self.axis(axis))

    def reduce(self, name: str, axes: Iterable[int]) -> Tensor:
        """The axes are kept."""
        chosen = sorted(set(map(self.axis, axes)))
        return apply("reduce", [self], self.dtype, name, chosen) if chosen else self


class Transposed(Tensor):
    """`stored` with its axes in that order. It is transposed only if an op needs it to be, so a
    run of convolutions and the ops between them keeps the channels last."""

    def __init__(self, stored: Tensor, order: Sequence[int]) -> None:
        self.stored, self.order = stored, tuple(order)
        self.dtype, self.is_host, self.range = stored.dtype, False, stored.range

    @cached_property
    def data(self) -> Any:
        return self.stored.transpose(*self.order).native

    @cached_property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.stored.shape[axis] for axis in self.order)

    def transpose(self, *order: int) -> Tensor:
        if order == tuple(range(self.rank)):
            return self
        return self.stored.transpose(*(self.order[axis] for axis in order))


def _sunk(
    name: str, tensors: Sequence[Tensor], args: Sequence[Any], named: Mapping[str, Any]
) -> tuple[list[Tensor], layout.Arguments, tuple[int, ...]] | None:
    """Restate a call on transposed tensors as one on what they store, with its result's order."""
    lead = next((x for x in tensors if isinstance(x, Transposed)), None)
    if lead is None or any(x.rank > lead.rank for x in tensors):
        return None
    if (arguments := layout.reordered(name, lead.order, args, named)) is None:
        return None
    if name == "take":
        is_along_axis = lead is tensors[0] and tensors[1].rank == 1
        return ([lead.stored, tensors[1]], arguments, lead.order) if is_along_axis else None

    def stored(x: Tensor) -> Tensor:
        if 0 < x.rank < lead.rank:
            x = x.unsqueeze(*range(lead.rank - x.rank))
        return x.transpose(*layout.inverse(lead.order)) if x.rank else x

    return [*map(stored, tensors)], arguments, lead.order


def apply(
    name: str, tensors: Sequence[Tensor], dtype: DType, /, *args: Any, **named: Any
) -> Tensor:
    """Call a primitive: in NumPy if it can be done there, and otherwise in the target."""
    if all(tensor.is_host for tensor in tensors) and hasattr(host, name):
        try:
            with np.errstate(all="ignore"):
                result = getattr(host, name)(*(x.data for x in tensors), *args, **named)
                return _on_host(np.asarray(result), dtype)
        except host.CannotFold:
            pass
    if sunk := _sunk(name, tensors, args, named):
        operands, (own_args, own_named), order = sunk
        return Transposed(apply(name, operands, dtype, *own_args, **own_named), order)
    native = getattr(target.get(), name)(*(x.native for x in tensors), *args, **named)
    return _result(Tensor(native, dtype), name, tensors, args)


def fused(name: str, tensors: Sequence[Tensor | None], *args: Any) -> Tensor | None:
    """Call the target's own kernel, if it has one. The result has the first tensor's dtype."""
    kernel, given = target.get().fused.get(name), [x for x in tensors if x is not None]
    if kernel is None or all(x.is_host for x in given) or len({x.dtype for x in given}) > 1:
        return None
    if sunk := _sunk(name, given, args, {}):
        operands, (own_args, _), order = sunk
        stored = fused(name, operands, *own_args)
        return stored and Transposed(stored, order)
    result = kernel(*(None if x is None else x.native for x in tensors), *args)
    return None if result is None else _result(Tensor(result, given[0].dtype), name, given, args)


def required(x: Tensor, holds: Callable[[], Tensor], fault: str) -> Tensor:
    """Return `x`, and make the run fail with `fault` unless all of `holds` is true."""
    if (kernel := target.get().fused.get("require")) is None:
        return x
    if (flags := holds()).is_constant and flags.data.all():
        return x
    return of_native(kernel(x.native, flags.native, fault), x.dtype, [x])


def _result(x: Tensor, name: str, operands: Sequence[Tensor], args: Sequence[Any]) -> Tensor:
    if analysis := ranges.analysis.get():
        analysis.note_result(x, name, operands, *args)
    return x


def of_native(native: Any, dtype: DType, among: Sequence[Tensor] = ()) -> Tensor:
    """Wrap a tensor that no one primitive made. Its values are `among` those of others, or any."""
    x = Tensor(native, dtype)
    if analysis := ranges.analysis.get():
        analysis.note(x, ranges.hull(map(analysis.range_of, among)) if among else None)
    return x


def _on_host(array: Array, dtype: DType) -> Tensor:
    is_symbolic = array.dtype == object and not sizes.is_fixed(*array.flat)
    return Tensor(array if is_symbolic else array.astype(dtype.to("numpy")), dtype, is_host=True)


def constant(array: Any) -> Tensor:
    array = np.asarray(array)
    return Tensor(array, from_array_dtype(array.dtype), is_host=True)


def of_sizes(items: Sequence[Size], shape: Sequence[int] | None = None) -> Tensor:
    return _on_host(host.of_sizes(items, [len(items)] if shape is None else shape), INT64)


def full(shape: Sequence[Size], value: Any, dtype: DType) -> Tensor:
    return constant(np.array(value).astype(dtype.to("numpy"))).broadcast(shape)


def arange(count: Size) -> Tensor:
    return apply("arange", [], INT64, count)


def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    model = a if isinstance(a, Tensor) else b
    return apply("where", [condition, model.like(a), model.like(b)], model.dtype)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return apply("concat", parts, parts[0].dtype, axis=parts[0].axis(axis))


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([part.unsqueeze(axis) for part in parts], axis)

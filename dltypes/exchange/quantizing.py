"""Quantize and dequantize a tensor of any framework, on its own device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dltypes.casting.affine import DEFINITIONS, Affine, Definition, Grid
from dltypes.casting.rules import FLOAT32, largest, named
from dltypes.core.device import Device
from dltypes.core.dtype import DType
from dltypes.core.spec import ANY_DTYPE, TensorSpec
from dltypes.errors import CastError, ExchangeError, MismatchError, SpecError, UsageError
from dltypes.exchange.converter import convert
from dltypes.exchange.dense import kept_on
from dltypes.exchange.failures import raise_as_ours
from dltypes.exchange.request import adapter_of
from dltypes.protocols import Array, registry
from dltypes.protocols.tensors import ExchangeAdapter, Kernels

_INTEGERS = named("int2 uint2 int4 uint4 int8 uint8 int16 uint16 int32")
_FLOATS = named("float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float4_e2m1fn")
_EXAMPLE = 'pass one such as dltypes.spec("int8", scale=0.02, zero_point=-3)'
# Elements. On a CPU, the float64 temporaries of a piece should stay in the cache.
_PIECE = 1 << 14


def quantize(x: Any, spec: TensorSpec, *, definition: Definition = "onnx") -> Any:
    """`round(x / scale) + zero_point`, clamped to the spec's dtype, in the tensor's own framework.

    `definition` names the runtime whose bits are wanted: `onnx`, `torch`, `tflite` or `xnnpack`.
    """
    try:
        return read_job(x, spec, definition, is_forward=True).run(x)
    except Exception as error:
        raise_as_ours(error)


def dequantize(x: Any, spec: TensorSpec, *, definition: Definition = "onnx") -> Any:
    """`(x - zero_point) * scale` as float32, in the tensor's own framework."""
    try:
        return read_job(x, spec, definition, is_forward=False).run(x)
    except Exception as error:
        raise_as_ours(error)


# Without this, `tf.function` would rewrite the source of everything that they call.
quantize.autograph_info__ = dequantize.autograph_info__ = None  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Job:
    """`grid` is in NumPy, with one value or one for each index of `axis`."""

    home: ExchangeAdapter
    place: Device
    definition: Definition
    is_forward: bool
    stored: DType
    grid: Grid
    axis: int | None

    def run(self, x: Any) -> Any:
        if self.place.kind != "cpu":
            return kept_on(self.place, self.on_device(x), self.home)
        # NumPy gets a view, and has nothing to compile.
        result = self._on_host(convert(x, "numpy"))
        return convert(result, self.home.NAME, device=str(self.place))

    def on_device(self, x: Any) -> Any:
        ops = self.home.KERNELS
        if ops is None or not ops.has(self.stored):
            raise ExchangeError(
                f"{self.home.NAME} has no kernels for {self.stored} on {self.place}",
                'convert the tensor with device="cpu" first',
            )
        with ops.computing_on(x) as plain:
            source = self._source(ops, ops.detach(plain))
            shape = [] if self.axis is None else [-1, *[1] * (len(x.shape) - self.axis - 1)]
            parts = [part.reshape(shape) for part in self.grid]
            grid = Grid(*convert(parts, self.home.NAME, device=str(self.place)))
            return self._checked(ops, self._apply(ops, source, grid))

    def _on_host(self, array: Array) -> Array:
        from dltypes.casting.buffers import aligned_empty, numpy_dtype

        ops = registry.adapter("numpy").exchange().KERNELS
        assert ops is not None
        result = aligned_empty(
            array.shape, numpy_dtype(self.stored if self.is_forward else FLOAT32)
        )
        if not result.size:
            return result
        rows = (
            (1, 1)
            if self.axis is None
            else (math.prod(array.shape[: self.axis]), len(self.grid[0]))
        )
        with ops.computing_on(array) as plain:
            source, target = self._source(ops, plain).reshape(*rows, -1), result.reshape(*rows, -1)
            for piece in _pieces(source.shape):
                grid = Grid(*(part[piece[1], None] for part in self.grid))
                target[piece] = self._apply(ops, source[piece], grid)
            self._checked(ops, result)
        return result

    def _source(self, ops: Kernels, x: Any) -> Any:
        if not self.is_forward:
            return x
        x = convert(x, dtype=FLOAT32, casting="saturate")
        if found := _first_special(ops, x):
            raise CastError(f"{found} cannot be quantized", "replace NaN and infinities first")
        return x

    def _apply(self, ops: Kernels, x: Any, grid: Grid) -> Any:
        affine = Affine(ops, self.definition, self.stored, self.axis is not None)
        return affine.quantize(x, grid) if self.is_forward else affine.dequantize(x, grid)

    def _checked(self, ops: Kernels, result: Any) -> Any:
        if not self.is_forward and (found := _first_special(ops, result)):
            raise CastError(f"dequantizing gives {found}", "check the stored value and the scale")
        return result


def _first_special(ops: Kernels, x: Any) -> str | None:
    """The first NaN or infinity of a float32 tensor, with its place."""
    limit = largest(FLOAT32)
    if 0 in tuple(x.shape) or ops.is_between(x, -limit, limit):
        return None
    import numpy as np

    place = tuple(map(int, np.unravel_index(int(ops.first(~(abs(x) <= limit))), tuple(x.shape))))
    return str(ops.element(x, place)) + (f" at {list(place)}" if place else "")


def _pieces(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    room, cuts = _PIECE, []
    for size in reversed(shape):
        cuts.append([slice(start, start + room) for start in range(0, size, room)])
        room = max(1, room // size)
    return itertools.product(*reversed(cuts))


def read_job(x: Any, spec: TensorSpec, definition: Definition, is_forward: bool) -> Job:
    if definition not in DEFINITIONS:
        raise UsageError(f"unknown definition `{definition}`", "use " + ", ".join(DEFINITIONS))
    home, dtype, place = _read_tensor(x)
    stored = _stored_dtype(spec, definition)
    if is_forward and dtype.kind != "floating":
        raise CastError(f"only floats are quantized, and this is {dtype}", "cast it first")
    if not is_forward and dtype is not stored:
        raise CastError(
            f"the tensor is {dtype}, but the spec is for {stored}",
            "pass the spec that it was quantized with",
        )
    home.require(stored)
    found = registry.adapter(home.NAME).tensors().spec_of(x)
    assert found is not None
    try:
        next(TensorSpec(ANY_DTYPE, spec.shape).validate([x]))
    except MismatchError:
        raise MismatchError(f"{found} does not have the shape of {spec}") from None
    grid, axis = _read_grid(spec, found.sizes or (), stored, definition, is_forward)
    return Job(home, place, definition, is_forward, stored, grid, axis)


def _read_tensor(x: Any) -> tuple[ExchangeAdapter, DType, Device]:
    home = adapter_of(type(x))
    if home is None or (description := home.describe(x)) is None:
        raise UsageError(f"this takes one tensor, not a {type(x).__name__}")
    structure, dtype, place = description
    if structure != "dense":
        hint = "gather it with convert(x, device=...)"
        if structure != "sharded":
            hint = registry.adapter(home.NAME).structures().how_to_densify(x)
        raise ExchangeError(f"this takes a plain dense tensor, not a {structure} one", hint)
    if place is None or (home.KERNELS and not home.KERNELS.is_readable(x)):
        raise ExchangeError("a traced or meta tensor has no values", "call this on real data")
    return home, dtype, place


def _stored_dtype(spec: TensorSpec, definition: Definition) -> DType:
    if not isinstance(spec, TensorSpec) or not (spec.quantization and spec.quantization.scale):
        raise SpecError("the spec has no scale", _EXAMPLE)
    stored = spec.dtype and (spec.dtype.element if spec.dtype.kind == "quantized" else spec.dtype)
    if stored in _FLOATS and definition != "onnx":
        raise SpecError(f"only ONNX defines quantizing to {stored}", 'pass definition="onnx"')
    if stored is None or stored not in _INTEGERS | _FLOATS:
        raise SpecError(
            f"{spec.dtype_text} is not a type to quantize to",
            "choose an integer type of up to 16 bits, int32, or one of ONNX's float8 types",
        )
    return stored


def _read_grid(
    spec: TensorSpec,
    shape: tuple[int, ...],
    stored: DType,
    definition: Definition,
    is_forward: bool,
) -> tuple[Grid, int | None]:
    import numpy as np

    assert spec.quantization is not None
    axis, zeros = spec.quantization.axis, np.array(spec.quantization.zero_point or [0], np.float64)
    scale = np.array(spec.quantization.scale, np.float64)
    count = max(len(scale), len(zeros))
    if axis is not None:
        if not -len(shape) <= axis < len(shape):
            raise SpecError(f"`axis` is {axis}, but the tensor has {len(shape)} dims")
        if count not in (1, shape[axis]):
            fitting = [index for index, size in enumerate(shape) if size == count]
            raise SpecError(
                f"there are {count} scales or zero points, and axis {axis} has size {shape[axis]}",
                f"did you mean axis {fitting[0]}?" if fitting else "give one for each index",
            )
        axis, count = axis % len(shape), shape[axis]
    low, high = (0, 0) if stored in _FLOATS else (stored.min or 0, stored.max or 0)
    if odd := [zero for zero in spec.quantization.zero_point or () if not low <= zero <= high]:
        allowed = f"from {low} to {high}" if high else "0"
        raise SpecError(f"the zero point is {odd[0]}, but that of {stored} must be {allowed}")
    with np.errstate(all="ignore"):
        single = scale.astype(np.float32)
        reciprocal = np.float32(1) / single
    multiplies = is_forward and definition in ("torch", "xnnpack")
    if not single.all() or (multiplies and np.isinf(reciprocal).any()):
        raise SpecError(f"the scale {scale.min():.9g} is too small for float32", "use a larger one")
    # Only there does torch use all the bits of a scale.
    keeps_all = definition == "torch" and axis is not None and not is_forward
    parts = (scale if keeps_all else single), reciprocal, zeros
    return Grid(*(np.resize(part.astype(np.float64), count) for part in parts)), axis

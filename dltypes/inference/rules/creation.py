"""Ops that make a tensor from numbers or from a shape."""

from __future__ import annotations

import math
from typing import Any

from dltypes.core.dtype import DTYPES
from dltypes.formats.onnx.tensor import Tensor
from dltypes.inference.arithmetic import fraction
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.values import Opaque, Value, constant, size_of, small_count
from dltypes.symbolic.constraint import at_least
from dltypes.symbolic.dim import Expr

_FLOAT32 = DTYPES["float32"]
_LITERALS = {"int": DTYPES["int64"], "float": _FLOAT32, "string": DTYPES["string"]}


@rule("Constant")
def constant_value(node: Node) -> Result:
    node.expect(len(node.attributes) == 1, "it needs exactly one value")
    ((name, value),) = node.attributes.items()
    if isinstance(value, Tensor):
        return constant(value)
    dtype = _LITERALS[name.removeprefix("value_").removesuffix("s")]
    dims, values = ((len(value),), value) if isinstance(value, tuple) else ((), (value,))
    return constant(Tensor("", dtype, dims, values if dtype.bits else None))


@rule("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value) -> Result:
    fill = constant(node.get("value") or Tensor("", _FLOAT32, (1,), (0.0,)))
    if shape.dims is None:
        return Value(fill.dtype)
    node.expect(shape.rank, "its shape must be a list")
    dims = node.sizes(shape)
    count = small_count(dims)
    items = fill.items * count if fill.items and count is not None else None
    return Value(fill.dtype, dims, items, extremes=fill.bounds())


@rule("Shape")
def shape_of(node: Node, x: Value) -> Result:
    dims = x.shape[node.get("start", 0) : node.get("end")]
    return Value(None, (len(dims),), dims)


@rule("Size")
def size(node: Node, x: Value) -> Result:
    return Value(None, (), (node.unknown_size() if x.dims is None else size_of(x.shape),))


@rule("Range")
def range_of(node: Node, *inputs: Value) -> Result:
    items: list[Any] = [node.scalar(x) if x.dims is not None else None for x in inputs]
    start, limit, delta = items
    node.expect(delta != 0, "its step is 0")
    if (
        any(x.dims for x in inputs)
        and inputs[0].dtype
        and inputs[0].dtype.bits == 16
        and not inputs[0].is_index
    ):
        node.unsupported("take a Range of 16-bit floats with inputs of rank 1", "squeeze them")
    if any(x.dims for x in inputs) and all(x.is_stored and not x.from_data for x in inputs):
        node.fail("its three constants must have rank 0")
    if all(isinstance(item, float) for item in items):
        return (max(math.ceil((limit - start) / delta), 0),)
    if not inputs[0].is_index and all(exact := [fraction(item) for item in items]):
        parts = list(filter(None, exact))
        common = max(denominator for _, denominator in parts)
        start, limit, delta = (numerator * (common // own) for numerator, own in parts)
    if not (isinstance(start, int | Expr) and isinstance(limit, int | Expr)):
        counts_up = start == 0 and delta == 1 and isinstance(limit, Opaque)
        key = limit if counts_up else None if None in items else tuple(items)
        return (node.data_size(key),)
    if not isinstance(delta, int | Expr):
        return (node.data_size(),)
    rises = node.decide(at_least(delta, 1))
    span, step = (limit - start, delta) if rises else (start - limit, -delta)
    node.require(at_least(step, 1), "its step is 0")
    ramp = (start, delta) if inputs[0].is_index and isinstance(delta, int) else None
    return Value(None, (node.facts.most((span + step - 1) // step, 0),), ramp=ramp)


@rule("RandomNormal RandomUniform")
def random(node: Node) -> Result:
    return Value(node.dtype("dtype", _FLOAT32), node["shape"])


@rule("Bernoulli RandomNormalLike RandomUniformLike")
def random_like(node: Node, x: Value) -> Result:
    return Value(node.dtype("dtype", x.dtype), x.dims)


@rule("EyeLike")
def eye_like(node: Node, x: Value) -> Result:
    return Value(node.dtype("dtype", x.dtype), node.ranked(x, 2))


@rule("Multinomial")
def multinomial(node: Node, x: Value) -> Result:
    batch, _ = node.ranked(x, 2)
    return Value(node.dtype("dtype", DTYPES["int32"]), (batch, node.get("sample_size", 1)))


@rule("BlackmanWindow HammingWindow HannWindow")
def window(node: Node, length: Value) -> Result:
    count = node.size(node.scalar(length))
    node.require(at_least(count, 1), "a window cannot be empty")
    return Value(node.dtype("output_datatype", _FLOAT32), (count,))


@rule("MelWeightMatrix")
def mel_weights(node: Node, bins: Value, length: Value, *frequencies: Value) -> Result:
    if isinstance(points := node.scalar(length), int):
        node.presume(at_least(points, 0), "a size cannot be negative")
    rows, columns = node.size(points), node.size(node.scalar(bins))
    rate, *edges = map(node.scalar, frequencies)
    if all(isinstance(number, int | float) for number in (rows, rate, *edges)):
        fits = rate > 0 and all(0 <= (rows + 1) * edge // rate <= rows // 2 for edge in edges)
        node.expect(fits, "its edges must lie between 0 and half the sample rate")
    else:
        node.depends_on_values()
    return Value(node.dtype("output_datatype", _FLOAT32), (rows // 2 + 1, columns))


@rule("AffineGrid")
def affine_grid(node: Node, theta: Value, size: Value) -> Result:
    node.expect(len(items := node.items(size)) in (4, 5), "it needs 4 or 5 sizes")
    batch, *space = map(node.size, (items[0], *items[2:]))  # The channels shape nothing.
    node.match_shapes(theta.shape, (batch, len(space), len(space) + 1), "theta must fit the size")
    return (batch, *space, len(space))


@rule("ImageDecoder")
def decode_image(node: Node, stream: Value) -> Result:
    channels = 1 if node.get("pixel_format") == "Grayscale" else 3
    return (node.data_size(low=1), node.data_size(low=1), channels)

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.primitives import Size, Unsupported
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import (
    BOOL,
    FLOAT32,
    INT64,
    Tensor,
    apply,
    arange,
    constant,
    full,
    where,
)


@rule("Constant")
def literal(node: Node) -> Tensor:
    ((name, value),) = node.attributes.items()
    if "string" in name or name == "sparse_value":
        raise Unsupported(f"there is no lowering for its `{name}`")
    return constant(value if name == "value" else np.array(value, "i8" if "int" in name else "f4"))


@rule("ConstantOfShape", shaping=(0,))
def constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    return constant(node.get("value", np.float32(0)).reshape(())).broadcast(shape.sizes())


@rule("Range", shaping=(0, 1), fixed=(2,))
def count_up(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    start, limit, delta = (x.reshape([]) for x in (start, limit, delta))
    (step,) = delta.numbers()
    is_symbolic = start.is_host and limit.is_host and not (limit - start).is_constant
    if start.is_float and not (is_symbolic and step == int(step)):
        span = (limit.widened() - start.widened()) / delta.widened()
        (count,) = span.unary("ceil").cast(INT64).sizes()
    else:
        (span_size,) = (limit - start).sizes()
        count = sizes.ceil_divide(span_size if step > 0 else 0 - span_size, abs(int(step)))
    indices = arange(sizes.larger(count, 0))
    if start.is_float:
        wide = start.widened()
        return (wide + indices.cast(wide.dtype) * delta.widened()).cast(start.dtype)
    steps = indices.cast(start.dtype) if step == 1 else indices.cast(start.dtype) * delta
    return steps if start.is_constant and start.numbers() == [0] else steps + start


def _dtype(node: Node, like: Tensor | None) -> DType:
    return ONNX_CODES.get(node.get("dtype")) or (like.dtype if like else FLOAT32)


def _diagonals(x: Tensor) -> Tensor:
    """Return how far above the main diagonal each element of the last two axes is."""
    return arange(x.shape[-1]) - arange(x.shape[-2]).unsqueeze(1)


@rule("EyeLike")
def eye_like(node: Node, x: Tensor) -> Tensor:
    return _diagonals(x).equals(node.get("k", 0)).cast(_dtype(node, x))


@rule("Trilu")
def triangle(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    offset = k.reshape([]) if k else 0
    return where(_diagonals(x) >= offset if node.get("upper", 1) else _diagonals(x) <= offset, x, 0)


@rule("OneHot", shaping=(1,))
def one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    (count,), axis = depth.sizes(), node.get("axis", -1)
    places = indices.cast(INT64).unsqueeze(axis)
    places = where(places < 0, places + count, places)
    return where(
        places.equals(arange(count).along(axis, places.rank)), values.at(0, 1), values.at(0, 0)
    )


def _drawn(name: str, shape: Sequence[Size], dtype: DType) -> Tensor:
    return apply("random", [], dtype, name, shape, dtype)


@rule("RandomNormal", "RandomNormalLike")
def random_normal(node: Node, like: Tensor | None = None) -> Tensor:
    drawn = _drawn("normal", like.shape if like else node["shape"], _dtype(node, like))
    return drawn * node.get("scale", 1.0) + node.get("mean", 0.0)


@rule("RandomUniform", "RandomUniformLike")
def random_uniform(node: Node, like: Tensor | None = None) -> Tensor:
    drawn = _drawn("uniform", like.shape if like else node["shape"], _dtype(node, like))
    return drawn * (node.get("high", 1.0) - node.get("low", 0.0)) + node.get("low", 0.0)


@rule("Bernoulli")
def bernoulli(node: Node, chance: Tensor) -> Tensor:
    return (_drawn("uniform", chance.shape, chance.dtype) < chance).cast(_dtype(node, chance))


@rule("Dropout", fixed=(2,))
def dropout(
    node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    if training is None or not training.numbers()[0]:
        mask_dtype = BOOL if node.opset >= 10 else x.dtype
        return x, full(x.shape, True, mask_dtype) if node.wants(1) else None
    share = ratio.cast(FLOAT32) if ratio else constant(np.float32(0.5))
    is_kept = _drawn("uniform", x.shape, FLOAT32) >= share
    return where(is_kept, x / (1 - share).cast(x.dtype), 0), is_kept

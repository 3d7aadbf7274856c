from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from dltypes.core.dtype_names import ONNX_CODES
from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.primitives import Unsupported
from dltypes.lowering.products import contracted
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import INT64, Tensor, apply, arange, full, fused, where

_MAX_ELIMINATED = 32


def product(a: Tensor, b: Tensor) -> Tensor:
    matrices = a.unsqueeze(0) if a.rank == 1 else a, b.unsqueeze(1) if b.rank == 1 else b
    result = contracted(Tensor.__matmul__, matrices)
    added = [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    return result.squeeze(*added) if added else result


@rule("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return product(a, b)


@rule("Gemm")
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a, b = (x.move(-1, -2) if node.get(key) else x for x, key in ((a, "transA"), (b, "transB")))

    def scaled(x: Tensor, key: str) -> Tensor:
        factor = node.get(key, 1)
        return x if factor == 1 else (x.widened() * factor).cast(x.dtype)

    result = scaled(product(a, b), "alpha")
    return result + scaled(c, "beta") if c and node.get("beta", 1) else result


@rule("Einsum")
def einsum(node: Node, *operands: Tensor) -> Tensor:
    equation = node["equation"].replace(" ", "")
    if "->" not in equation:
        once = sorted(c for c in equation if c.isalpha() and equation.count(c) == 1)
        equation += ("->..." if "..." in equation else "->") + "".join(once)
    return contracted(lambda *xs: apply("einsum", xs, xs[0].dtype, equation=equation), operands)


@rule("Det")
def determinant(node: Node, x: Tensor) -> Tensor:
    """Eliminate with the largest pivot, one column at a time."""
    if not sizes.is_fixed(x.shape[-1]) or x.shape[-1] > _MAX_ELIMINATED:
        raise Unsupported(f"there is a lowering for a fixed size of up to {_MAX_ELIMINATED} rows")
    rest = x.widened()
    result = full([*x.shape[:-2], 1, 1], 1, rest.dtype)
    for size in range(x.shape[-1], 0, -1):
        best = apply("argmax", [abs(rest.slice(-1, 0, 1))], INT64, x.rank - 2).unsqueeze(-1)
        is_best = arange(size).unsqueeze(1).equals(best)
        row = where(is_best, rest, 0).reduce("sum", [-2])
        pivot = row.slice(-1, 0, 1)
        result = result * where(best.equals(0), pivot, -pivot)
        others = where(is_best, rest.slice(-2, 0, 1), rest).slice(-2, 1, size)
        factors = others.slice(-1, 0, 1) / where(pivot.equals(0), 1, pivot)
        rest = (others - factors * row).slice(-1, 1, size)
    return result.squeeze(-2, -1).cast(x.dtype)


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the deviations from it, and the variance."""
    mean = x.widened().reduce("mean", axes)
    deviations = x.widened() - mean
    return mean, deviations, (deviations * deviations).reduce("mean", axes)


@rule("LayerNormalization")
def layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Any:
    axis, epsilon = x.axis(node.get("axis", -1)), node.get("epsilon", 1e-5)
    is_plain = not (node.wants(1) or node.wants(2))
    if is_plain and (result := fused("layer_norm", [x, scale, bias], axis, epsilon)):
        return result
    mean, deviations, variance = _moments(x, range(axis, x.rank))
    inverse = 1 / (variance + epsilon).unary("sqrt")
    result = (deviations * inverse).cast(x.dtype) * scale
    stash = ONNX_CODES[node.get("stash_type", 1)]
    return result + bias if bias else result, mean.cast(stash), inverse.cast(stash)


def _per_channel(
    node: Node, x: Tensor, deviations: Tensor, variance: Tensor, scale: Tensor, bias: Tensor
) -> Tensor:
    scale, bias = (vector.cast(deviations.dtype).along(1, x.rank) for vector in (scale, bias))
    factor = scale / (variance + node.get("epsilon", 1e-5)).unary("sqrt")
    return (deviations * factor + bias).cast(x.dtype)


@rule("InstanceNormalization")
def instance_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return _per_channel(node, x, *_moments(x, range(2, x.rank))[1:], scale, bias)


@rule("BatchNormalization")
def batch_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor, *running: Tensor) -> Any:
    if node.get("spatial", 1) != 1 or (node.wants(1) and not node.get("training_mode")):
        raise Unsupported("there is no lowering for this form from before opset 14")
    if not node.get("training_mode"):
        mean, variance = (v.cast(x.widened().dtype).along(1, x.rank) for v in running)
        return _per_channel(node, x, x.widened() - mean, variance, scale, bias)
    mean, deviations, variance = _moments(x, [0, *range(2, x.rank)])
    keep = node.get("momentum", 0.9)
    pairs = zip(running, (mean, variance), strict=True)
    updated = (old * keep + new.reshape([-1]).cast(old.dtype) * (1 - keep) for old, new in pairs)
    return _per_channel(node, x, deviations, variance, scale, bias), *updated


def p_norm(x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    wide = abs(x.widened())
    return total(wide.binary("pow", p)).binary("pow", 1 / p).cast(x.dtype)


@rule("LpNormalization")
def lp_normalization(node: Node, x: Tensor) -> Tensor:
    norm = p_norm(x, node.get("p", 2), lambda y: y.reduce("sum", [node.get("axis", -1)]))
    return x / where(norm.equals(0), 1, norm)


@rule("LRN")
def local_response(node: Node, x: Tensor) -> Tensor:
    size, channels = node["size"], x.shape[1]
    wide = x.widened()
    squares = (wide * wide).pad([((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 2)])
    total = reduce(Tensor.__add__, (squares.slice(1, k, k + channels) for k in range(size)))
    base = total * (node.get("alpha", 1e-4) / size) + node.get("bias", 1.0)
    return (wide / base.binary("pow", node.get("beta", 0.75))).cast(x.dtype)

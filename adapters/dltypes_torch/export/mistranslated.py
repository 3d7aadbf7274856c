"""What torch's older exporter, the one for TorchScript, gets wrong. `tests/sweeps` finds these."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

_FLOATS = ("Half", "BFloat16", "Float", "Double")
_RENORM = "aten::embedding_renorm_"
_FLOAT64_CODE = 7


def _dtype(value: Any) -> str | None:
    return getattr(value.type(), "scalarType", lambda: None)()


def _is_given(value: Any) -> bool:
    return value is not None and not value.node().mustBeNone()


def _is(value: Any, *numbers: float) -> bool:
    return value.node().kind() == "onnx::Constant" and value.node().t("value").item() in numbers


def _may_be_float(*operands: Any) -> bool:
    return any(_dtype(x) in (None, *_FLOATS) for x in operands[:2])


def _is_whole(x: Any, *_: Any) -> bool:
    return _dtype(x) not in (None, *_FLOATS)


def _has_float64(*operands: Any) -> bool:
    return "Double" in map(_dtype, operands)


def _has_rank(*ranks: int) -> Callable[..., bool]:
    return lambda x, *_: _dtype(x) is not None and x.type().dim() in ranks


def _is_odd_variance(x: Any, *options: Any) -> bool:
    """A fraction is cut off, the count is a float32, and over all dims `keepdim` is forgotten."""
    if _has_float64(x) or len(options) < 3:
        return _has_float64(x)
    dims, correction, keepdim = options
    is_fraction = _is_given(correction) and not _is(correction, 0, 1)
    return is_fraction or not (_is_given(dims) or _is(keepdim, 0))


def _casts_late(x: Any, _: Any, dtype: Any = None) -> bool:
    return _is_given(dtype) and (_dtype(x) != "Float" or _is(dtype, _FLOAT64_CODE))


def _resizes_unevenly(x: Any, sizes: Any, *factors: Any) -> bool:
    by = factors[0].node()
    return by.kind() != "onnx::Constant" or bool((by.t("value") % 1).any())


_ALWAYS = """atan2 bernoulli binary_cross_entropy_with_logits bitwise_left_shift bitwise_right_shift
    bucketize cdist cosine_similarity cross_entropy_loss diagonal embedding_bag floor_divide
    hardshrink kl_div linalg_norm linspace log10 log1p log_sigmoid logdet logit multinomial normal
    pairwise_distance randint randint_like scatter_reduce sign softshrink unique_dim _unique2
    __lshift__ __rshift__"""

# ops: whether they are wrong with these operands
_WRONG_IF: dict[str, Callable[..., bool]] = {
    _ALWAYS: lambda *_: True,
    "addmm baddbmm log2 masked_fill round where": _has_float64,
    "celu elu gelu selu": _has_float64,
    "logsumexp tensordot upsample_bilinear2d upsample_bicubic2d": _is_whole,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _resizes_unevenly,
    "adaptive_avg_pool2d adaptive_max_pool2d": _has_rank(3),
    "adaptive_avg_pool3d adaptive_max_pool3d": _has_rank(4),
    "nan_to_num nonzero": _has_rank(0),
    "std std_mean var var_mean": _is_odd_variance,
    "softmax log_softmax": _casts_late,
    "remainder": _may_be_float,
    "addcmul": lambda x, *_: _dtype(x) != "Float" or x.type().dim() == 0,
    "all any": lambda x, *_: _dtype(x) != "Bool",
    "avg_pool2d avg_pool3d": lambda *operands: _is_given(operands[6]),
    "cumsum": lambda x, *rest: _is_whole(x) and _dtype(x) != "Long" and not _is_given(rest[1]),
    "div": lambda *operands: len(operands) > 2 and _may_be_float(*operands),
    "dropout": lambda x, share, training, *_: not _is(training, 0),
    "einsum": lambda _, operands, *__: _is_whole(next(operands.node().inputs())),
    "index_put": lambda x, indices, values, accumulate, *_: not _is(accumulate, 0),
    "linalg_vector_norm": lambda x, *_: _has_float64(x) or _has_rank(0)(x),
    "pad": lambda x, pads, mode, *_: mode.node().s("value") == "circular",
    "scaled_dot_product_attention": lambda q, k, v, mask, *_: (
        _dtype(q) != "Float" or _is_given(mask)
    ),
    "softplus": lambda x, beta, threshold, *_: not (_is(beta, 1) and _is(threshold, 20)),
}
_WRONG = {op: is_wrong for ops, is_wrong in _WRONG_IF.items() for op in ops.split()}


def _narrows_a_scalar(node: Any, operands: Any) -> bool:
    """It takes a 0-d float64 tensor for a Python number."""
    if not operands or str(node.inputsAt(0).type()) != "Tensor":
        return False
    is_computed = operands[0].node().kind() != "onnx::Constant"
    return is_computed and _has_float64(operands[0]) and _has_rank(0)(operands[0])


@contextmanager
def mistranslated_ops(module: Any) -> Iterator[set[str]]:
    """Collects them during an export. Only then are the dtypes known, and on every branch."""
    # This one is dropped before anything is translated.
    found = {"embedding_renorm"} if module.inlined_graph.findNode(_RENORM, True) else set()
    # The exporter looks it up in `torch.onnx` until torch 2.8, and later where it is defined.
    homes = torch.onnx, sys.modules[torch.onnx.register_custom_op_symbolic.__module__]
    utils = next(home for home in homes if hasattr(home, "_run_symbolic_function"))
    translate = utils._run_symbolic_function

    def recording(graph: Any, block: Any, node: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        domain, _, op = node.kind().partition("::")
        op = op if op.endswith("__") else op.rstrip("_")
        is_listed = domain == "aten" and op in _WRONG and _WRONG[op](*inputs)
        if is_listed or (domain == "aten" and _narrows_a_scalar(node, inputs)):
            found.add(op)
        return translate(graph, block, node, inputs, *rest, **named)

    with mock.patch.object(utils, "_run_symbolic_function", recording):
        yield found

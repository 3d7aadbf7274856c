from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch._C import _functorch
from torch._subclasses.fake_tensor import is_fake

from dltypes.casting.rules import meets_subnormals, named, thread_flushes
from dltypes.core.dtype import DType
from dltypes.errors import ExchangeError
from dltypes_torch.tensors import to_numpy

DIRECT_FROM_FLOAT64: frozenset[DType] = frozenset()
SKIPS_ROUNDING = False

# By name, since the `torch.compile` of 2.8 cannot look up an object of ours.
_NATIVE = {
    dtype.name: getattr(torch, dtype.name)
    for dtype in named(
        """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
        complex32 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz
        float8_e8m0fnu"""
    )
}
# Elements. On a CPU the temporaries should stay in the cache; on a GPU, launches cost more.
_CPU_PIECE, _GPU_PIECE = 1 << 17, 1 << 24

left, right, where, clip = operator.lshift, operator.rshift, torch.where, torch.clamp
any_of, count, largest, truth = torch.any, torch.count_nonzero, torch.max, bool
detach, copy = torch.detach, torch.clone


def has(dtype: DType) -> bool:
    return dtype.name in _NATIVE


def can_view(dtype: DType) -> bool:
    return True


def flushes(source: DType, target: DType) -> bool:
    return meets_subnormals(source, target) and thread_flushes()


def is_readable(x: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or x.is_meta:
        return False
    if torch._C._len_torch_dispatch_stack() and _is_recording():
        return False
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_batchedtensor(x):
            return False
        x = _functorch.get_unwrapped(x)
    if type(x) is not torch.Tensor and is_fake(x):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_recording() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE))


def computing_on(x: torch.Tensor) -> AbstractContextManager[Any]:
    if torch.compiler.is_compiling():
        return _Giving(x)
    return nullcontext(x.resolve_conj().resolve_neg())


class _Giving:
    """The `torch.compile` of 2.8 drops the value of a `nullcontext`."""

    def __init__(self, x: torch.Tensor) -> None:
        self.x = x

    def __enter__(self) -> torch.Tensor:
        return self.x

    def __exit__(self, *_: object) -> None:
        return None


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def cast(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    return x.to(_NATIVE[dtype.name])


def view(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    if torch.jit.is_tracing():
        raise ExchangeError(
            "`torch.jit.trace` cannot record this cast", 'use `torch.export`, or casting="native"'
        )
    try:
        return x.detach().view(_NATIVE[dtype.name])
    except RuntimeError:
        if not torch._C._are_functorch_transforms_active():
            raise
    return _BatchedView.apply(x.detach(), _NATIVE[dtype.name])


class _BatchedView(torch.autograd.Function):  # type: ignore[misc]
    """The `vmap` of torch 2.8 has no rule for a view as another dtype."""

    @staticmethod
    def forward(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return x.view(dtype)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, axes: Any, x: torch.Tensor, dtype: torch.dtype) -> Any:
        return _BatchedView.apply(x, dtype), axes[0]


class _WithGradient(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, result: Any, clamped: Any) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.dtypes = inputs[0].dtype, output.dtype
        context.save_for_backward(inputs[2])
        context.save_for_forward(inputs[2])

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _masked(gradient.to(context.dtypes[0]), *context.saved_tensors), None, None


class _WithTangent(_WithGradient):
    """Apart, because `torch.compile` refuses a function that has this."""

    @staticmethod
    def jvp(context: Any, tangent: Any, *_: Any) -> Any:
        return _masked(tangent, *context.saved_tensors).to(context.dtypes[1])


def _masked(gradient: torch.Tensor, clamped: Any) -> torch.Tensor:
    return gradient if clamped is None else torch.where(clamped, 0.0, gradient)


def with_gradient(x: torch.Tensor, result: Any, limit: float) -> torch.Tensor:
    has_tangent = torch.autograd.forward_ad._current_level >= 0
    if not (has_tangent or (x.requires_grad and torch.is_grad_enabled())):
        return result
    clamped = None
    if limit < math.inf:
        sizes = x.detach().to(torch.float64 if x.element_size() == 8 else torch.float32).abs()
        clamped = (sizes > limit) & (sizes < math.inf)
    return (_WithTangent if has_tangent else _WithGradient).apply(x, result, clamped)


def parts(x: torch.Tensor) -> tuple[Any, Any]:
    return x.real, x.imag


def complex_of(real: torch.Tensor, imaginary: Any = None) -> torch.Tensor:
    return torch.complex(real, torch.zeros_like(real) if imaginary is None else imaginary)


def first(mask: torch.Tensor) -> Any:
    return mask.view(torch.uint8).argmax()


def pieces(x: torch.Tensor) -> Sequence[Any]:
    flat = x.reshape(-1)
    return flat.split(_CPU_PIECE if x.is_cpu else _GPU_PIECE)  # type: ignore[no-any-return]


def join(pieces: Iterator[Any], like: torch.Tensor) -> torch.Tensor:
    head, start = next(pieces), 0
    result = head.new_empty(like.numel())
    for piece in chain([head], pieces):
        result[start : start + len(piece)] = piece
        start += len(piece)
    result = result.reshape(like.shape)
    if like.is_contiguous():
        return result
    return torch.empty_like(like.detach(), dtype=result.dtype).copy_(result)


def anywhere(predicate: Callable[..., Any], dtype: DType, *tensors: Any) -> bool:
    groups = zip(*(pieces(x.detach()) for x in tensors), strict=True)
    masks = (predicate(sys.modules[__name__], dtype, *group) for group in groups)
    # On a CPU, this is several times as fast as `any`.
    return any(mask.numel() and mask.view(torch.uint8).max() for mask in masks)


def element(x: torch.Tensor, index: tuple[int, ...]) -> Any:
    value = x.detach()[index]
    while _functorch.is_functorch_wrapped_tensor(value):
        value = _functorch.get_unwrapped(value)
    with torch._C._DisableFuncTorch():
        return to_numpy(value)[()]


def all_finite(x: torch.Tensor) -> bool:
    return all(map(math.isfinite, _extremes(x)))


def is_between(x: torch.Tensor, low: float, high: float) -> bool:
    lowest, highest = _extremes(x)
    return low <= lowest and highest <= high


def _extremes(x: torch.Tensor) -> list[float]:
    x = x.detach()
    # `aminmax` would first copy a tensor that is dense in another order.
    if not x.is_contiguous():
        x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    return [bound.item() for bound in torch.aminmax(x)]

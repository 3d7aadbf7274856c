"""The primitives of the ONNX lowering, in torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import parse_dtype
from dltypes.lowering.primitives import Flat, Size, Unsupported
from dltypes.lowering.subbyte import CARRIERS
from dltypes.protocols import Array
from dltypes_torch.tensors import from_numpy, to_numpy

_NAMES = {"equal": "eq", "bitwise_invert": "bitwise_not"}
_SCATTERS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
# torch has few kernels for these, so they are computed in int64.
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SAME_BITS_IF_SIGNED = """add subtract multiply equal bitwise_and bitwise_or bitwise_xor
    bitwise_invert bitwise_left_shift sum prod""".split()
_LONG = (torch.int64, torch.uint64)
_SIGN = -(2**63)
_MAX_SPELLED_OUT = 8


def _max_pool(
    x: torch.Tensor, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> torch.Tensor:
    if not x.is_floating_point() or len(kernel) > 3:
        return None
    if len(kernel) == 1:  # The op for one dim fixes a symbolic length.
        window = ([1, *each] for each in (kernel, strides, dilations))
        return _max_pool(x.unsqueeze(2), *window).squeeze(2)
    return getattr(functional, f"max_pool{len(kernel)}d")(x, kernel, strides, 0, dilations)


def _sum_pool(
    x: torch.Tensor, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> torch.Tensor:
    if len(kernel) not in (2, 3) or set(dilations) != {1}:
        return None
    return getattr(functional, f"avg_pool{len(kernel)}d")(x, kernel, strides, divisor_override=1)


def _linear(x: torch.Tensor, weights: torch.Tensor, bias: Any) -> torch.Tensor:
    is_whole = statically_known_true(bias.shape[0] == weights.shape[1])
    return functional.linear(x, weights.T, bias) if is_whole else None


def _layer_norm(x: torch.Tensor, scale: Any, bias: Any, axis: int, epsilon: float) -> torch.Tensor:
    dims = tuple(x.shape[axis:])
    if not all(type(n) is int for n in dims):
        return None
    if any(w is not None and tuple(w.shape) != dims for w in (scale, bias)):
        return None
    return functional.layer_norm(x, dims, scale, bias, epsilon)


def _gelu(x: torch.Tensor, how: str, is_only_summed: bool) -> torch.Tensor:
    """With AVX-512, torch's kernel is imprecise in the lower tail, and gives NaN for infinity."""
    if is_only_summed or how == "tanh" or x.dtype == torch.float64:
        return functional.gelu(x, approximate=how)
    wide = x.float()
    return (wide * 0.5 * (torch.erf(wide * 0.5**0.5) + 1)).to(x.dtype)


def _fmod(a: Any, b: Any) -> Any:
    """torch's is NaN where the quotient overflows. So large multiples of `b` are taken first."""
    if a.dtype == torch.float16:
        return torch.fmod(a, b)
    step = 2.0 ** (1000 if a.dtype == torch.float64 else 100)
    return a.fmod(b * step * step).fmod(b * step).fmod(b)


def _in_int64(name: str, compute: Callable[..., Any], *operands: Any) -> Any:
    dtype = operands[0].dtype
    if dtype not in _WIDE_UNSIGNED:
        return compute(*operands)
    wide = [x.to(torch.int64) for x in operands]
    if dtype != torch.uint64 or name in _SAME_BITS_IF_SIGNED:
        result = compute(*wide)
    elif name in ("less", "less_equal", "maximum", "minimum", "max", "min", "order"):
        result = compute(*(x ^ _SIGN for x in wide))  # Flipping the top bit keeps the order.
        result = result ^ _SIGN if name.startswith("m") else result
    else:
        raise Unsupported(f"torch has no {name} for uint64")
    return result if result.dtype == torch.bool or name == "order" else result.to(dtype)


class TorchPrimitives:
    """New tensors are made like `anchor`, so that a traced graph names no device."""

    is_channels_last, convolves_volumes = False, True

    def __init__(self, anchor: Any, *, is_tracing: bool = False) -> None:
        self._anchor, self._is_tracing = anchor, is_tracing
        self._is_nested = False
        self.multiplies_integers = not anchor.is_cuda
        self.fused: dict[str, Callable[..., Any]] = {
            "relu": torch.relu,
            "gelu": _gelu,
            "softmax": torch.softmax,
            "logsoftmax": torch.log_softmax,
            "linear": _linear,
            "layer_norm": _layer_norm,
            "max_pool": _max_pool,
            "sum_pool": _sum_pool,
        }

    def is_at_least(self, a: Size, b: Size) -> bool:
        return bool(statically_known_true(a >= b))

    def smaller(self, a: Size, b: Size) -> Size:
        return torch.sym_min(a, b)

    def larger(self, a: Size, b: Size) -> Size:
        return torch.sym_max(a, b)

    def constant(self, array: Array, dtype: DType) -> Any:
        native = dtype.to("torch")
        if not self._is_tracing:
            return from_numpy(array, self._anchor.device)
        items = array.astype(float if dtype.eps else array.dtype).reshape(-1).tolist()
        if len(set(map(repr, items))) <= 1:
            return self._anchor.new_full(array.shape, items[0] if items else 0, dtype=native)
        # A stored tensor cannot be saved from inside a loop or a branch.
        if len(items) <= _MAX_SPELLED_OUT or self._is_nested:
            parts = [self._anchor.new_full((), item, dtype=native) for item in items]
            return torch.stack(parts).reshape(array.shape)
        stored = torch.tensor(items, dtype=native, device="cpu").reshape(array.shape)
        return self._anchor.new_empty(array.shape, dtype=native).copy_(stored)

    def from_size(self, size: Size, dtype: DType) -> Any:
        return self._anchor.new_full((), size, dtype=torch.int64).to(dtype.to("torch"))

    def is_traced(self, x: torch.Tensor) -> bool:
        return self._is_tracing

    def read(self, x: torch.Tensor) -> Array | None:
        return None if self._is_tracing else to_numpy(x)

    def sizes_in(self, x: torch.Tensor) -> list[Size] | None:
        return list(x.tolist())

    def shape(self, x: torch.Tensor) -> tuple[Size, ...]:
        return tuple(x.shape)

    def dtype(self, x: torch.Tensor) -> DType:
        return parse_dtype(str(x.dtype))

    def refine(self, x: torch.Tensor, dims: Sequence[int | None]) -> None:
        """torch loses no size."""

    def unary(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return _in_int64(name, getattr(torch, _NAMES.get(name, name)), x)

    def binary(self, a: Any, b: Any, name: str) -> Any:
        if name == "fmod" and a.is_floating_point():
            return _fmod(a, b)
        return _in_int64(name, getattr(torch, _NAMES.get(name, name)), a, b)

    def where(self, condition: torch.Tensor, a: Any, b: Any) -> torch.Tensor:
        return torch.where(condition, a, b)

    def cast(self, x: torch.Tensor, dtype: DType) -> torch.Tensor:
        """torch has no kernels for an integer under 8 bits, which is the low bits of a byte."""
        if dtype in CARRIERS:
            return (x & (1 << (dtype.bits or 0)) - 1).view(dtype.to("torch"))
        if (own := self.dtype(x)) in CARRIERS:
            spare, bits = 8 - (own.bits or 0), x.view(torch.int8)
            return bits << spare >> spare if own.signed else bits & (own.max or 0)
        return x.to(dtype.to("torch"))

    def view(self, x: torch.Tensor, dtype: DType) -> torch.Tensor:
        return x.view(dtype.to("torch"))

    def reshape(self, x: torch.Tensor, shape: Sequence[Size]) -> torch.Tensor:
        return x.reshape(shape)

    def broadcast(self, x: torch.Tensor, shape: Sequence[Size]) -> torch.Tensor:
        return x.expand(shape)

    def transpose(self, x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
        return x.permute(order)

    def concat(self, *parts: Any, axis: int) -> Any:
        return torch.cat(parts, axis)

    def slice(self, x: torch.Tensor, axis: int, start: Size, stop: Size, step: int) -> torch.Tensor:
        return torch.ops.aten.slice(x, axis, start, stop, step)

    def flip(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        return _in_int64("add", lambda y: y.flip(axis), x)

    def pad(
        self, x: torch.Tensor, widths: Sequence[tuple[Size, Size]], value: float
    ) -> torch.Tensor:
        return torch.constant_pad_nd(x, [n for pair in widths[::-1] for n in pair], value)

    def take(self, x: torch.Tensor, indices: Any, axis: int) -> torch.Tensor:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return _in_int64("add", lambda y: y.index_select(axis, indices.flatten()), x).reshape(shape)

    def scatter(self, x: torch.Tensor, rows: Any, updates: torch.Tensor, how: str) -> torch.Tensor:
        if how == "none":
            return _in_int64("add", lambda y, new: y.index_put((rows,), new), x, updates)
        places = rows.reshape(rows.shape[0], *[1] * (x.ndim - 1)).expand(updates.shape)
        kind = _SCATTERS[how]
        name = kind.removeprefix("a")
        return _in_int64(name, lambda y, new: y.scatter_reduce(0, places, new, kind), x, updates)

    def arange(self, count: Size) -> Any:
        return self._anchor.new_ones((count,), dtype=torch.int64).cumsum(0) - 1

    def nonzero(self, x: torch.Tensor) -> torch.Tensor:
        return x.nonzero()[:, 0]

    def reduce(self, x: torch.Tensor, name: str, axes: Sequence[int]) -> torch.Tensor:
        def compute(y: Any) -> Any:
            if name != "prod":
                return getattr(y, _SCATTERS.get(name, name))(axes, keepdim=True).to(y.dtype)
            for axis in axes:
                y = y.prod(axis, keepdim=True, dtype=y.dtype)
            return y

        return _in_int64(name, compute, x)

    def argmax(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        return _in_int64("order", lambda y: y.argmax(axis), x)

    def accumulate(self, x: torch.Tensor, name: str, axis: int) -> torch.Tensor:
        return _in_int64(name, lambda y: getattr(y, f"cum{name}")(axis, dtype=y.dtype), x)

    def top_indices(self, x: torch.Tensor, count: Size) -> torch.Tensor:
        order = _in_int64("order", partial(torch.argsort, dim=-1, descending=True, stable=True), x)
        return order.narrow(-1, 0, count)

    def matmul(self, a: Any, b: Any) -> Any:
        return _in_int64("sum", torch.matmul, a, b)

    def einsum(self, *operands: Any, equation: str) -> Any:
        return torch.einsum(equation, *operands).to(operands[0].dtype)

    def conv(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        *bias: Any,
        strides: Sequence[int],
        pads: Sequence[int],
        dilations: Sequence[int],
        groups: int,
    ) -> torch.Tensor:
        convolve = getattr(functional, f"conv{len(pads)}d")
        return convolve(x, weights, bias[0] if bias else None, strides, pads, dilations, groups)

    def random(self, name: str, shape: Sequence[Size], dtype: DType) -> Any:
        like = self._anchor.new_empty(tuple(shape), dtype=dtype.to("torch"))
        return torch.randn_like(like) if name == "normal" else torch.rand_like(like)

    # The public forms of these would compile the interpreter with Dynamo. The ops themselves only
    # trace it, and need each captured value passed in, and each result in memory of its own.

    def _inside(self, anchor: Any, compute: Callable[[], Flat]) -> tuple[Any, ...]:
        outer = self._anchor, self._is_nested
        self._anchor, self._is_nested = anchor, True
        try:
            return tuple(_own(compute()))
        finally:
            self._anchor, self._is_nested = outer

    def _lifted(self, captured: Flat) -> tuple[tuple[Any, ...], Callable[[Sequence[Any]], Flat]]:
        """The anchor and each distinct value, and how to get `captured` back from those."""
        distinct = {id(value): value for value in captured}
        places = [list(distinct).index(id(value)) + 1 for value in captured]
        lifted = (self._anchor.new_zeros((), dtype=torch.float32), *distinct.values())
        return lifted, lambda given: [given[place] for place in places]

    def cond(
        self, condition: torch.Tensor, branches: Sequence[Callable[[Flat], Flat]], captured: Flat
    ) -> Flat:
        lifted, restored = self._lifted(captured)
        dtypes: list[Any] = []

        def run(branch: Callable[[Flat], Flat], *given: Any) -> Any:
            results = self._inside(given[0], lambda: branch(restored(given)))
            dtypes[:] = [x.dtype for x in results]
            return tuple(_differentiable(x, given[0]) for x in results)

        traced = (partial(run, branch) for branch in branches)
        results = torch.ops.higher_order.cond(condition, *traced, lifted)
        return list(map(_from_float, results, dtypes))

    def scan(
        self,
        body: Callable[[Flat, Flat, Flat], tuple[Flat, Flat]],
        state: Flat,
        sequences: Flat,
        captured: Flat,
    ) -> tuple[Flat, Flat]:
        (lifted, restored), held, taken = self._lifted(captured), len(state), len(sequences)
        dtypes: list[Any] = []

        def step(spare: Any, *given: Any) -> Any:
            items, rest = given[held : held + taken], given[held + taken :]
            carried = list(map(_from_float, given[:held], kinds))
            run = partial(body, carried, list(items), restored(rest))
            results = self._inside(rest[0], lambda: [x for part in run() for x in part])
            dtypes[:] = [x.dtype for x in results]
            return [spare.clone(), *(_differentiable(x, spare) for x in results)]

        kinds, spare = [x.dtype for x in state], self._anchor.new_zeros((), dtype=torch.float32)
        # torch 2.8 loses gradients unless the first state follows from all that the steps read.
        for x in (*sequences, *lifted):
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                spare = spare + x[None][:0].sum().float()
        first = [spare, *(_differentiable(x, spare) for x in state)]
        results = torch.ops.higher_order.scan(step, first, sequences, lifted)[1:]
        results = list(map(_from_float, results, dtypes))
        return results[:held], results[held:]

    def loop(self, body: Callable[[Flat, Flat], Flat], state: Flat, captured: Flat) -> Flat:
        (lifted, restored), held = self._lifted(captured), len(state)

        def step(*given: Any) -> Any:
            return self._inside(
                given[held], lambda: body(list(given[:held]), restored(given[held:]))
            )

        while_loop = torch.ops.higher_order.while_loop
        return list(while_loop(lambda *given: given[0].clone(), step, tuple(_own(state)), lifted))


def _as_float(x: torch.Tensor) -> torch.Tensor:
    """float64 cannot hold every 64-bit integer, so one becomes two halves, on a new last axis."""
    if x.dtype in _LONG:
        bits = x.to(torch.int64)
        x = torch.stack([bits.div(2**32, rounding_mode="floor"), bits % 2**32], -1)
    return x if x.is_floating_point() else x.to(torch.float64)


def _from_float(x: torch.Tensor, dtype: Any) -> torch.Tensor:
    if dtype in _LONG:
        high, low = x.to(torch.int64).unbind(-1)
        x = high * 2**32 + low
    return x.to(dtype)


def _differentiable(x: torch.Tensor, zero: Any) -> torch.Tensor:
    """With gradients on, torch's `cond` and `scan` fail unless every result is a float that
    follows from an operand."""
    x = _as_float(x)
    return x - zero.to(x.dtype)


def _own(tensors: Flat) -> Flat:
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]

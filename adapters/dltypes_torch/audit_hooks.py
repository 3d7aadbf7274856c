"""Reports torch's ops to the audit, through a torch function mode."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dltypes.core.dtype_names import parse_dtype
from dltypes.promotion.calls import array_api_call
from dltypes.promotion.ops import OPS
from dltypes.protocols import Array
from dltypes.protocols.audit import Call, Hook, Observer
from dltypes_torch.defaults import default_in
from dltypes_torch.tensors import to_numpy

PACKAGES = ("torch",)
PLUMBING = ("torch.overrides", "torch._tensor", "torch.functional", "torch.utils._device")

# op: torch's other names for it
_NAMES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div truediv true_divide",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift",
    "maximum": "clamp_min",
    "minimum": "clamp_max",
    "concat": "cat concatenate stack hstack vstack",
    "matmul": "mm bmm mv dot outer tensordot einsum addmm baddbmm",
    "abs": "absolute",
    "negative": "neg",
    "bitwise_invert": "invert bitwise_not",
    "max": "amax",
    "min": "amin",
    "cumulative_sum": "cumsum",
    "asarray": "tensor as_tensor",
    "zeros": "empty rand randn",
    "conv": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "attention": "scaled_dot_product_attention",
    "max_pool": "max_pool1d max_pool2d max_pool3d",
    "cast": "to type type_as half bfloat16 float double byte char short int long",
}
_OPS = {op: op for op in OPS} | {name: op for op, names in _NAMES.items() for name in names.split()}
_OPERAND_KEYWORDS = "condition input tensors other exponent fill_value start end step data".split()
# These take only a shape, a device or a dtype from their other tensor.
_LOOKS_ONLY = ("view_as", "expand_as", "reshape_as", "resize_as", "broadcast_tensors")
_NARROW = (torch.float16, torch.int8, torch.uint8, torch.int16, torch.int32)


def as_received(fn: Any, arguments: Any) -> Any:
    return arguments


def values(x: Any, result: Any) -> Array | None:
    while torch._C._functorch.is_gradtrackingtensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    if not is_plain or x.is_meta or x.is_nested or torch._C._functorch.is_batchedtensor(x):
        return None
    with torch._C._DisableFuncTorch():
        return to_numpy(x)


@contextmanager
def reporting_to(observer: Observer) -> Iterator[Mapping[CodeType, Hook]]:
    with ExitStack() as stack:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(list(gpus), device_type="cuda"))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_Reporting(observer))
        yield {}


class _Reporting(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer
        self._retaining: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            self._before_backward(func, args, kwargs)
        try:
            call = _call(name, args, kwargs)
        except (IndexError, KeyError, TypeError, ValueError):
            call = None  # Wrong arguments, which torch is about to refuse.
        result = func(*args, **kwargs)
        if call and result is not NotImplemented:
            self._observer.op(call, result, sys._getframe())
        # Another library's op may have one of torch's names, and other arguments.
        with suppress(AttributeError, IndexError, KeyError, TypeError, ValueError):
            if result is not NotImplemented and (used := default_in(name, args, kwargs, result)):
                self._observer.default(used, sys._getframe())
        if name == "retain_grad":
            self._retaining[id(args[0])] = args[0]
        elif name == "__setitem__":
            self._after_assignment(args[0].dtype, args[2])
        return result

    def _after_assignment(self, dtype: Any, value: Any) -> None:
        """`x[i] = value` casts, and returns nothing."""
        if type(value) in (int, float) and dtype is torch.float16:
            held = torch.tensor(value, dtype=torch.float64, device="cpu")
        elif isinstance(value, torch.Tensor) and dtype in _NARROW and value.dtype is not dtype:
            held = value.detach()
        else:
            return
        self._observer.op(Call("torch", "cast", [value]), held.to(dtype), sys._getframe())

    def _before_backward(self, func: Any, args: Any, kwargs: Any) -> None:
        """Afterwards the graph is gone."""
        loss = next(iter(_tensors(args[:1])), None)
        is_seeded = _tensors(kwargs.get(k) for k in ("gradient", "grad_tensors", "grad_outputs"))
        if loss is None or loss.numel() != 1 or loss.grad_fn is None or is_seeded:
            return

        def gradients(scale: float) -> list[Array]:
            wanted = _tensors(args[1:2]) if func is torch.autograd.grad else _leaves(loss)
            seed = torch.full_like(loss, scale)
            found = torch.autograd.grad(loss, wanted, seed, retain_graph=True, allow_unused=True)
            arrays = (values(g.to_dense(), None) for g in found if g is not None)
            return [array for array in arrays if array is not None]

        # Each pass adds to the `grad` of a tensor that retains it.
        retained = [(x, x.grad) for x in self._retaining.values() if not x.is_leaf]
        self._observer.backward(gradients, parse_dtype(str(loss.dtype)), sys._getframe())
        for x, grad in retained:
            x.grad = grad


def _leaves(loss: Any) -> list[Any]:
    nodes, pending = {loss.grad_fn: None}, [loss.grad_fn]
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in nodes:
                nodes[node] = None
                pending.append(node)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _tensors(nested: Any) -> list[Any]:
    flat = (x for item in nested for x in (item if isinstance(item, list | tuple) else [item]))
    return [x for x in flat if isinstance(x, torch.Tensor)]


def _call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call | None:
    bare, in_place = name.strip("_"), name.endswith("_") and not name.endswith("__")
    given = [*args, *(kwargs[key] for key in _OPERAND_KEYWORDS if key in kwargs)]
    if name.startswith("__") and bare not in _OPS and bare[1:] in _OPS:
        in_place, given = bare[0] == "i", given[::-1] if bare[0] == "r" else given
        bare = bare[1:]
    call = _plain_call(bare, given, kwargs)
    if call is None:
        return None
    held = _tensors(call.operands)
    device = held[0].device.type if held else "cpu"
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        mixed = parse_dtype(str(torch.get_autocast_dtype(device)))
        call = replace(call, mode="torch-cuda" if device == "cuda" else "torch", mixed=mixed)
    if in_place and OPS.get(call.op) in ("arithmetic", "bitwise", "choice", "maths", "unary"):
        # The checks need the operand as it was. Plain float32 has none that does.
        if any(x.dtype != torch.float32 for x in held):
            before = [x.detach().clone() if x is given[0] else x for x in call.operands]
            call = replace(call, operands=before)
        call = replace(call, in_place=True)
    return replace(call, label=bare)


def _plain_call(name: str, given: list[Any], kwargs: Mapping[str, Any]) -> Call | None:
    op, held = _OPS.get(name), _tensors([*given, *kwargs.values()])
    if name in _LOOKS_ONLY:
        return None
    if name == "copy":
        return Call("torch", "cast", given[1:2])
    if name == "masked_fill":
        fill = given[2] if given[2:] else kwargs["value"]
        return Call("torch", "where", [fill, given[0]], {"condition": given[1]})
    if name in ("clamp", "clip"):
        low, high = [*given[1:], None, None][:2]
        low, high = kwargs.get("min", low), kwargs.get("max", high)
        op = "minimum" if low is None else "maximum"
        is_one_sided = low is None or high is None
        return Call(
            "torch", op, [given[0], high if low is None else low], {} if is_one_sided else None
        )
    if name in ("max", "min") and len(held) == 2:
        op = f"{name}imum"
    if mode := kwargs.get("rounding_mode"):
        op = "floor_divide" if mode == "floor" else None
    if op is None or "out" in kwargs:
        return Call("torch", "other", held) if held else None
    if op == "cast":
        return Call("torch", op, given[:1]) if _asks_for_dtype(name, given, kwargs) else None
    if op == "matmul":
        return Call("torch", op, held, None)
    if OPS[op] == "layer":
        return Call("torch", op, [x for x in held if x.is_floating_point()] or held)
    if op == "where":
        is_method = given[0].dtype != torch.bool and len(given) == 3
        given = [given[1], given[0], given[2]] if is_method else [*given, None]
    axis = kwargs.get("dim", kwargs.get("axis", given[1] if given[1:] else None))
    axis = None if isinstance(axis, list | tuple) and not axis else axis  # No dims means all.
    call = array_api_call("torch", op, given, {**kwargs, "axis": axis})
    return replace(call, options=None) if "alpha" in kwargs else call


def _asks_for_dtype(name: str, given: list[Any], kwargs: Mapping[str, Any]) -> bool:
    """`to` may only move a tensor."""
    stated = (*given[1:], kwargs.get("dtype"))
    return name != "to" or any(isinstance(x, torch.dtype | torch.Tensor) for x in stated)

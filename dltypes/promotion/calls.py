"""How an adapter tells the audit of the ops that a user's code runs."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

from dltypes.promotion.namesakes import CENTRE, COUNT, MIDDLE, SHARP, SMOOTH, Setting
from dltypes.promotion.ops import OPS, arity
from dltypes.protocols.audit import Call, Convention, Default, Hook, Observer, Pad, Window

_DTYPE_PARAMETERS = ("dtype", "output_type", "preferred_element_type")
_WRONG_ARGUMENTS = (AttributeError, IndexError, KeyError, TypeError, ValueError)
# From a call's arguments by name: its topic and its setting, where that can make a difference.
Reader = Callable[[Mapping[str, Any]], tuple[str, Setting] | Convention | None]


def code_of(function: Any) -> CodeType:
    code: CodeType = inspect.unwrap(function).__code__
    return code


def arguments(frame: FrameType) -> list[Any]:
    """The values of a frame's positional parameters, and of its `*args`."""
    code, local = frame.f_code, frame.f_locals
    named = [local[name] for name in code.co_varnames[: code.co_argcount]]
    has_rest = code.co_flags & inspect.CO_VARARGS
    rest = local[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]] if has_rest else ()
    return [*named, *rest]


def array_api_call(mode: str, op: str, given: Sequence[Any], named: Mapping[str, Any]) -> Call:
    """From the arguments of a function whose parameters are NumPy's."""
    if op == "cast":
        return Call(mode, op, given[:1])
    if any(named.get(key) is not None for key in _DTYPE_PARAMETERS):
        return _with_stated_dtype(mode, op, given)
    if op == "where":
        if given[1] is None:
            return Call(mode, "nonzero", given[:1])
        return Call(mode, op, given[1:3], {"condition": given[0]})
    if op == "concat":
        parts = given[0] if isinstance(given[0], list | tuple) else ()
        return Call(mode, op, [part for part in parts if type(part) not in (bool, int, float)])
    if op == "linspace" and not all(isinstance(bound, int | float) for bound in given[:2]):
        return Call(mode, "other", given[:2])
    if op == "arange":
        bounds = [value for value in given[:3] if value is not None]
        return Call(mode, op, [max(bounds, key=lambda value: isinstance(value, float))])
    operands = given[1:2] if op == "full" else given[: arity(op)]
    is_altered = any(
        named.get(key) is not None and named[key] is not False
        for key in ("where", "initial", "exclusive", "reverse", "include_initial")
    )
    if is_altered or op == "matmul":
        return Call(mode, op, operands, None)
    return Call(mode, op, operands, {"axis": named.get("axis")} if OPS[op] == "reduction" else {})


def _with_stated_dtype(mode: str, op: str, given: Sequence[Any]) -> Call:
    """A cast of the operands, which are those that give the result its values."""
    if op == "arange":
        first, second, step = [*given, None, None][:3]
        start, stop = (0, first) if second is None else (first, second)
        return Call(mode, "cast", [start, stop, 1 if step is None else step], None, label=op)
    if op in ("sum", "prod", "cumulative_sum", "linspace"):
        return Call(mode, "cast", given[: 2 if op == "linspace" else 1], None, label=op)
    return Call(mode, "cast", {"asarray": given[:1], "full": given[1:2]}.get(op, ()))


def noting_defaults(
    hooks: Mapping[CodeType, Hook],
    observer: Observer,
    framework: str,
    readers: Mapping[Any, Reader],
) -> dict[CodeType, Hook]:
    """The hooks, and with them one that reports the setting of each function in `readers`."""

    def noting(
        read: Reader, hook: Hook | None, frame: FrameType
    ) -> Call | Callable[[Any], None] | None:
        try:
            found = read(frame.f_locals)
        except _WRONG_ARGUMENTS:
            found = None
        if found:
            observer.default(
                found if isinstance(found, Convention) else Default(framework, *found), frame
            )
        return hook(frame) if hook else None

    codes = {code_of(function): read for function, read in readers.items()}
    return {
        **hooks,
        **{code: partial(noting, read, hooks.get(code)) for code, read in codes.items()},
    }


def median_by_mean(shape: Sequence[int], axis: Any) -> tuple[str, str] | None:
    """An odd count has one middle value, on which all agree."""
    axes = range(len(shape)) if axis is None else axis if isinstance(axis, Iterable) else [axis]
    return None if math.prod(shape[each] for each in axes) % 2 else ("median", MIDDLE)


def split_by_count(shape: Sequence[int], count: Any, axis: int) -> tuple[str, str] | None:
    """Unless the count of the parts is also their size."""
    return ("split", COUNT) if isinstance(count, int) and count**2 != shape[axis] else None


def resizing(
    old: Sequence[int], new: Sequence[int], is_nearest: bool, smooths: bool, pixel: str = CENTRE
) -> tuple[str, str] | None:
    """At a whole factor up, all conventions agree."""
    sizes = list(zip(old, new, strict=True))
    if is_nearest:
        return ("nearest resize", pixel) if any(b % a for a, b in sizes if a) else None
    return (
        ("bilinear resize", SMOOTH if smooths else SHARP) if any(b < a for a, b in sizes) else None
    )


def per_axis(value: Any, rank: int) -> tuple[int, ...]:
    """From one number for all the spatial axes, or one for each."""
    numbers = tuple(map(int, value)) if isinstance(value, Iterable) else (int(value),)
    return numbers * rank if len(numbers) == 1 else numbers


def same_window(
    framework: str,
    op: str,
    shape: Sequence[int],
    is_channels_first: bool,
    kernel: Any,
    strides: Any,
    dilations: Any = None,
) -> Window:
    """Of a batch that is padded by SAME. A setting may have entries for batch and channels too."""
    spatial, rank = slice(2, None) if is_channels_first else slice(1, -1), len(shape) - 2
    settings = (
        per_axis(1 if each is None else each, rank) for each in (kernel, strides, dilations)
    )
    kernel, strides, dilations = (each[spatial] if each[rank:] else each for each in settings)
    return Window(framework, op, per_axis(tuple(shape)[spatial], rank), kernel, strides, dilations)


def window_reader(framework: str, op: str) -> Reader:
    """For TensorFlow and Keras, whose functions have several names for each argument."""

    def read(given: Mapping[str, Any]) -> Window | None:
        def first(names: str) -> Any:
            return next((given[n] for n in names.split() if given.get(n) is not None), None)

        if not isinstance(given["padding"], str) or given["padding"].upper() != "SAME":
            return None
        weights = first("filters filter kernel")
        kernel = first("ksize pool_size kernel_size") or weights.shape[:-2]
        strides = first("strides stride") or (1 if op == "conv" else kernel)
        is_first = str(given["data_format"]).startswith(("NC", "channels_first"))
        shape, dilations = first("input inputs value").shape, first("dilations dilation_rate")
        return same_window(framework, op, shape, is_first, kernel, strides, dilations)

    return read


def pad_reader(framework: str, x: str, widths: str) -> Reader:
    """`x` and `widths` are the names of those parameters."""
    return lambda given: pad_by_axis(
        framework, len(given[x].shape), given[widths], given["mode"], given["constant_values"]
    )


def pad_by_axis(framework: str, rank: int, widths: Any, mode: Any, value: Any) -> Pad:
    """From arguments like NumPy's."""
    import numpy as np

    pairs = np.broadcast_to(np.asarray(widths), (rank, 2)).tolist()
    constant = 0 if value is None else np.asarray(value).item()
    return Pad(framework, tuple(map(tuple, pairs)), str(mode).lower(), constant)


@contextmanager
def hooking(hooks: Mapping[CodeType, Hook], observer: Observer) -> Iterator[None]:
    """Watch Python functions through the thread's profiler, so that no framework is patched."""
    pending: list[tuple[FrameType, Call | Callable[[Any], None]]] = []

    def profile(frame: FrameType, event: str, result: Any) -> None:
        if event == "call" and frame.f_code in hooks:
            is_inside_op = pending and isinstance(pending[-1][1], Call)
            if not is_inside_op and (found := _entered(hooks[frame.f_code], frame)):
                pending.append((frame, found))
        elif event == "return" and pending and pending[-1][0] is frame:
            found = pending.pop()[1]
            if not isinstance(found, Call):
                found(result)
            elif result is not None and result is not NotImplemented:
                observer.op(found, result, frame)

    previous: Any = sys.getprofile()
    if hooks:
        sys.setprofile(profile)
    try:
        yield
    finally:
        if hooks:
            sys.setprofile(previous if callable(previous) else None)
        if hooks and hasattr(previous, "enable"):
            previous.enable()  # cProfile's object is no function.


def _entered(hook: Hook, frame: FrameType) -> Call | Callable[[Any], None] | None:
    try:
        return hook(frame)
    except _WRONG_ARGUMENTS:
        return None  # A call with wrong arguments, which the framework is about to refuse.

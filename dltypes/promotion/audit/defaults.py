"""A call that relies on its framework's default, where the target's namesake has another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dltypes.promotion import padding
from dltypes.promotion.audit.lines import Remark
from dltypes.promotion.audit.observations import OpEvent
from dltypes.promotion.namesakes import TOPICS, VALUE_TOPICS
from dltypes.promotion.rules import framework_of
from dltypes.promotion.values import widened
from dltypes.protocols import Array
from dltypes.protocols.audit import Convention, Default, Pad, Window


def _is_rounded_otherwise(x: Array, y: Array) -> Array:
    """Rounding down and toward zero part at a negative quotient that is not whole."""
    return np.asarray(((x < 0) != (y < 0)) & (abs(np.fmod(x, y)) > 0))


# Where the values tell the two settings apart.
_MATTERS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("remainder", "floor_divide", "fmod", "lax.rem"), _is_rounded_otherwise),
    "lax.div": lambda x, y: abs(np.fmod(x, y)) > 0,
    "at[].add": lambda counts: counts > 1,
    "lax.round": lambda x: abs(x) % 2 == 0.5,
}


def other_convention(
    used: Convention, target: str, is_direct: bool, read: Callable[[Any], Array]
) -> Remark | None:
    name = framework_of(target)
    if isinstance(used, Window):
        return _other_window(used, name)
    if isinstance(used, Pad):
        return _other_pad(used, name) if is_direct or used.framework == "torch" else None
    return _other_default(used, name, is_direct, read)


def other_rounding(event: OpEvent, target: str) -> Remark | None:
    """For the ops that have promotion rules, and so are seen already."""
    topic, source = VALUE_TOPICS.get(event.op), framework_of(event.framework)
    if topic is None or not topic.applies(event.dtype):
        return None
    used = Default(source, event.op, topic.frameworks[source].default, event.call.operands)
    return _other_default(used, framework_of(target), True, event.read)


def _other_default(
    used: Default, name: str, is_direct: bool, read: Callable[[Any], Array]
) -> Remark | None:
    """A setting that the user chose is one that they know of."""
    topic = TOPICS.get(used.topic) or VALUE_TOPICS[used.topic]
    here, there = topic.frameworks[used.framework], topic.frameworks.get(name)
    # Inside a model, a layer's call is a library's. Only torch's layers mirror its functions.
    is_layer = used.topic.endswith("_norm") or (topic.is_layer and used.framework == "torch")
    is_users = is_direct or is_layer
    if there is None or not is_users or not used.setting == here.default != there.default:
        return None
    values = (widened(read(operand)) for operand in used.operands)
    if used.topic in _MATTERS and not _MATTERS[used.topic](*values).any():
        return None
    ours, theirs = (topic.text.format(each.default) for each in (here, there))
    message = f"`{used.topic}` {ours} in {used.framework}, and by default {theirs} in {name}"
    return Remark("other-default", message, f"write {there.spellings[here.default]}", used.topic)


def _other_pad(pad: Pad, name: str) -> Remark | None:
    widths = [width for pair in pad.widths for width in pair]
    # Only some frameworks crop, and only NumPy and JAX pad with a statistic.
    if min(widths, default=0) < 0 or not any(widths) or pad.mode not in padding.MODES["numpy"]:
        return None
    source, causes = pad.framework, []
    ours, theirs = padding.ORDERS[source], padding.ORDERS[name]
    # Pairs that are all alike read the same in any order.
    are_alike = len(set(widths) if name == "onnx" and pad.widths[1:] else set(pad.widths)) == 1
    if ours != theirs and not are_alike:
        causes.append(f"takes {ours} in {source}, and {theirs} in {name}")
    own, other = (padding.MODES[each].get(pad.mode) for each in (source, name))
    if own and own != other:
        instead = f"which {name} calls `{other}`" if other else f"which {name} lacks"
        causes.append(f"has the mode `{own}`, {instead}")
    if not causes:
        return None
    hint = f"write {padding.pad_call(name, pad)}"
    return Remark("other-default", f"`pad` {'. It also '.join(causes)}", hint, "pad")


def _other_window(window: Window, name: str) -> Remark | None:
    source, causes = window.framework, []
    if name not in padding.COUNTS_PADDING or name == source:
        return None
    if cause := _misplaced(window, name):
        causes.append(cause)
    is_default = window.counts_padding == padding.COUNTS_PADDING[source]
    is_padded = window.op == "avg_pool" and any(map(any, padding.widths_of(window)))
    if is_padded and is_default and window.counts_padding != padding.COUNTS_PADDING[name]:
        verbs = (
            ("counts", "leaves it out") if window.counts_padding else ("leaves out", "counts it")
        )
        causes.append(f"{verbs[0]} its padding in {source}, and by default {verbs[1]} in {name}")
    if not causes:
        return None
    rest = ", with its other arguments" if window.op == "conv" else ""
    hint = f"write {padding.window_call(name, window)}{rest}"
    return Remark("other-default", f"`{window.op}` {'. It also '.join(causes)}", hint, window.op)


def _misplaced(window: Window, name: str) -> str | None:
    """With a stride, torch's padding of half a kernel is not what the others call SAME."""
    same, is_strided = padding.same_widths(window), max(window.strides) > 1
    if window.padding is None:
        is_uneven = any(before != after for before, after in same)
        # torch's convolutions take "same" at a stride of 1.
        if name != "torch" or not is_uneven or (window.op == "conv" and not is_strided):
            return None
        return f"pads by {same} with SAME in {window.framework}, and torch pads both sides alike"
    halves = tuple((extent - 1) // 2 for extent in window.extents)
    if name in ("torch", "onnx") or window.padding != halves or not any(halves) or not is_strided:
        return None
    if [before for before, _ in same] == list(halves):
        return None
    return f"pads by {padding.widths_of(window)} in torch, and SAME pads by {same} in {name}"

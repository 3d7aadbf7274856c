"""Run a decoder as generation does, to have inputs and logits that its graph is held to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dltypes.core.ports import leaves
from dltypes.protocols import Feeds
from dltypes.protocols.models import Step, Usage
from dltypes_torch.tensors import from_numpy, to_numpy
from dltypes_transformers import caches
from dltypes_transformers.inputs import setting
from dltypes_transformers.probing import Interface, calling, nested
from dltypes_transformers.wrappers import FLAG, PAST, PRESENT, CrossDecoder, Tensors

_PROMPT, _PADDING = 7, 3
# The new tokens at each step. Several at once are what speculative decoding passes.
_STEPS = (1, 1, 3, 1)
_MAX_CACHED_VALUES = 1 << 28
_GENERATED = 8
_BY_TOKEN = ("input_ids", "attention_mask", "position_ids")


def usages(interface: Interface) -> Iterator[Usage]:
    """None that starts at `past = 0` if the caller's specs rule that out."""
    if interface.size_of("past", interface.sizes(past=0)) == 0:
        yield _from_a_prompt(interface)
    for window in sorted({slot.window for slot in interface.wrapper.slots if slot.window}):
        sizes = interface.sizes(past=window - 2, seq=1, batch=1)
        is_reached = interface.size_of("past", sizes) == window - 2 > 0
        if is_reached and is_affordable(interface, window):
            yield _across_window(interface, window, sizes)


def _from_a_prompt(interface: Interface) -> Usage:
    first = _first_step(interface, seq=_PROMPT, batch=2)
    if "attention_mask" in first and first["input_ids"].shape[1] > _PADDING:
        first["attention_mask"][0, :_PADDING] = 0
    if "encoder_attention_mask" in first:
        first["encoder_attention_mask"][0, 1:][-_PADDING:] = 0
    kind = "a left-padded batch" if "attention_mask" in first else "a batch"
    return _decoded(interface, f"{kind} on its own cache", _with_positions(first, 0), None)


def states(interface: Interface) -> Feeds:
    """The cache as a prompt leaves it."""
    wrapper, inputs = interface.wrapper, _first_step(interface, seq=_PROMPT, batch=2)
    with calling(wrapper):
        return _arrays(_as_past(wrapper(**nested(inputs))[PRESENT]))


def _as_past(present: Any) -> Tensors:
    return {".".join(map(str, (PAST, *path))): x for path, x in leaves(present)}


def is_affordable(interface: Interface, window: int) -> bool:
    sizes = (side for slot in interface.wrapper.slots for side in (slot.key, slot.value))
    return window * sum(heads * size for heads, size in sizes) <= _MAX_CACHED_VALUES


def _first_step(interface: Interface, **sizes: int) -> Tensors:
    inputs = interface.make(interface.sizes(past=0, **sizes))
    if FLAG in inputs:
        inputs[FLAG][:] = False
    return inputs


def _with_positions(inputs: Tensors, past: int) -> Tensors:
    """Padding takes no position."""
    if "position_ids" not in inputs:
        return inputs
    tokens = inputs["input_ids"]
    mask = inputs.get("attention_mask", tokens.new_ones(len(tokens), past + tokens.shape[1]))
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
    return inputs | {"position_ids": positions.to(inputs["position_ids"].dtype)}


def _next_step(inputs: Tensors, tokens: torch.Tensor, past: int) -> Tensors:
    """Without the cache."""
    step = _without_cache(inputs) | {"input_ids": tokens.to(inputs["input_ids"].dtype)}
    if (mask := inputs.get("attention_mask")) is not None:
        step["attention_mask"] = torch.cat([mask, mask.new_ones(tokens.shape)], 1)
    if FLAG in inputs:
        step[FLAG] = torch.ones_like(inputs[FLAG])
    return _with_positions(step, past)


def _without_cache(inputs: Tensors) -> Tensors:
    return {name: value for name, value in inputs.items() if not name.startswith(PAST)}


def _decoded(interface: Interface, name: str, inputs: Tensors, cache: Any) -> Usage:
    """The logits come from the model on a cache of its own kind, and not through the wrapper."""
    steps, names = [], [n for n in interface.signature.inputs if n.startswith(PAST)]
    past = inputs[names[0]].shape[2]
    for count in (*_STEPS, None):
        with calling(interface.wrapper):
            outputs = interface.wrapper.step(_without_cache(inputs), cache)
        cache, logits = caches.cache_in(outputs), outputs["logits"]
        steps.append(Step(_arrays(inputs), to_numpy(logits)))
        past += inputs["input_ids"].shape[1]
        sizes = interface.sizes(past=past, batch=len(logits), seq=count or 1)
        if count is None or interface.size_of("past", sizes) != past:
            break
        ranked = logits[:, -1, : interface.rows.get("input_ids")].argsort(descending=True)
        picked = torch.arange(interface.size_of("seq", sizes)) % ranked.shape[1]
        inputs = _next_step(inputs, ranked[:, picked], past)
    return Usage(name, steps, {each: each.replace(PAST, PRESENT, 1) for each in names})


def _across_window(interface: Interface, window: int, sizes: Mapping[str, int]) -> Usage:
    """Both sides start just short of the window, from a short prompt's cache that is repeated."""
    wrapper, past = interface.wrapper, window - 2
    first = _first_step(interface, seq=_PROMPT, batch=1)
    with calling(wrapper):
        present = wrapper(**nested(first))[PRESENT]
        one_token = {name: first[name][:, :1] for name in first if name in _BY_TOKEN}
        short = caches.cache_in(wrapper.step(_without_cache(first) | one_token, None))
        short.reset()
        inputs = interface.make(sizes)
        for index, (slot, pair) in enumerate(zip(wrapper.slots, present, strict=True)):
            own = pair.get("decoder", pair)
            picked = torch.arange(past) % own["key"].shape[2]
            keys, values = own["key"][:, :, picked], own["value"][:, :, picked]
            caches.sides_of(short)[0].update(keys, values, slot.layer)
            stem = f"{PAST}.{index}.decoder" if "decoder" in pair else f"{PAST}.{index}"
            inputs |= {f"{stem}.key": keys, f"{stem}.value": values}
    return _decoded(interface, f"its own cache across a window of {window}", inputs, short)


def step_from(interface: Interface, prompt: Feeds, is_first: bool) -> Feeds:
    """One whole call of the decoder, from real tokens or real inputs of its encoder.

    Unless it `is_first`, the earlier half of the tokens is in its cache.
    """
    wrapper = interface.wrapper
    given = {name: from_numpy(array, wrapper.device) for name, array in prompt.items()}
    if isinstance(wrapper, CrossDecoder):
        given = _generated(wrapper, given)
    tokens = given["input_ids"]
    past = 0 if is_first or not wrapper.slots else tokens.shape[1] // 2
    inputs = _first_step(interface, batch=len(tokens))
    mask = given.pop("attention_mask", torch.ones_like(tokens))
    inputs |= {name: value for name, value in given.items() if name in inputs}

    def with_tokens(start: int, stop: int) -> Tensors:
        masks = {"attention_mask": mask[:, :stop]} if "attention_mask" in inputs else {}
        return _with_positions(inputs | masks | {"input_ids": tokens[:, start:stop]}, start)

    if past:
        with calling(wrapper):
            present = wrapper(**nested(with_tokens(0, past)))[PRESENT]
        inputs |= _as_past(present)
        if FLAG in inputs:
            inputs[FLAG][:] = True
    return _arrays(with_tokens(past, tokens.shape[1]))


def _generated(wrapper: CrossDecoder, given: Tensors) -> Tensors:
    """The encoder's states, and the first tokens that greedy decoding gives for them."""
    model = wrapper.model
    with calling(wrapper):
        states = model.get_encoder()(**given, return_dict=True)["last_hidden_state"]
        inputs = {"encoder_hidden_states": states}
        if "attention_mask" in given:
            inputs["encoder_attention_mask"] = given["attention_mask"]
        start = getattr(model.generation_config, "decoder_start_token_id", None)
        start = setting(model.config, "decoder_start_token_id") or 0 if start is None else start
        tokens = torch.full((len(states), 1), start, device=states.device)
        for _ in range(_GENERATED - 1):
            logits = wrapper.step(inputs | {"input_ids": tokens}, None)["logits"]
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
    return inputs | {"input_ids": tokens}


def _arrays(inputs: Tensors) -> Feeds:
    return {name: to_numpy(value.contiguous()) for name, value in inputs.items()}

"""Between transformers' cache objects and the plain tensors that a graph takes and returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

Pair = Mapping[str, torch.Tensor]
_KEYS_AND_VALUES = (DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class Slot(NamedTuple):
    """A layer that has keys and values, with their `(heads, size)`."""

    layer: int
    of_layers: int
    key: tuple[int, int]
    value: tuple[int, int]
    window: int | None


class _WholeLayer(DynamicLayer):  # type: ignore[misc]
    """Keeps every token, so one graph serves at any length. The mask applies a sliding window."""

    def __init__(self, pair: Pair | None) -> None:
        super().__init__()
        if pair is not None:
            self.keys, self.values, self.is_initialized = pair["key"], pair["value"], True
            self.dtype, self.device = self.keys.dtype, self.keys.device

    def get_seq_length(self) -> Any:
        # The base class asks whether it is empty, which would rule that out while tracing.
        return self.keys.shape[-2] if self.is_initialized else 0


def cache_in(outputs: Any) -> Any:
    values = outputs.values() if isinstance(outputs, Mapping) else ()
    return next((value for value in values if isinstance(value, cache_utils.Cache)), None)


def sides_of(cache: Any) -> list[Any]:
    """The cache of self-attention, and that of cross-attention if there is one."""
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def slots_of(cache: Any, batch: int, length: int | None) -> list[Slot]:
    """Empty unless the cache is nothing but keys and values for each of `length` tokens."""
    if not isinstance(cache, DynamicCache):
        return []
    slots = []
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, cache_utils.DummyLayer):  # It reads an earlier layer's keys.
            continue
        if type(layer) not in _KEYS_AND_VALUES:
            return []
        if layer.is_initialized:
            window, pair = getattr(layer, "sliding_window", None), (layer.keys, layer.values)
            if any(x.dim() != 4 or len(x) != batch for x in pair):
                return []
            if not window and length not in (None, layer.keys.shape[2]):
                return []
            key, value = (tuple(x.shape[1::2]) for x in pair)
            slots.append(Slot(index, len(cache.layers), key, value, window))
    return slots


def filled(slots: Sequence[Slot], pairs: Sequence[Pair]) -> DynamicCache:
    by_layer = {slot.layer: pair for slot, pair in zip(slots, pairs, strict=False)}
    cache = DynamicCache()
    cache.layers = [_WholeLayer(by_layer.get(index)) for index in range(slots[0].of_layers)]
    return cache


def contents(slots: Sequence[Slot], cache: Any) -> list[Pair]:
    layers = (cache.layers[slot.layer] for slot in slots)
    return [{"key": layer.keys, "value": layer.values} for layer in layers]

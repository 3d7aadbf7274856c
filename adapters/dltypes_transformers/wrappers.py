"""Modules that take and return only tensors, under the names that the graphs have."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree
from transformers.cache_utils import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from dltypes.core.signature import Signature
from dltypes_torch.guards import state_limits
from dltypes_transformers import caches
from dltypes_transformers.caches import Slot
from dltypes_transformers.sentences import EMBEDDING, TOKENS

Tensors = dict[str, Any]
PAST, PRESENT, FLAG = "past_key_values", "present", "use_cache_branch"


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


class Wrapper(torch.nn.Module):  # type: ignore[misc]
    """`options` are the arguments that are no tensors."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        usual = {"use_cache": False} if takes(model, "use_cache") else {}
        if not getattr(getattr(model, "config", None), "return_dict", True):
            usual["return_dict"] = True
        self.options = usual | dict(options)
        # The fields of the model's output that are returned. None stands for all its tensors.
        self.fields: Sequence[str] | None = None
        # A decoder's layers that have a cache, and what a prompt for it consists of.
        self.slots: Sequence[Slot] = ()
        self.prompt: Signature | None = None

    def forward(self, **inputs: Any) -> Tensors:
        return self.chosen(self.model(**inputs, **self.options))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def declare(self, inputs: Signature) -> None:
        """Name the arguments, since torch's tracer gives no dynamic dims to what `**` gathers."""
        names = dict.fromkeys(name.partition(".")[0] for name in inputs.inputs)
        forward = partial(type(self).forward, self)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])

        def named(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs).arguments
            if torch.compiler.is_exporting():
                # Otherwise each layer's cache has symbols of its own, and tracing is far slower.
                state_limits(Signature(inputs.inputs), pytree.tree_leaves(dict(arguments)))
            return forward(**arguments)

        named.__signature__ = signature  # type: ignore[attr-defined]
        self.__dict__["forward"] = named

    def chosen(self, outputs: Any) -> Tensors:
        if not isinstance(outputs, Mapping):
            tensors = filter(torch.is_tensor, pytree.tree_leaves(outputs))
            outputs = {f"output_{index}": x for index, x in enumerate(tensors)}
        if self.fields is not None:
            return {name: outputs[name] for name in self.fields}
        return {
            name: value
            for name, value in outputs.items()
            if torch.is_tensor(value) or self.options.get(f"output_{name}")
        }


class SentenceEncoder(Wrapper):
    def __init__(self, model: Any, options: Mapping[str, Any], modules: Sequence[Any]) -> None:
        super().__init__(model, options)
        self.pooling = torch.nn.Sequential(*modules)

    def forward(self, **inputs: Any) -> Tensors:
        outputs = self.model(**inputs, **self.options)
        tokens = outputs["last_hidden_state"]
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        features = self.pooling({TOKENS: tokens, "attention_mask": mask})
        return self.chosen({**outputs, EMBEDDING: features[EMBEDDING]})


class Decoder(Wrapper):
    """With no `slots`, it has no cache."""

    def forward(self, **inputs: Any) -> Tensors:
        if not self.slots:
            return self.chosen(self.model(**self.arguments(inputs), **self.options))
        cache = caches.filled(self.slots, inputs.pop(PAST))
        outputs = self.step(inputs, cache)
        return self.chosen(outputs) | {PRESENT: caches.contents(self.slots, cache)}

    def arguments(self, inputs: Tensors) -> Tensors:
        return inputs

    def step(self, inputs: Tensors, cache: Any) -> Any:
        """The model's own output. With None for `cache`, it makes its own kind of cache."""
        keyword = "cache" if takes(self.model, "cache") else PAST
        cached = {"use_cache": True} | ({} if cache is None else {keyword: cache})
        return self.model(**self.arguments(inputs), **self.options | cached)


class CrossDecoder(Decoder):
    """The decoder of an encoder-decoder."""

    cross_slots: Sequence[Slot] = ()
    # What the encoder returns, since some decoders read more fields than the hidden states.
    encoded: type = BaseModelOutput

    def forward(self, **inputs: Any) -> Tensors:
        if not self.slots:
            return super().forward(**inputs)
        own, cross = zip(
            *((pair["decoder"], pair["encoder"]) for pair in inputs[PAST]), strict=True
        )
        # The trace is of a step that has a past and computes the encoder's keys. `merging.py`
        # then adds to the graph what these branches do.
        if torch.compiler.is_exporting():
            cross = ()
        elif not inputs[FLAG]:
            own, cross = tuple({k: x[:, :, :0] for k, x in pair.items()} for pair in own), ()
        elif cross[0]["key"].shape[2] != inputs["encoder_hidden_states"].shape[1]:
            cross = ()
        sides = caches.filled(self.slots, own), caches.filled(self.cross_slots, cross)
        outputs = self.step(inputs, EncoderDecoderCache(*sides))
        pairs = zip(*map(caches.contents, (self.slots, self.cross_slots), sides), strict=True)
        return self.chosen(outputs) | {PRESENT: [{"decoder": a, "encoder": b} for a, b in pairs]}

    def arguments(self, inputs: Tensors) -> Tensors:
        arguments = {
            "decoder_input_ids": inputs["input_ids"],
            "encoder_outputs": self.encoded(last_hidden_state=inputs["encoder_hidden_states"]),
        }
        if "encoder_attention_mask" in inputs:
            arguments["attention_mask"] = inputs["encoder_attention_mask"]
        return arguments

"""The graphs of a model: one pass, a decoder with a cache, or an encoder and a decoder."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dltypes.core.finding import Finding
from dltypes.core.parse import parse_spec
from dltypes.core.signature import Signature
from dltypes.errors import RunError, UsageError, closest, listing
from dltypes.inference.signatures import from_parts
from dltypes.protocols import Feeds, Tracing
from dltypes_transformers import caches, inputs
from dltypes_transformers.caches import Slot
from dltypes_transformers.inputs import Inputs, setting
from dltypes_transformers.loading import Pretrained
from dltypes_transformers.probing import (
    Interface,
    calling,
    first_that_runs,
    needs_missing_weights,
    with_callers_limits,
    with_callers_specs,
    with_position_limit,
)
from dltypes_transformers.sentences import EMBEDDING
from dltypes_transformers.tasks import ANY_INPUT, FEATURE_EXTRACTION, TEXT, Task
from dltypes_transformers.wrappers import (
    FLAG,
    PAST,
    CrossDecoder,
    Decoder,
    SentenceEncoder,
    Wrapper,
    takes,
)

WHOLE, ENCODER, DECODER = "model", "encoder_model", "decoder_model_merged"
_FLAGS = "use_cache output_attentions output_hidden_states output_router_logits".split()
_TARGETS = re.compile("label|(start|end)_positions")
_MEDIA = {"pixel_values": "pictures", "input_features": "audio", "input_values": "audio"}


def graph_names(config: Any, task: Task) -> tuple[str, ...]:
    return (ENCODER, DECODER) if task.generates and config.is_encoder_decoder else (WHOLE,)


class Graphs:
    """`pooling` has the modules that make a sentence embedding."""

    def __init__(self, source: Pretrained, tracing: Tracing, pooling: Sequence[Any] = ()) -> None:
        self._source, self._tracing, self._pooling = source, tracing, pooling
        self._options = dict(tracing.kwargs or {})
        self.findings: list[Finding] = []
        # `forward` takes any keyword, and would ignore a misspelt one.
        known = [*inspect.signature(source.model.forward).parameters, *_FLAGS]
        for key in (key for key in self._options if key not in known):
            if similar := closest(key, known):
                raise UsageError(f"the model has no argument `{key}`", f"did you mean `{similar}`?")

    def interface(self, name: str) -> Interface:
        if name == ENCODER:
            found = self._encoder(self._tracing)
        elif name == DECODER:
            found = self._cross_decoder()
        else:
            found = self._decoder() if self._source.task.generates else self._one_pass()
        return with_callers_limits(with_position_limit(found), self._tracing.require)

    def _encoder(self, tracing: Tracing) -> Interface:
        model, task = self._source.model, self._source.task
        options = {key: value for key, value in self._options.items() if key != "use_cache"}
        wrapper = Wrapper(model.get_encoder(), options)
        found: Iterator[Inputs] = inputs.candidates(model, task.takes, self._source.processor)
        if task.takes != TEXT and task.generates:
            # A decoder gets no mask for pictures or audio, so padding cannot be hidden from it.
            found = (each for each in found if len(each.specs) == 1)
        return self._probed(wrapper, found, ("last_hidden_state",), tracing)

    def _one_pass(self) -> Interface:
        model, task = self._source.model, self._source.task
        returns, wrapper = task.returns, Wrapper(model, self._options)
        has_decoder = (
            takes(model, "decoder_input_ids") and "decoder_input_ids" not in self._declared
        )
        if task.name == FEATURE_EXTRACTION.name and has_decoder:
            wrapper = Wrapper(model.get_encoder(), self._options)
        if self._pooling:
            wrapper = SentenceEncoder(wrapper.model, self._options, self._pooling)
            returns = ("last_hidden_state", EMBEDDING)
        found = inputs.candidates(model, task.takes, self._source.processor)
        return self._probed(wrapper, found, returns, self._tracing)

    @property
    def _declared(self) -> Mapping[str, Any]:
        return self._tracing.declared.inputs if self._tracing.declared else {}

    def _probed(
        self,
        wrapper: Wrapper,
        candidates: Iterable[Inputs],
        returns: Sequence[str],
        tracing: Tracing,
    ) -> Interface:
        """With the wrapper's outputs chosen."""
        if (columns := tracing.batch) is not None:
            candidates = (_as_in_data(each, columns, wrapper.model) for each in candidates)
        interface, outputs = first_that_runs(wrapper, candidates, tracing)
        asked = [key[7:] for key, on in self._options.items() if on and key.startswith("output_")]
        for name in (name for name in asked if not len(outputs.get(name, ()))):
            hint = 'leave it out; for attentions, load the model with attn_implementation="eager"'
            raise UsageError(f"the model returns nothing for `output_{name}`", hint)
        fields = [name for name in returns if name in outputs] or [*outputs]
        if self._source.missing:
            fields = self._with_weights(fields, outputs)
        wrapper.fields = [*dict.fromkeys([*fields, *asked])]
        return interface

    def _with_weights(self, fields: list[str], outputs: Mapping[str, Any]) -> list[str]:
        """Without a pooler that the checkpoint never had. Other outputs need their weights."""
        random = [name for name in fields if needs_missing_weights(outputs[name])]
        if random and (random == fields or random != ["pooler_output"]):
            config, task = self._source.model.config, self._source.task
            message = f"the checkpoint has no weights for {listing(self._source.missing, 3)}"
            saved = f"it is a {config.architectures[0]}, so " if config.architectures else ""
            raise UsageError(
                f"{message}, so `{random[0]}` would be random",
                f"{saved}choose another --task than `{task.name}`, or a checkpoint trained for it",
            )
        return [name for name in fields if name not in random]

    def _decoder(self) -> Interface:
        model, task = self._source.model, self._source.task
        if task.takes != TEXT:
            raise UsageError(
                f"a {type(model).__name__} is a language model with other inputs among its tokens",
                "dltypes has no layout for those; --task text-generation may convert it for text",
            )
        if media := next((kind for name, kind in _MEDIA.items() if takes(model, name)), None):
            message = f"the model also takes {media}, and the result takes only text"
            self.findings.append(Finding("text-only", message, "convert its encoder by itself"))
        wrapper, plain = Decoder(model, self._options), inputs.text(model)
        specs = {name: spec for name, spec in plain.specs.items() if name != "token_type_ids"}
        rows = {}
        if takes(model, "position_ids"):
            specs["position_ids"] = specs["input_ids"]
            rows["position_ids"] = setting(model.config, "max_position_embeddings") or 2048
        plain = replace(plain, specs=specs, rows=rows)
        tokens = dict.fromkeys(("input_ids", "attention_mask"), specs["input_ids"])
        wrapper.prompt = from_parts(tokens, None, (), None)
        probe = self._probed(wrapper, [plain], task.returns, Tracing())
        if not (slots := self._slots(probe)[:1]):
            return with_callers_specs(probe, self._tracing.declared)
        wrapper.slots = slots[0]
        cached = _with_past(plain, {"": (wrapper.slots, "past")})
        if "attention_mask" in specs:
            cached = cached.plus({"attention_mask": "int64[batch, past + seq]"})
        return self._if_it_runs(Interface.of(wrapper, cached), probe)

    def _cross_decoder(self) -> Interface:
        model, task = self._source.model, self._source.task
        encoder = self._encoder(Tracing(batch=self._tracing.batch))
        with calling(model):
            encoded = encoder.wrapper.model(**encoder.make(encoder.usual), return_dict=True)
        _, length, width = encoded["last_hidden_state"].shape
        wrapper = CrossDecoder(model, self._options)
        wrapper.encoded, wrapper.prompt = type(encoded), Signature(encoder.signature.inputs)
        specs = {
            "input_ids": "int64[batch, seq]",
            "encoder_hidden_states": f"float32[batch, encoder_seq, {width}]",
        }
        if task.takes == TEXT and "attention_mask" in encoder.signature.inputs:
            specs["encoder_attention_mask"] = "int64[batch, encoder_seq]"
        usual = {"batch": 2, "seq": 6, "encoder_seq": length}
        vocabulary = setting(model.config.get_text_config(decoder=True), "vocab_size")
        traced = {"batch": 3, "seq": 6, "encoder_seq": 11}
        plain = Inputs(specs, usual, traced, rows={"input_ids": vocabulary} if vocabulary else {})
        probe = self._probed(wrapper, [plain], task.returns, Tracing())
        slots = self._slots(probe)
        if len(slots) == 2 and len(slots[0]) == len(slots[1]):
            wrapper.slots, wrapper.cross_slots = slots
            sides = {"decoder.": (slots[0], "past"), "encoder.": (slots[1], "encoder_past")}
            cached = _with_past(plain, sides).plus({FLAG: "bool[1]"})
            return self._if_it_runs(Interface.of(wrapper, cached), probe)
        return self._without_cache(probe, "it is not keys and values for both kinds of attention")

    def _slots(self, probe: Interface) -> list[list[Slot]]:
        """For each side of the cache that the model makes by itself."""
        if self._options.get("use_cache") is False:
            return []
        cache = None
        with suppress(RunError), calling(probe.wrapper):
            cache = caches.cache_in(probe.wrapper.step(probe.make(probe.usual), None))
        lengths = probe.usual["seq"], None
        sides = zip(caches.sides_of(cache), lengths, strict=False)
        found = [caches.slots_of(side, probe.usual["batch"], length) for side, length in sides]
        if not found[0] and type(probe.wrapper) is Decoder:
            self._without_cache(probe, "it is not keys and values" if cache else "it has none")
        return [slots for slots in found if slots] if found[0] else []

    def _if_it_runs(self, cached: Interface, plain: Interface) -> Interface:
        try:
            cached.run(cached.traced)
        except RunError as error:
            return self._without_cache(plain, f"it fails on one that is passed in: {error.message}")
        return with_callers_specs(cached, self._tracing.declared)

    def _without_cache(self, plain: Interface, cause: str) -> Interface:
        plain.wrapper.slots = ()
        if self._options.get("use_cache") is not False:
            message = f"the result has no KV cache, since {cause}"
            hint = "pass the whole sequence at each step"
            self.findings.append(Finding("no-cache", message, hint))
        return with_callers_specs(plain, self._tracing.declared)


def _with_past(plain: Inputs, sides: Mapping[str, tuple[Sequence[Slot], str]]) -> Inputs:
    specs = {}
    for index in range(len(next(iter(sides.values()))[0])):
        for side, (slots, length) in sides.items():
            for name, (heads, size) in (("key", slots[index].key), ("value", slots[index].value)):
                specs[f"{PAST}.{index}.{side}{name}"] = f"float32[batch, {heads}, {length}, {size}]"
    lengths = [length for _, length in sides.values()]
    return replace(
        plain.plus(specs),
        usual={**plain.usual, **dict.fromkeys(lengths, 0)},
        traced={**plain.traced, **dict(zip(lengths, (4, 7), strict=False))},
        limits=tuple(f"{length} >= 0" for length in lengths),
    )


def _as_in_data(candidate: Inputs, columns: Feeds, model: Any) -> Inputs:
    """Real data says which of the optional inputs its owner passes."""
    specs = {n: spec for n, spec in candidate.specs.items() if n in columns or n in ANY_INPUT}
    main = next(iter(specs))
    # An axis as long as the main input's is the same dim.
    known = list(
        zip(
            parse_spec(specs[main]).shape or (),
            columns[main].shape if main in columns else (),
            strict=False,
        )
    )
    for name, column in columns.items():
        if name not in specs and takes(model, name) and not _TARGETS.search(name):
            dims = [
                known[axis][0] if axis < len(known) and known[axis][1] == size else size
                for axis, size in enumerate(column.shape)
            ]
            dtype = {"f": "float32", "b": "bool"}.get(column.dtype.kind, "int64")
            specs[name] = f"{dtype}[{', '.join(map(str, dims))}]"
    return replace(candidate, specs=specs)

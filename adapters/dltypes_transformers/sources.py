"""A transformers model as the source of a conversion."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np
import torch
import transformers

from dltypes.core.declare import declare
from dltypes.core.finding import Finding
from dltypes.core.ports import Port, map_specs
from dltypes.core.signature import Signature, name_anonymous_dims
from dltypes.core.spec import TensorSpec
from dltypes.errors import DLTypesError, RunError, SpecError, UsageError, did_you_mean, listing
from dltypes.protocols import Feeds, Tracing
from dltypes.protocols.models import Step, Usage, fixed_size
from dltypes.symbolic.constraint import Comparison
from dltypes.symbolic.dim import symbol
from dltypes.system.progress import progress
from dltypes_torch.isolation import evaluating, quietly
from dltypes_torch.models import program_signature
from dltypes_torch.sources import EVAL_MODE, TorchSource, to_numpy
from dltypes_torch.tracing import trace
from dltypes_transformers import decoding, loading, sentences
from dltypes_transformers.graphs import DECODER, ENCODER, Graphs, graph_names
from dltypes_transformers.loading import Pretrained
from dltypes_transformers.probing import Interface
from dltypes_transformers.wrappers import FLAG, PAST, PRESENT

if TYPE_CHECKING:
    import onnx_ir as ir

__all__ = ["graphs", "is_model", "open_file", "open_live", "save_config", "to_numpy"]

_DECODERS_OWN = {"past", "encoder_seq", "encoder_past"}


def is_model(model: Any) -> bool:
    return isinstance(_parts(model)[0], transformers.PreTrainedModel)


def _parts(model: Any) -> tuple[Any, list[Any]]:
    """The transformer, and the modules that a SentenceTransformer has after it."""
    if isinstance(model, transformers.PreTrainedModel) or not hasattr(model, "children"):
        return model, []
    first, *rest = [*model.children()] or [None]
    return getattr(first, "auto_model", None), rest


def graphs(source: Any, trust: bool, tracing: Tracing) -> list[Tracing]:
    if isinstance(source, Path):
        config, task = loading.load_config(source, trust, tracing.task)
    else:
        model, _ = _parts(source)
        config, task = model.config, loading.live_task(model, tracing.task)
    names = graph_names(config, task)
    if tracing.name is not None and tracing.name not in names:
        hint = did_you_mean(tracing.name, names, f"it has {listing(names)}")
        raise UsageError(f"no signature `{tracing.name}`", hint)
    if tracing.name is not None or len(names) == 1:
        return [replace(tracing, name=tracing.name or names[0])]
    # The caller's specs are the encoder's, and so is each limit unless it names a decoder's dim.
    later = tuple(limit for limit in tracing.require if limit.symbols & _DECODERS_OWN)
    first = tuple(limit for limit in tracing.require if limit not in later)
    return [
        replace(tracing, name=ENCODER, require=first),
        replace(tracing, name=DECODER, require=later, declared=None),
    ]


def save_config(model: Any, folder: Path) -> Path | None:
    model, _ = _parts(model)
    with quietly():
        model.config.to_json_file(folder / "config.json")
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
    return loading.origin(model)


@contextmanager
def open_file(path: Path, trust: bool, tracing: Tracing) -> Iterator[TransformersSource]:
    pooling = sentences.load_modules(path) if tracing.task is None else []
    source = loading.load(path, trust, tracing.task)
    yield _traced(source, tracing, pooling if source.task.name == "feature-extraction" else [])


@contextmanager
def open_live(model: Any, tracing: Tracing) -> Iterator[TransformersSource]:
    transformer, pooling = _parts(model)
    if any(weight.dtype != torch.float32 for part in pooling for weight in part.parameters()):
        pooling = [copy.deepcopy(part).float() for part in pooling]
    if pooling and (size := getattr(model, "truncate_dim", None)):
        pooling.append(sentences.Truncate(size))
    with evaluating(model) as was_training:
        source = _traced(loading.adopt(transformer, tracing.task), tracing, pooling)
        source.findings += [EVAL_MODE] if was_training else []
        yield source


def _traced(source: Pretrained, tracing: Tracing, pooling: Sequence[Any]) -> TransformersSource:
    progress("finding what the model takes")
    found = Graphs(source, tracing, pooling)
    try:
        interface = found.interface(str(tracing.name))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, DLTypesError):
            raise
        message = f"it lacks a part that such models have: {type(error).__name__}: {error}"
        raise RunError(message, "wrap it in a module of your own, and pass `inputs`") from error
    progress("tracing the model")
    try:
        traced = TransformersSource(interface)
    except (RunError, SpecError) as error:
        if not interface.doubtful:
            raise
        traced = TransformersSource(interface.pinned(error.message))
    traced.findings += [*found.findings, *source.findings]
    if source.widened_from:
        message = f"its weights are stored in {source.widened_from}, and were widened to float32"
        hint = "for a smaller file, pass --dtype float16"
        traced.findings.append(Finding("widened-weights", message, hint))
    return traced


class TransformersSource(TorchSource):
    def __init__(self, interface: Interface) -> None:
        self._interface, own = interface, interface.signature
        shapes = interface.shapes(interface.traced).items()
        example = {name: np.broadcast_to(False, shape) for name, shape in shapes}
        limits = tuple(limit for limit in own.constraints if limit.holds(interface.traced))
        free = replace(own, constraints=limits)
        interface.wrapper.declare(own)
        try:
            with _symbolic_len(interface.wrapper.model):
                program = trace(interface.wrapper, Tracing(free, batch=example))
        except RunError as error:
            name = type(interface.wrapper.model).__name__
            hint = "fix the dims that it cannot vary with --input, or use another architecture"
            raise RunError(error.message.replace("the module", name, 1), hint) from error
        signature = declare(name_anonymous_dims(program_signature(program)), own)
        if FLAG in own.inputs:
            signature = replace(signature, outputs=map_specs(signature.outputs, _of_either_branch))
        super().__init__(program, signature, interface.wrapper, real_examples=False)
        # One size that the tracer rules out may yet be shown to work.
        for limit in signature.constraints:
            is_gap = isinstance(limit, Comparison) and limit.relation == "!="
            is_on_media = limit.symbols <= {*interface.doubtful} and not is_gap
            if is_on_media and not limit.holds(interface.usual):
                raise RunError(f"its trace holds only where `{limit}`, and not at its usual size")
        if interface.why_fixed:
            self.findings.append(fixed_size(signature, interface.why_fixed))
        for window in {slot.window for slot in interface.wrapper.slots}:
            if window and not decoding.is_affordable(interface, window):
                message = f"not compared past its window of {window}, which takes too much memory"
                hint = "pass inputs of that size with --data"
                self.findings.append(Finding("untested-size", message, hint))

    def index_limits(self) -> Mapping[str, int]:
        rows = {n: rows for n, rows in self._interface.rows.items() if n in self.signature.inputs}
        return rows | dict(super().index_limits())

    def states(self) -> Feeds:
        return decoding.states(self._interface) if self._interface.wrapper.slots else {}

    def usages(self) -> Sequence[Usage]:
        interface = self._interface
        if interface.wrapper.slots:
            return list(decoding.usages(interface)) or [Usage("its own cache", [], {PAST: PRESENT})]
        feeds = {name: to_numpy(x) for name, x in interface.make(interface.usual).items()}
        return [Usage("", [Step(feeds, None)], {})]

    def has_doubtful_dims(self) -> bool:
        return bool(self._interface.doubtful)

    def prompt(self) -> Signature | None:
        return self._interface.wrapper.prompt

    def step_from(self, prompt: Feeds, is_first: bool) -> Feeds:
        return decoding.step_from(self._interface, prompt, is_first)

    def export_onnx(self) -> ir.Model:
        from dltypes_transformers.fusing import divide_by_roots

        model = super().export_onnx()
        divide_by_roots(model.graph)
        if FLAG in self.signature.inputs:
            from dltypes_transformers.merging import add_cache_branch

            add_cache_branch(model, [*self.signature.inputs], [*self.signature.outputs])
        return model


@contextmanager
def _symbolic_len(model: Any) -> Iterator[None]:
    """Python makes an int of `len(x)`, which would fix the batch. `x.shape[0]` is the same."""

    def length(x: Any) -> Any:
        return x.shape[0] if torch.is_tensor(x) and x.dim() else len(x)

    names = {type(part).__module__ for part in model.modules()}
    own = (sys.modules[name] for name in names if name.startswith("transformers.models."))
    with ExitStack() as stack:
        for module in own:
            stack.enter_context(mock.patch.object(module, "len", length, create=True))
        yield


def _of_either_branch(port: Port) -> TensorSpec:
    """The cache has `seq` tokens after a first step, and `past + seq` after a later one."""
    if not (port.name.startswith(PRESENT) and ".decoder." in port.name):
        return port.spec
    batch, heads, _, size = port.spec.shape or ()
    return replace(port.spec, shape=(batch, heads, symbol("total"), size))

"""A `.tflite` file as the source of a conversion, and as the subject of a proof."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from dltypes import formats
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, name_anonymous_dims
from dltypes.errors import RunError, UsageError, listing
from dltypes.files import read_signatures
from dltypes.formats.blob import open_blob
from dltypes.formats.tflite.model import Model, read_model
from dltypes.inference.exported_dims import with_inferred_dims
from dltypes.ir.outline import outline_in_place
from dltypes.ir.untranslatable import as_error
from dltypes.protocols import Array, Feeds, Runnable, Tracing
from dltypes.protocols.proofs import Translation
from dltypes.verify.compare import distance, largest
from dltypes_litert.interpreter import BUILTIN, REFERENCE, Interpreter
from dltypes_litert.to_onnx import translate
from dltypes_litert.to_onnx.op import Shared, scheme_of

_STEPS_OF_A_BYTE = 127
_NUDGES, _NUDGED_SHARE = 2, 0.05


def to_numpy(value: Any) -> Array:
    return np.asarray(value)


@contextmanager
def open_file(path: Path, trust: bool, tracing: Tracing) -> Iterator[FileSource]:
    signature = name_anonymous_dims(formats.pick(read_signatures(path), tracing.name))
    with open_provable(path, signature, trust) as source:
        yield source


def open_live(model: Any, tracing: Tracing) -> Any:
    raise UsageError("an interpreter does not show its graph", "pass the path of the .tflite file")


@contextmanager
def open_provable(model: Path, signature: Signature, trust: bool) -> Iterator[FileSource]:
    with open_blob(model) as blob:
        with formats.reading(model.name):
            stored = read_model(blob)
        yield FileSource(model, stored, signature)


class FileSource(Runnable):
    is_eager = False

    def __init__(self, path: Path, model: Model, signature: Signature) -> None:
        self._path, self._model, self._declared = path, model, signature

    def runtime(self) -> str:
        return "LiteRT"

    def translation(self) -> Translation:
        model, shared = self._translate()
        return Translation(outline_in_place(model), shared.new.origins, [*self._declared.outputs])

    def load(self) -> str | None:
        return self._interpreter().refusal(is_static=not self._declared.symbols)

    def dry_run(self, feeds: Feeds) -> list[Array]:
        """XNNPACK reads past an input that is too small, so LiteRT's own kernels are asked too."""
        operators = (op for graph in self._model.graphs for op in graph.operators)
        tensors = (tensor for graph in self._model.graphs for tensor in graph.tensors)
        needs_delegate = any(op.is_custom for op in operators) or any(x.blocks for x in tensors)
        if self._declared.symbols and not needs_delegate:
            self._run(feeds, BUILTIN)
        return self.run(feeds)

    @cached_property
    def signature(self) -> Signature:
        return with_inferred_dims(self.export_onnx(), self._declared)

    @property
    def findings(self) -> Sequence[Finding]:
        shared = self._converted[1]
        if shared.stateful:
            message = f"the model keeps state from call to call, at {listing(shared.stateful)}"
            hint = "convert the model that it was made from, with the state as inputs and outputs"
            return [Finding("lost-state", message, hint, shared.stateful[0])]
        if shared.recurrent:
            message = (
                f"LiteRT keeps the state of {listing(shared.recurrent)} until it is reset, "
                "and the result starts from zero at every call"
            )
            hint = "pass whole sequences; for streaming, convert the model that it was made from"
            return [Finding("reset-state", message, hint, shared.recurrent[0])]
        return []

    def export_onnx(self) -> ir.Model:
        return self._converted[0]

    def run(self, feeds: Feeds) -> list[Array]:
        return self._interpreter().run(feeds, self._declared.outputs)

    def leeway(self, feeds: Feeds, outputs: Sequence[Array]) -> list[float]:
        """Twice as far as LiteRT's three sets of kernels are apart, and one step more.

        A quantized model rounds after each op, so the least difference grows into this much.
        """
        graphs, others = self._model.graphs, []
        is_quantized = any(scheme_of(x) or x.blocks for graph in graphs for x in graph.tensors)
        runs = [(feeds, BUILTIN), (feeds, REFERENCE)]
        runs += [(self._nudged(feeds, seed), "AUTO") for seed in range(_NUDGES * is_quantized)]
        for given, kernels in runs:
            with suppress(RunError):
                others.append(self._run(given, kernels))

        def allowed(index: int, name: str) -> float:
            own, is_stepped = outputs[index], bool(self._declared.outputs[name].quantization)
            alike = (each[index] for each in others if each[index].shape == own.shape)
            apart = max((largest(distance(own, other)) for other in alike), default=0)
            if own.dtype.kind == "f" and is_quantized:
                return 2 * apart + self._step(name, own)
            return 2 * apart + is_stepped

        return [allowed(*each) for each in enumerate(self._declared.outputs)]

    def _step(self, name: str, output: Array) -> float:
        """Of the integers that a float output is made from, or else of a byte over its range."""
        entry = self._model.entries[self._declared.name]
        tensor = dict(entry.outputs)[name]
        makers = (op for op in entry.graph.operators if tensor in op.outputs)
        sources = (op.inputs[0] for op in makers if op.op == "DEQUANTIZE")
        scheme = next((scheme_of(x) for x in sources if x), None)
        # A little more, since a whole step is not exact in float32.
        return 1.01 * max(scheme.scale or ()) if scheme else largest(output) / _STEPS_OF_A_BYTE

    def _nudged(self, feeds: Feeds, seed: int) -> Feeds:
        """With a few values moved by about one step. Ids and masks stay."""
        random, moved = np.random.default_rng(seed), dict(feeds)
        for name, x in feeds.items():
            is_chosen = random.random(x.shape) < _NUDGED_SHARE
            if self._declared.inputs[name].quantization and x.dtype.kind in "iu":
                moved[name] = np.asarray(x ^ is_chosen, x.dtype)
            elif x.dtype.kind == "f":
                moved[name] = np.asarray(x + is_chosen * largest(x) / _STEPS_OF_A_BYTE, x.dtype)
        return moved

    def _run(self, feeds: Feeds, kernels: str) -> list[Array]:
        return self._interpreter(kernels).run(feeds, self._declared.outputs)

    def _interpreter(self, kernels: str = "AUTO") -> Interpreter:
        name = self._declared.name
        subgraph = self._model.graphs.index(self._model.entries[name].graph)
        return Interpreter(self._path, name, subgraph, kernels)

    def _translate(self) -> tuple[ir.Model, Shared]:
        try:
            return translate(self._model, self._declared)
        except formats.MALFORMED as error:
            raise RunError(f"{self._path.name}: {formats.UNREADABLE}") from error

    @cached_property
    def _converted(self) -> tuple[ir.Model, Shared]:
        model, shared = self._translate()
        if shared.refusals:
            raise as_error(shared.refusals)
        common.RemoveUnusedNodesPass()(model)
        common.IdentityEliminationPass()(model)
        common.OutputFixPass()(model)  # Older runtimes misread a body that returns a value twice.
        return model, shared

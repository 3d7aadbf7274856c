"""The two things that are compared. Each model runs in its own runtime."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from dltypes import formats
from dltypes.annotations.tracing import with_hints
from dltypes.comparing.request import Request
from dltypes.converting import pretrained
from dltypes.converting.exporter import import_source
from dltypes.converting.request import Request as Conversion
from dltypes.converting.sources import check_source, is_pretrained
from dltypes.core.declare import declare
from dltypes.core.ports import Ports
from dltypes.core.signature import Signature, is_weights_only, name_anonymous_dims
from dltypes.errors import DLTypesError, FileError, RunError, UsageError, listing
from dltypes.files import read_signatures
from dltypes.files.detect import is_document, is_torchscript
from dltypes.inference.proof import Proof, prove_file, prove_graph
from dltypes.protocols import Array, Feeds, Runnable, Tracing, registry
from dltypes.system import packages
from dltypes.system.progress import progress
from dltypes.system.scratch import temporary_folder
from dltypes.system.worker import Worker, in_process

_MODELS = (
    "dltypes compares ONNX, .pt2, JAX exports, SavedModel, .keras, .tflite and Hugging Face "
    "models, live models of those frameworks, and folders of saved inputs and outputs"
)
# Bytes. Beyond this, opening a session again costs less than keeping it.
_LARGE = 128 << 20


class Runtime:
    """The one process that runs ONNX graphs."""

    def __init__(self, stack: ExitStack) -> None:
        self.worker = stack.enter_context(Worker("ONNX Runtime"))
        self.weights = 0

    @cached_property
    def sessions(self) -> Any:
        return self.worker.host(_sessions, self.weights > _LARGE)


def _sessions(one_at_a_time: bool) -> object:
    from dltypes.comparing.onnx_files import Sessions

    return Sessions(one_at_a_time)


class Side:
    """A model. `signature` has the caller's dims, and a symbol for every other input dim."""

    label: str
    signature: Signature
    model: Runnable
    # How long its ONNX graph takes to get, as a rank.
    cost = 0

    @property
    def graph(self) -> Path:
        """Raises RunError if it has none."""
        raise NotImplementedError

    @cached_property
    def proof(self) -> Proof:
        return prove_file(self.graph)

    def load(self) -> None:
        """Raises RunError if it runs on no input."""

    def close(self) -> None:
        """Free the model. Its graph stays."""


class OnnxSide(Side, Runnable):
    def __init__(self, label: str, path: Path, tracing: Tracing, runtime: Runtime) -> None:
        packages.require(["onnx", "onnx_ir", "onnxruntime"], "this comparison")
        runtime.worker.warm_up(registry.runtime)
        self.label, self.model, self._path, self._runtime = label, self, path.absolute(), runtime
        stored = name_anonymous_dims(read_signatures(path)[0])
        for cause in stored.provenance.missing_weights:
            raise FileError(f"{label}: {cause}", "put it beside the model")
        self.signature = _declared(label, stored, tracing)
        runtime.weights += sum(
            spec.dtype.nbytes(spec.sizes)
            for spec in stored.parameters.values()
            if spec.dtype and spec.dtype.bits and spec.sizes
        )

    @property
    def graph(self) -> Path:
        return self._path

    @cached_property
    def proof(self) -> Proof:
        progress(f"inferring the shapes of {self.label}")
        return prove_graph(self._path, self.signature) or prove_file(self._path)

    def load(self) -> None:
        self._runtime.sessions.load(self._path)

    def run(self, feeds: Feeds, /) -> list[Array]:
        return cast("list[Array]", self._runtime.sessions.run(self._path, feeds))


class FrameworkSide(Side):
    """A file is opened in a worker, and a live model in this process."""

    _opened: _Opened

    def __init__(self, label: str, source: Any, request: Request, stack: ExitStack) -> None:
        self.label, self._source, self._request, self._stack = label, source, request, stack
        self._scope, self._worker = stack.enter_context(ExitStack()), None
        self._graph: Path | RunError | None = None
        self._asked = Conversion(source, None, "onnx", request.tracing, trust=request.trust)
        self._is_file = formats.label(source) is not None
        self._is_pretrained = is_pretrained(self._asked)
        if self._is_pretrained:
            self._framework = pretrained.FRAMEWORK
        else:
            bare = replace(self._asked, tracing=Tracing())
            self._framework = check_source(bare, formats.label(source))[0]
        adapter = registry.adapter(self._framework)
        packages.require([*adapter.runners, *adapter.exporters], "this comparison")
        self.cost = 1 if adapter.reads_lazily else 2
        if self._is_pretrained:
            self._worker = pretrained.source_worker(self._scope, self._asked)
        elif self._is_file:
            self._worker = self._scope.enter_context(Worker(self._framework))
            self._worker.warm_up(import_source, self._framework)
        if not self._is_file:
            stack.enter_context(in_process)

    @property
    def is_traced(self) -> bool:
        """Whether it says itself what it takes."""
        return self._is_file and not is_torchscript(Path(self._source))

    def open(self, other: Signature | None, other_label: str) -> None:
        """A model that needs tracing, and was given no inputs, takes those of the other side."""
        progress(f"loading {self.label}")
        refusal = None
        for tracing in self._tracings(other, other_label):
            source, trust = self._source, self._request.trust
            try:
                if self._worker:
                    path = Path(source).absolute()
                    self._opened = self._worker.host(_Opened, self._framework, path, trust, tracing)
                else:
                    self._opened = _Opened(self._framework, source, trust, tracing, self._scope)
                stored = name_anonymous_dims(self._opened.signature())
            except DLTypesError as error:
                refusal = error if refusal is None or isinstance(error, RunError) else refusal
                continue
            self.model = self._opened.source
            self.signature = _declared(self.label, stored, self._request.tracing)
            return
        assert refusal is not None
        is_named = self._is_file and Path(self._source).name in refusal.message
        raise refusal if is_named else refusal.at(self.label)

    def _tracings(self, other: Signature | None, other_label: str) -> Iterator[Tracing]:
        asked = replace(self._asked, data=self._request.data)
        if self._is_pretrained:
            yield self._one_graph(pretrained.prepared(asked), other_label)
        elif self.is_traced:
            yield Tracing()
        else:
            asked = replace(asked, tracing=with_hints(self._source, asked.tracing))
            yield check_source(asked, formats.label(self._source))[1]
            if (known := other or asked.tracing.declared) is not None:
                yield Tracing(Signature(known.inputs), known.constraints)
                unnamed = (replace(port, named=False) for port in known.inputs.entries)
                yield Tracing(Signature(Ports(unnamed)), known.constraints)

    def _one_graph(self, asked: Conversion, other_label: str) -> Tracing:
        with formats.about(self.label):
            graphs = {each.name: each for each in pretrained.graphs_of(asked, self._worker)}
        if len(graphs) == 1:
            return next(iter(graphs.values()))
        if (name := Path(other_label).stem) not in graphs:
            message = f"{self.label}: it is several graphs, {listing(graphs)}"
            raise UsageError(message, "give the other file the name of the graph that it is")
        return graphs[name]

    @property
    def graph(self) -> Path:
        if self._graph is None:
            self._graph = self._stack.enter_context(temporary_folder()) / "model.onnx"
            try:
                packages.require(["onnx", "onnx_ir", "onnxruntime"], "comparing layers")
                progress(f"exporting {self.label} to ONNX")
                self._opened.export(self.signature, self._graph)
            except DLTypesError as error:
                self._graph = RunError(f"{self.label} has no ONNX form: {error.message}")
        if isinstance(self._graph, RunError):
            raise self._graph
        return self._graph

    def close(self) -> None:
        self._scope.close()


class _Opened:
    """Holds the model open until `scope` is closed, or else until the process ends."""

    def __init__(
        self,
        framework: str,
        source: Any,
        trust: bool,
        tracing: Tracing,
        scope: ExitStack | None = None,
    ) -> None:
        self._scope, self._given = scope or ExitStack(), source
        adapter = registry.adapter(framework).sources()
        self.source = self._scope.enter_context(
            adapter.open_file(source, trust, tracing)
            if isinstance(source, Path)
            else adapter.open_live(source, tracing)
        )

    def signature(self) -> Signature:
        try:
            return self.source.signature
        except RunError:  # A file with an op that has no translation may still run.
            if not isinstance(self._given, Path):
                raise
            return read_signatures(self._given)[0]

    def export(self, signature: Signature, path: Path) -> None:
        from dltypes.ir.interface import conform
        from dltypes.ir.serialize import save
        from dltypes.ir.workarounds import apply_workarounds

        model = self.source.export_onnx()
        for finding in self.source.findings:
            if finding.severity == "error":
                raise RunError(finding.message)
        apply_workarounds(model, carries_nan=False)
        conform(model, signature)
        save(model, path, (), "model.data", apart=True)


def side_of(label: str, source: Any, request: Request, runtime: Runtime, stack: ExitStack) -> Side:
    """Refuses what can be refused with no framework loaded. A `FrameworkSide` is not open yet."""
    if (file := formats.label(source)) is None:
        if "onnx" in registry.owners(source, "runtime") and hasattr(source, "graph"):
            from dltypes.ir.redeclare import write_as_it_is

            write_as_it_is(source, path := stack.enter_context(temporary_folder()) / "model.onnx")
            return OnnxSide(label, path, request.tracing, runtime)
        if not callable(source) and not any(registry.owners(source, "sources")):
            raise UsageError(f"cannot compare a {type(source).__name__}", _MODELS)
    elif is_document(Path(file)):
        hint = "to hold a model to a contract, use `dltypes check --against`"
        raise UsageError(f"{label}: it describes a model, and cannot be run", hint)
    elif not Path(file).is_dir() and not is_torchscript(Path(file)):
        stored = read_signatures(file)[0]
        if is_weights_only(stored):
            raise UsageError(f"{label}: it holds only weights, and cannot be run", _MODELS)
        if stored.format == "onnx":
            return OnnxSide(label, Path(file), request.tracing, runtime)
    return FrameworkSide(label, source, request, stack)


def _declared(label: str, stored: Signature, tracing: Tracing) -> Signature:
    """With what the caller said of its inputs. The other names are for the other side."""
    for name, spec in (*stored.inputs.items(), *stored.outputs.items()):
        if spec.sequence:
            hint = "return its members as separate outputs"
            raise UsageError(
                f"{label}: only tensors can be compared, not the sequence `{name}`", hint
            )
    if tracing.declared is None:
        return stored
    names = input_names(stored)
    own = [p for p in tracing.declared.inputs.entries if p.name in names or not p.named]
    with formats.about(label):
        return declare(stored, Signature(Ports(own)) if own else None)


def input_names(signature: Signature) -> set[str]:
    return {name for port in signature.inputs.entries for name in (port.name, port.alias) if name}

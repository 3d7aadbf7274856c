"""Prove a TFLite, TensorFlow or Keras model by its ONNX form, and run it in its own runtime."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from dltypes import formats
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.core.signature_json import parameter_totals
from dltypes.core.spec import TensorSpec
from dltypes.errors import DLTypesError, MissingPackageError, RunError
from dltypes.files.detect import identify, is_document
from dltypes.inference.proof import Proof
from dltypes.protocols import registry
from dltypes.protocols.manifest import Manifest
from dltypes.protocols.proofs import Translation
from dltypes.protocols.runtimes import DryRun
from dltypes.system import packages
from dltypes.system.progress import progress
from dltypes.system.worker import Worker, in_process

MAX_WEIGHTS, MAX_SECONDS = 2 << 30, 20


class Translated(NamedTuple):
    """With no proof, `findings` says why. With no runner, its runtime is not at hand."""

    proof: Proof | None = None
    runner: NativeRunner | None = None
    findings: tuple[Finding, ...] = ()


class NativeRunner:
    """Runs the model itself."""

    is_too_large = False
    names_nodes = False

    def __init__(self, opened: _Opened) -> None:
        self._opened, self.runtime = opened, opened.runtime()
        self._refusal = opened.load()

    def refusal(self) -> str | None:
        return self._refusal

    def run(self, inputs: Mapping[str, TensorSpec]) -> DryRun | None:
        return self._opened.run(inputs)


def adapter_of(source: Any, model: Signature) -> Manifest | None:
    """The one that can translate it, if its signature is only a declaration."""
    if isinstance(source, Signature) or model.provenance.derived or not model.inputs.known:
        return None
    if (file := formats.label(source)) is None:
        return next(map(registry.adapter, registry.owners(source, "provables")), None)
    format = None if is_document(Path(file)) else identify(Path(file))[0]
    owners = (each for each in registry.manifests() if format in each.formats)
    return next((each for each in owners if each.provides("provables")), None)


def prove_translated(
    source: Any, model: Signature, from_zero: Collection[str], trust: bool, stack: ExitStack
) -> Translated:
    """The runner lasts as long as the stack."""
    from dltypes.inference.translations import prove_translation

    if (adapter := adapter_of(source, model)) is None:
        return Translated()
    opened, proof, findings = None, None, []
    is_large = (parameter_totals(model) or {"bytes": 0})["bytes"] > MAX_WEIGHTS
    try:
        _require(adapter)
        if is_large and not adapter.reads_lazily:
            raise RunError(f"its weights are over {MAX_WEIGHTS >> 30} GiB")
        progress("reading its graph")
        opened = _open(adapter, source, model, trust, stack)
        proof = prove_translation(opened.translation(), model, from_zero)
    except DLTypesError as error:
        message = f"only the declared signature was read, since {_reason(error)}"
        hint = "run the model at the smallest and largest sizes that you need"
        is_mendable = not isinstance(error, RunError) and error.hint
        findings.append(Finding("graph-unchecked", message, error.hint if is_mendable else hint))
    can_run = not is_large and all(map(packages.is_usable, adapter.runners))
    try:
        runner = NativeRunner(opened) if opened and can_run else None
    except DLTypesError:
        runner = None
    return Translated(proof, runner, tuple(findings))


def _reason(error: DLTypesError) -> str:
    is_whole = isinstance(error, MissingPackageError)
    return error.message if is_whole else f"its graph could not be read: {error.message}"


def _require(adapter: Manifest) -> None:
    needed = dict.fromkeys((*adapter.exporters, "onnx", "onnx_ir"))
    if absent := [module for module in needed if not packages.is_usable(module)]:
        error = packages.missing(absent, "proving its graph")
        hint = f"install dltypes with the extra `{adapter.extra}`"
        raise MissingPackageError(error.message, hint)


def _open(
    adapter: Manifest, source: Any, model: Signature, trust: bool, stack: ExitStack
) -> _Opened:
    if (file := formats.label(source)) is None:
        stack.enter_context(in_process)
        return _Opened(adapter.name, source, model, trust, stack)
    worker = stack.enter_context(Worker(adapter.name))
    opened = worker.host(_Opened, adapter.name, Path(file).absolute(), model, trust)
    opened.runtime()  # So that a file that does not open is tried once.
    return opened


class _Opened:
    """For a file, this is in a worker. The model stays open until `scope` or the process ends."""

    def __init__(
        self,
        adapter: str,
        source: Any,
        model: Signature,
        trust: bool,
        scope: ExitStack | None = None,
    ) -> None:
        self._scope, self._outputs = scope or ExitStack(), list(model.outputs)
        opening = registry.adapter(adapter).provables().open_provable(source, model, trust)
        self._model = self._scope.enter_context(opening)
        self._is_stuck = False

    def runtime(self) -> str:
        return self._model.runtime()

    def translation(self) -> Translation:
        translation = self._model.translation()
        self._outputs = list(translation.outputs)
        return translation

    def load(self) -> str | None:
        return self._model.load()

    def run(self, inputs: Mapping[str, TensorSpec]) -> DryRun | None:
        """None if it could not be tried. Made-up values may keep a loop from ending."""
        results: list[DryRun | None] = []
        if not self._is_stuck:
            thread = threading.Thread(target=lambda: results.append(self._try(inputs)), daemon=True)
            thread.start()
            thread.join(MAX_SECONDS)
            self._is_stuck = thread.is_alive()
        return next(iter(results), None)

    def _try(self, inputs: Mapping[str, TensorSpec]) -> DryRun | None:
        """Ones suit lengths, masks and divisors; zeros suit every index."""
        import numpy as np

        specs = {n: (s.sizes, s.dtype) for n, s in inputs.items() if s.dtype and s.dtype.bits}
        if len(specs) < len(inputs) or any(sizes is None for sizes, _ in specs.values()):
            return None
        errors = []
        for fill in (1, 0):
            try:
                feeds = {n: np.full(s or (), fill, d.to("numpy")) for n, (s, d) in specs.items()}
                outputs = self._model.dry_run(feeds)
            except RunError as error:
                errors.append(error.message)
            except Exception:
                return None
            else:
                return DryRun(
                    None, {n: x.shape for n, x in zip(self._outputs, outputs, strict=False)}
                )
        return DryRun(errors[0], {})

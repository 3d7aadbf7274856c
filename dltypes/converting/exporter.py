"""The one export to ONNX. For a model in a file, this runs in the source's worker."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from dltypes.converting.adapting import Adapted, adapt_model
from dltypes.converting.channels import require_images
from dltypes.converting.state import Job
from dltypes.core.declare import declare
from dltypes.core.finding import Finding, has_error
from dltypes.core.precision import QUANTIZED
from dltypes.core.signature import Signature, name_anonymous_dims
from dltypes.protocols import registry
from dltypes.system.progress import progress
from dltypes.system.staging import cannot_write


class Exporter:
    """Holds the source model open until `scope` is closed, or else until the process ends."""

    def __init__(self, job: Job, scope: ExitStack | None = None) -> None:
        self._job, self._scope = job, scope or ExitStack()
        adapter = registry.adapter(job.framework).sources()
        self.source = self._scope.enter_context(
            adapter.open_file(job.source, job.trust, job.tracing)
            if isinstance(job.source, Path)
            else adapter.open_live(job.source, job.tracing)
        )

    def is_eager(self) -> bool:
        return self.source.is_eager

    def export(self) -> tuple[Signature, list[Finding]]:
        from dltypes.ir.interface import conform
        from dltypes.ir.workarounds import apply_workarounds

        job, tracing = self._job, self._job.tracing
        stored = name_anonymous_dims(self.source.signature)
        signature = declare(stored, tracing.declared, tracing.require)
        require_images(job.channels_last, signature)
        progress("exporting to ONNX")
        self._model = self.source.export_onnx()
        notes = tracing.declared.notes if tracing.is_annotated and tracing.declared else ()
        hint = "to choose otherwise, pass `inputs` or --input"
        findings = [
            *(Finding("narrowed-annotation", n, hint) for n in notes),
            *self.source.findings,
        ]
        if has_error(findings):
            return signature, findings
        if job.runs_graph:
            # Integers hold no NaN, so a graph to be quantized is spared the nodes that keep one.
            is_quantized = job.narrowing is not None and str(job.narrowing.dtype) in QUANTIZED
            apply_workarounds(self._model, carries_nan=not is_quantized)
        renamed = conform(self._model, signature)
        # Another target takes its names from the signature, where they have not changed.
        return signature, [*findings, *renamed] if job.runs_graph else findings

    def adapt(self, signature: Signature) -> Adapted:
        self._model, adapted = adapt_model(self._model, signature, self._job)
        return adapted

    def save(self, path: Path, weights_name: str, limits: Sequence[str]) -> None:
        from dltypes.ir.serialize import save

        progress("saving it")
        try:
            save(self._model, path, limits, weights_name, apart=not self._job.runs_graph)
        except OSError as error:
            raise cannot_write(self._job.destination, error) from None
        if not self._job.runs_graph:  # It is not saved again, and the builder needs the memory.
            del self._model


def import_source(framework: str) -> None:
    registry.adapter(framework).sources()

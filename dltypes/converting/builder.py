"""Build a target's model from the ONNX graph. Each class here may live in a worker process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ParamSpec, TypeVar

from dltypes.core.device import CPU, Device
from dltypes.core.finding import Finding, has_error
from dltypes.core.signature import Signature
from dltypes.errors import DLTypesError, RunError, root_cause
from dltypes.lowering.custom import lowerings_for
from dltypes.precision.options import Narrowing
from dltypes.protocols import Array, registry
from dltypes.protocols.manifest import Target
from dltypes.protocols.models import Built, Loader
from dltypes.protocols.precision import Measured
from dltypes.system.progress import progress

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    """`dims` has the fixed sizes of the graph's tensors. With no `file`, the result stays live."""

    graph: Path
    signature: Signature
    dims: Mapping[str, Sequence[int | None]]
    target: Target
    device: Device
    file: Path | None
    scratch: Path
    # It has a dtype only where the target's own converter is to apply that.
    narrowing: Narrowing | None = None


class Builder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.built: Built | None = None
        # Of the weights that the target holds in another layout than ONNX's.
        self.weight_shapes: Mapping[str, Sequence[int]] = {}

    def build(self) -> Measured:
        """Build the model and write its file, unless there is an error among the findings."""
        plan, target = self._plan, self._plan.target
        findings = self._lower(target.framework) if target.framework else []
        if has_error(findings) or plan.file is None:
            return Measured(findings)
        source = plan.graph
        if self.built is not None:
            progress("saving it")
            source = plan.scratch / "lowered" if target.runtime else plan.file
            _guarded(self.built.save, source)
        if target.runtime:
            progress(f"compiling it for {target.name}")
            given = source, plan.signature, plan.file
            if plan.narrowing and plan.narrowing.dtype:
                write = registry.adapter(target.runtime).quantizer().write_quantized
                found, precision = _guarded(write, *given, plan.narrowing)
                return Measured([*findings, *found], precision)
            findings += _guarded(
                registry.adapter(target.runtime).compiler().write, *given, plan.device
            )
        return Measured(findings)

    def _lower(self, framework: str) -> list[Finding]:
        plan, adapter = self._plan, registry.adapter(framework).builder()
        progress(f"building it in {framework}")
        from dltypes.lowering.program import ORDINARY, Program

        program = Program(plan.graph, lowerings_for(framework), plan.dims)
        dtypes = ORDINARY if plan.target.runtime else adapter.DTYPES
        findings: list[Finding] = program.obstacles(dtypes, plan.target.runtime or framework)
        if plan.file is not None:
            findings += program.shaped_by_values(only_axes=framework != "jax")
        if findings:
            return findings
        device = CPU if plan.target.runtime else plan.device
        self.built = _guarded(adapter.build, program, plan.signature, device, plan.target.name)
        self.weight_shapes = program.hwio_shapes
        if plan.file is not None:
            return [*self.built.untraceable, *self.built.findings]
        eager = (
            replace(cause, code="eager-only", message=f"it runs only eagerly: {cause.message}")
            for cause in self.built.untraceable
        )
        return [*eager, *self.built.findings]

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        assert self.built is not None
        return _guarded(self.built.call, inputs)

    def tensors(self, inputs: Sequence[Array]) -> dict[str, Array]:
        if self.built is None and self._plan.target.framework:
            self._lower(self._plan.target.framework)
        return _guarded(self.built.tensors, inputs) if self.built else {}


def import_builder(target: Target) -> None:
    import dltypes.lowering.program  # noqa: F401

    _ = registry.adapter(target.framework).builder() if target.framework else loader_of(target)


def loader_of(target: Target) -> Loader:
    if target.runtime:
        return registry.adapter(target.runtime).compiler()
    return registry.adapter(str(target.framework)).builder()


class Reloaded:
    """The file that was written, as its own framework loads it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def load(self) -> None:
        plan = self._plan
        assert plan.file is not None
        progress("loading the result")
        self._call = loader_of(plan.target).load(plan.file, plan.signature, plan.device)

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        return _guarded(self._call, inputs)


def _guarded(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """A framework's own errors become a RunError, here as in a worker."""
    try:
        return function(*args, **kwargs)
    except (DLTypesError, OSError):
        raise
    except Exception as error:
        raise RunError(root_cause(error)) from error

"""The step that builds the graph in torch, JAX or TensorFlow, or compiles it for a runtime."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from dltypes.converting.builder import Builder, Plan, loader_of
from dltypes.converting.state import State
from dltypes.converting.ties import tied
from dltypes.core.dtype_names import NARROWED_BY_JAX
from dltypes.core.finding import Finding
from dltypes.core.ports import Port, map_specs
from dltypes.core.signature import Signature, input_domain, worth_stating
from dltypes.core.spec import TensorSpec
from dltypes.errors import listing
from dltypes.files import read_signatures
from dltypes.inference.proof import Proof
from dltypes.protocols import registry
from dltypes.protocols.manifest import Target
from dltypes.symbolic.constraint import describe


def build(state: State) -> None:
    job, target, workers = state.job, state.job.target, state.workers
    signature, ties = tied(state.signature) if target.names_dims else (state.signature, [])
    file = job.staged if job.destination else None
    dims = _fixed_dims(state.proof)
    plan = Plan(state.graph, signature, dims, target, job.device, file, state.folder, job.narrowing)
    if file and job.verify:
        workers.result.warm_up(loader_of, target)
    # A user's own lowerings, and a live result, are in this process.
    builder = Builder(plan) if job.load else workers.builder.host(Builder, plan)
    findings, precision = builder.build()
    workers.builder.close()
    state.signature, state.plan, state.builder = signature, plan, builder
    state.precision = precision or state.precision
    state.report([*ties, *findings])
    built = builder.built if job.load and not target.runtime else None
    stored = read_signatures(file)[0] if file and _is_readable(target) else None
    state.report(_losses(signature, stored, target) if file else [])
    signature = _with_shapes(signature, builder.weight_shapes) if built else signature
    state.result_signature = stored or _in_32_bits(signature, built.narrowed if built else ())
    if built:
        state.model, state.params = built.model, built.params


def _is_readable(target: Target) -> bool:
    return bool(registry.adapter(str(target.runtime or target.framework)).formats)


def _fixed_dims(proof: Proof) -> dict[str, Sequence[int | None]]:
    cases = proof.analysis.cases
    return {
        name: [dim if isinstance(dim, int) else None for dim in spec.shape]
        for name, spec in (cases[0].tensors.items() if len(cases) == 1 else ())
        if spec.shape is not None and not spec.sequence
    }


def _with_shapes(signature: Signature, shapes: Mapping[str, Sequence[int]]) -> Signature:
    def reshaped(port: Port) -> TensorSpec:
        return (
            replace(port.spec, shape=tuple(shapes[port.name])) if port.name in shapes else port.spec
        )

    return replace(signature, parameters=map_specs(signature.parameters, reshaped))


def _in_32_bits(signature: Signature, names: Collection[str]) -> Signature:
    """As JAX has it in its default mode."""
    if not names:
        return signature

    def narrowed(port: Port) -> TensorSpec:
        if port.name not in names:
            return port.spec
        dtypes = frozenset(NARROWED_BY_JAX.get(dtype, dtype) for dtype in port.spec.dtypes)
        return replace(port.spec, dtypes=dtypes)

    sides = ("inputs", "outputs", "parameters")
    inputs, outputs, parameters = (map_specs(getattr(signature, side), narrowed) for side in sides)
    return replace(signature, inputs=inputs, outputs=outputs, parameters=parameters)


def _losses(wanted: Signature, stored: Signature | None, target: Target) -> list[Finding]:
    """What the file does not say of the signature."""
    findings = []
    limits = worth_stating(input_domain(wanted, with_assumed=False))
    if limits and not target.enforces_limits:
        message = f"a model for {target.name} does not enforce {listing(describe(limits))}"
        findings.append(Finding("lost-limit", message, "keep callers within it"))
    if stored is None:
        return findings
    for own, kept in ((wanted.inputs, stored.inputs), (wanted.outputs, stored.outputs)):
        if lost := [name for name in own if name not in kept]:
            message = f"the file has {listing(n for n in kept if n not in own)} for {listing(lost)}"
            findings.append(Finding("lost-name", message, "use those, or go by position", lost[0]))
    invented = {name for name, text in wanted.provenance.stored_names.items() if text == "?"}
    if lost := [name for name in wanted.symbols if name not in {*stored.symbols, *invented}]:
        message = (
            f"the dims {listing(lost)} stay dynamic, and the file has no place for their names"
        )
        findings.append(Finding("lost-name", message, "keep the names in a contract"))
    return findings

"""Prove a graph of another format by its ONNX form, and say what is found in its own terms."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.core.spec import tensor_spec
from dltypes.errors import RunError, excerpt, listing
from dltypes.formats.onnx.graph import read_graph_model
from dltypes.formats.protobuf import Message
from dltypes.inference.analysis import Analysis, Case, Need, Site
from dltypes.inference.proof import Proof, prove_model
from dltypes.protocols.proofs import Operand, Translation

# These are rules of ONNX's, which the model itself need not keep.
_OF_ONNX = ("invalid-graph", "mixed-types", "stale-cast", "too-new", "unsupported-dtype")
_OF_ITS_RUNTIMES = ("float64", "runtime-unsupported")
_MAX_OPERANDS = 4


def prove_translation(
    translation: Translation, model: Signature, from_zero: Collection[str]
) -> Proof:
    """`model` is the signature of the file itself, with a symbol for every input dim."""
    if set(translation.outputs) != set(model.outputs):
        raise RunError(f"once it is loaded, its outputs are {listing(translation.outputs)}")
    graph = read_graph_model(Message(translation.model), None)
    names = dict(zip(translation.outputs, (port.name for port in graph.graph.outputs), strict=True))
    model = replace(model, constraints=(*model.constraints, *translation.limits))
    proof = prove_model(
        graph, model, from_zero, lambda found: _Terms(translation, model, found).analysis(names)
    )
    hint = "export the model again, so that its signature says what the graph gives"
    findings = (
        replace(f, hint=hint) if f.code == "false-declaration" else f for f in proof.findings
    )
    return replace(proof, findings=tuple(findings))


class _Terms:
    def __init__(self, translation: Translation, model: Signature, found: Analysis) -> None:
        self._origins, self._found = translation.origins, found
        self._specs = {**model.inputs, **(found.cases[0].tensors if found.cases else {})}

    def analysis(self, outputs: dict[str, str]) -> Analysis:
        """`outputs` has the name of each of the model's outputs in the ONNX graph."""

        def restated(case: Case) -> Case:
            makers = {n: case.producers[own] for n, own in outputs.items() if own in case.producers}
            return replace(
                case,
                outputs={name: case.outputs[own] for name, own in outputs.items()},
                producers={name: self._site(site) for name, site in makers.items()},
            )

        found = self._found
        findings = (finding for finding in found.findings if finding.code not in _OF_ITS_RUNTIMES)
        return replace(
            found,
            needs=tuple(map(self._need, found.needs)),
            cases=tuple(map(restated, found.cases)),
            findings=tuple(map(self._finding, findings)),
        )

    def _site(self, site: Site) -> Site:
        if (origin := self._origins.get(site.name)) is None:
            return site
        operands = [*map(self._shown, origin.operands[:_MAX_OPERANDS])]
        more = ", ..." if len(origin.operands) > _MAX_OPERANDS else ""
        return Site(
            origin.name, f"{origin.op} of {', '.join(operands)}{more}" if operands else origin.op
        )

    def _shown(self, operand: Operand) -> str:
        spec = self._specs.get(operand.value or "")
        if spec is None or spec.rank is None:
            return operand.text
        dims, order = spec.shape or (), operand.order or range(spec.rank)
        own = [dim for _, dim in sorted(zip(order, dims, strict=False), key=lambda pair: pair[0])]
        return excerpt(str(tensor_spec(spec.dtype, own)))

    def _need(self, need: Need) -> Need:
        origin = self._origins.get(need.site.name)
        return Need(
            need.constraint, self._site(need.site), (origin and origin.reason) or need.reason
        )

    def _finding(self, finding: Finding) -> Finding:
        origin = self._origins.get(finding.where or "")
        if finding.code in _OF_ONNX:
            message = f"part of it is not checked, since in its ONNX form {finding.message}"
            hint = "run the model at the smallest and largest sizes that you need"
            finding = replace(finding, code="graph-unchecked", message=message, hint=hint)
        elif origin and origin.gap:
            finding = replace(finding, message=f"{origin.op} is not checked: {origin.gap}")
        if origin is None:
            return finding
        site = self._site(Site(str(finding.where), ""))
        return site.finding(finding.code, finding.message, finding.hint)

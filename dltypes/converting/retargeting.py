"""Write a graph for an opset or for one release of a runtime, and hold it to that release."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from dltypes.converting.graph_facts import GraphFacts, light_form
from dltypes.core.finding import Finding, TargetResult, has_error
from dltypes.core.signature import Signature
from dltypes.inference.uses import Use
from dltypes.inference.values import Value
from dltypes.ir.nodes import nodes_of
from dltypes.ir.opsets.conversion import Converter, Obstacle
from dltypes.ir.opsets.schemas import lowest_ir_version, lowest_opset, schema_at
from dltypes.ir.opsets.widening import Widening
from dltypes.protocols.deployments import table_of
from dltypes.protocols.runtimes import Deployment, Fit, Release

# Below this, too many ops would have to be rewritten to gain a kernel.
_OLDEST_CHOSEN = 13
# A replacement may need one of its own, as for a dtype.
_MAX_ROUNDS = 4


class Retargeted(NamedTuple):
    model: ir.Model
    findings: Sequence[Finding]
    # Whether any node was replaced.
    is_changed: bool = False
    result: TargetResult | None = None


def retarget(
    model: ir.Model,
    signature: Signature,
    opset: int | None,
    deployment: Deployment | None,
    is_final: bool = True,
) -> Retargeted:
    """The model may change in place. Unless it `is_final`, its kernels are not looked at yet."""
    release = deployment and table_of(deployment)
    model.opset_imports.setdefault("", opset or _OLDEST_CHOSEN)
    choices = [opset] if opset else _opsets_for(model, signature, release)
    for choice in choices:
        own = model if choice == choices[-1] else model.clone()
        converter = Converter(own, facts := GraphFacts(own, signature))
        if not (obstacles := converter.to_opset(choice)):
            break
    else:
        return Retargeted(own, list(_refusals(obstacles, facts, choice, deployment)))
    _lower_other_versions(own, release)
    if not (deployment and release and is_final):
        return Retargeted(own, [], converter.is_changed)
    for _ in range(_MAX_ROUNDS):
        version, found = release.judge(light_form(own), signature)
        if not has_error(found) or not _replace_refused(converter, facts, release, found):
            break
        _lower_other_versions(own, release)
    else:
        version, found = release.judge(light_form(own), signature)
    is_open = any(finding.code == "target-unchecked" for finding in found)
    verdict = "unsupported" if has_error(found) else "unchecked" if is_open else "supported"
    findings = [replace(finding, target=str(deployment)) for finding in found]
    result = TargetResult(str(deployment), verdict, version)  # type: ignore[arg-type]
    return Retargeted(own, findings, converter.is_changed, result)


def _opsets_for(model: ir.Model, signature: Signature, release: Release | None) -> list[int]:
    """The opsets to try. A release may load an opset before it has all the kernels for it."""
    own = model.opset_imports[""]
    if release is None:
        return [own]
    newest = release.newest_opset("") or own
    nearest = max(min(own, newest), release.oldest_opset)
    uses = GraphFacts(model, signature).uses().values()

    def costs(opset: int) -> tuple[int, int]:
        fits = [
            release.fit(replace(use, opset=opset if schema_at(use.op, opset) else nearest))
            for use in uses
            if not use.stored.domain and schema_at(use.op, nearest)
        ]
        return fits.count(Fit.NONE), fits.count(Fit.POOR)

    if costs(nearest) == (0, 0):
        return [nearest]
    others = range(_OLDEST_CHOSEN, newest + 1)
    best = min((nearest, *others), key=lambda opset: (costs(opset), abs(opset - nearest)))
    return list(dict.fromkeys([best, nearest]))


def _lower_other_versions(model: ir.Model, release: Release | None) -> None:
    """Those of the other domains, as far as no op changes, and the IR version."""
    bodies = (function.graph for function in model.functions.values())
    nodes = [node for graph in (model.graph, *bodies) for node in nodes_of(graph)]
    used = {"", *(node.domain for node in nodes), *(key[0] for key in model.functions)}
    for domain, opset in list(model.opset_imports.items()):
        if domain not in used:
            del model.opset_imports[domain]
        elif domain and release and opset > (newest := release.newest_opset(domain) or opset):
            model.opset_imports[domain] = max(newest, lowest_opset(nodes, domain, opset))
    model.ir_version = lowest_ir_version(model)


def _replace_refused(
    converter: Converter, facts: GraphFacts, release: Release, found: Sequence[Finding]
) -> bool:
    if converter.inline_functions():
        return True
    uses = facts.uses()
    refused = {finding.where for finding in found if finding.severity == "error"}

    def accepts(node: ir.Node, widening: Widening) -> bool:
        return release.fit(_widened(uses[node], node, widening)) is not Fit.NONE

    return converter.replace([node for node, use in uses.items() if use.name in refused], accepts)


def _widened(use: Use, node: ir.Node, widening: Widening) -> Use:
    def retyped(
        values: Sequence[Value | None], own: Sequence[ir.Value | None]
    ) -> list[Value | None]:
        return [
            replace(value, dtype=widening[each]) if value and each and each in widening else value
            for value, each in zip(values, own, strict=False)
        ]

    inputs, outputs = retyped(use.inputs, node.inputs), retyped(use.outputs, node.outputs)
    return replace(use, inputs=inputs, outputs=outputs)


def _refusals(
    obstacles: Sequence[Obstacle], facts: GraphFacts, opset: int, deployment: Deployment | None
) -> Iterator[Finding]:
    uses: Mapping[ir.Node, Use] = facts.uses()
    for node, form, nearest in obstacles:
        subject = f"{node.op_type} with {form}" if form else node.op_type
        message = f"opset {opset} has no {subject}, and dltypes cannot write it in other ops"
        remedy = f"pass --opset {nearest}"
        if deployment:
            message = f"{table_of(deployment).title} gets opset {opset}. {message}"
            remedy = f"choose a release that takes opset {nearest}"
        hint = f"{remedy}, or change the model there"
        if node in uses:
            yield uses[node].finding("opset-unsupported", message, hint)
        else:
            yield Finding("opset-unsupported", message, hint, node.name)

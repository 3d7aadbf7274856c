"""Prove an ONNX graph: its real limits and outputs, and what is wrong with it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, input_domain, name_anonymous_dims
from dltypes.files import read_signatures
from dltypes.files.detect import is_document
from dltypes.formats.blob import open_blob
from dltypes.formats.onnx.graph import Model, read_graph_model
from dltypes.formats.protobuf import Message
from dltypes.inference.analysis import Analysis
from dltypes.inference.limits import Limit, limits_of
from dltypes.inference.outputs import false_declarations, inferred_outputs
from dltypes.ir.outline import outline
from dltypes.symbolic.constraint import FALSE, at_least, conjuncts
from dltypes.symbolic.dim import symbol


@dataclass(frozen=True)
class Proof:
    """`signature` has the derived limits and outputs. `findings` are those apart from limits."""

    signature: Signature
    limits: tuple[Limit, ...]
    findings: tuple[Finding, ...]
    analysis: Analysis

    @property
    def is_whole(self) -> bool:
        """Whether the limits are all that there are."""
        doubts = (*self.findings, *(limit.finding for limit in self.limits))
        return not any(finding.severity == "note" for finding in doubts)

    @property
    def coarsest_float(self) -> DType | None:
        """Of the floats of 16 bits or more that the graph computes."""
        made = {spec.dtype for case in self.analysis.cases for spec in case.tensors.values()}
        floats = (dtype for dtype in made if dtype and dtype.eps and (dtype.bits or 0) >= 16)
        return max(floats, key=lambda dtype: dtype.eps or 0, default=None)


@contextmanager
def open_graph(source: Any) -> Iterator[tuple[Message, Path | None] | None]:
    """The model's message and its folder. None for a live model that does not show its graph."""
    if (file := formats.label(source)) is not None:
        with formats.reading(file), open_blob(Path(file)) as blob:
            yield Message(blob), Path(file).parent
    else:
        data = outline(source) if not isinstance(source, Signature) else None
        yield None if data is None else (Message(data), None)


def prove_file(path: Path) -> Proof:
    """Of an ONNX file, by its own signature."""
    proof = prove_graph(path, name_anonymous_dims(read_signatures(path)[0]))
    assert proof is not None
    return proof


def prove_graph(source: Any, model: Signature, from_zero: Collection[str] = ()) -> Proof | None:
    """`model` is the source's signature, with a symbol for every input dim."""
    is_stored = formats.label(source) is not None and is_document(Path(source))
    if model.format != "onnx" or is_stored:
        return None
    with open_graph(source) as opened:
        if opened is None:
            return None
        graph = read_graph_model(*opened)
    with formats.about(source):
        return prove_model(graph, model, from_zero)


def prove_model(
    graph: Model,
    model: Signature,
    from_zero: Collection[str],
    restate: Callable[[Analysis], Analysis] = lambda analysis: analysis,
) -> Proof:
    """`restate` gives the nodes and the outputs the names that `model` has for them."""
    from dltypes.inference.engine import analyse  # Its rules take a while to import.

    zeros = tuple(at_least(symbol(name), 0) for name in from_zero)
    model = replace(model, constraints=(*model.constraints, *zeros))
    domain = input_domain(model, with_assumed=False)
    analysis = restate(analyse(graph, model, domain))
    findings = [*analysis.findings]
    limits = limits_of(analysis.needs, model, domain)
    if limits and limits[0].constraints == (FALSE,):
        findings.insert(0, limits.pop().finding)
        analysis = replace(analysis, cases=())
    findings += false_declarations(model, analysis.cases)
    derived = replace(
        model,
        provenance=replace(model.provenance, derived=True),
        outputs=inferred_outputs(model, analysis.cases),
        constraints=conjuncts(
            [*model.constraints, *(c for each in limits for c in each.constraints)]
        ),
    )
    return Proof(derived, tuple(limits), tuple(findings), analysis)


def missing_weights(model: Signature) -> list[Finding]:
    hint = "ship it beside the model, or export the model again"
    return [Finding("missing-weights", cause, hint) for cause in model.provenance.missing_weights]

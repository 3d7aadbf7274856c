"""What TensorFlow does not record: the outputs' dims in terms of the inputs', and least sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from dltypes.core.ports import Port, map_specs
from dltypes.core.signature import Signature, input_domain, limits_on_inputs
from dltypes.core.spec import Axis, TensorSpec
from dltypes.formats.onnx.graph import read_graph_model
from dltypes.formats.protobuf import Message
from dltypes.inference.analysis import Case
from dltypes.inference.engine import analyse
from dltypes.ir.outline import outline_in_place
from dltypes.symbolic.constraint import Constraint, conjuncts, equal
from dltypes.symbolic.dim import Expr, symbols_of
from dltypes.symbolic.solve import prove

_WINDOWS = ("Conv", "MaxPool", "AveragePool")


def with_inferred_dims(model: ir.Model, signature: Signature) -> Signature:
    graph = read_graph_model(Message(outline_in_place(model)), None)
    analysis = analyse(graph, signature, input_domain(signature))
    if not (cases := analysis.cases):
        return signature
    names = dict(zip(signature.outputs, (str(v.name) for v in model.graph.outputs), strict=True))
    symbols = set(signature.symbols)

    def dim(stated: Axis, found: Sequence[Axis]) -> Axis:
        known = [d for d in found if isinstance(d, int | Expr) and symbols_of(d) <= symbols]
        for guess in dict.fromkeys(known if stated is None and len(known) == len(found) else ()):
            pairs = zip(known, cases, strict=True)
            if all(_holds(equal(guess, own), case) for own, case in pairs):
                return guess
        return stated

    def inferred(port: Port) -> TensorSpec:
        found = [case.outputs[names[port.name]] for case in cases]
        if found[0].rank is None or {spec.rank for spec in found} != {found[0].rank}:
            return port.spec
        columns = list(zip(*(spec.shape or () for spec in found), strict=True))
        stated = port.spec.shape or (None,) * len(columns)
        return replace(port.spec, shape=tuple(map(dim, stated, columns)))

    # Where a window does not fit, TensorFlow may return an empty tensor, and ONNX is undefined.
    windows = {
        n.name for n in ir.traversal.RecursiveGraphIterator(model.graph) if n.op_type in _WINDOWS
    }
    fitting = [need.constraint for need in analysis.needs if need.site.name in windows]
    fitting += [c for c in cases[0].ordinary if all(c in case.ordinary for case in cases)]
    return replace(
        signature,
        outputs=map_specs(signature.outputs, inferred),
        constraints=conjuncts([*signature.constraints, *_strongest(fitting, signature)]),
    )


def _holds(claim: Constraint, case: Case) -> bool:
    return prove(claim, [*case.known, *case.ordinary]).status == "proved"


def _strongest(limits: Sequence[Constraint], signature: Signature) -> list[Constraint]:
    kept: list[Constraint] = []
    for limit in reversed(limits_on_inputs(signature, limits)):
        if prove(limit, [*input_domain(signature), *kept]).status != "proved":
            kept.append(limit)
    return kept

"""Run an ONNX file that the installed ONNX Runtime does not load. Call this in a worker."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes.common import InlinePass

from dltypes.errors import RunError, failing_as
from dltypes.ir.nodes import nodes_of
from dltypes.ir.opsets.schemas import lowest_ir_version, lowest_opset
from dltypes.ir.serialize import load_editable
from dltypes.protocols import Array, Feeds, registry

# ONNX Runtime loads none before it.
_OLDEST_OPSET = 7


def stand_in_for(path: Path) -> Callable[[Feeds], list[Array]]:
    """No node is changed, so this is still the source."""
    model, _ = load_editable(path)
    InlinePass()(model)
    nodes = list(nodes_of(model.graph))
    for domain, opset in model.opset_imports.items():
        oldest = 1 if domain else min(opset, _OLDEST_OPSET)
        model.opset_imports[domain] = max(oldest, lowest_opset(nodes, domain, opset))
    model.ir_version = lowest_ir_version(model)
    try:
        session = registry.runtime().open_model(ir.to_proto(model).SerializeToString(), path.parent)
    except RunError:
        return _by_reference(path)
    return lambda feeds: list(session.run(feeds).values())


def _by_reference(path: Path) -> Callable[[Feeds], list[Array]]:
    with failing_as(RunError):
        evaluator = ReferenceEvaluator(onnx.load(path, format="protobuf"))
    names = list(dict.fromkeys(evaluator.output_names))

    def run(feeds: Feeds) -> list[Array]:
        with failing_as(RunError), np.errstate(all="ignore"):
            return [np.asarray(result) for result in evaluator.run(names, dict(feeds))]

    return run

"""Run altered copies of an ONNX file, to explain a difference. Call this in a worker process."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from dltypes.errors import RunError, root_cause
from dltypes.ir.builder import Builder
from dltypes.ir.rewriter import Rewrite, apply_rules
from dltypes.ir.workarounds import MIN_OPSET, apply_workarounds
from dltypes.protocols import Array, Feeds, Session, registry

_NUDGE, _PATTERN = "dltypes.nudge", "dltypes.pattern"
# Those whose last bit differs from one runtime to the next, or with the order of operations.
_INEXACT = "Cos Div Erf Exp Gemm Log MatMul Mul Pow Sigmoid Sin Softmax Sqrt Tanh".split()


class PerturbedFile:
    """It keeps the session of the last alteration that was run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sessions: dict[Callable[[ir.Model], None], Session] = {}

    def all_tensors(self, feeds: Feeds) -> dict[str, Array]:
        return self._session(_return_all).run(feeds)

    def run_with_workarounds(self, feeds: Feeds) -> list[Array]:
        return list(self._session(_work_around).run(feeds).values())

    def run_nudged(self, feeds: Feeds, by: float, seed: int) -> list[Array]:
        """Run the model with its embeddings perturbed, since token ids themselves cannot be."""
        scalars = {_NUDGE: np.array(by, "f4"), _PATTERN: np.array(7919 + 101 * seed, "f4")}
        return list(self._session(_perturb_embeddings).run({**feeds, **scalars}).values())

    def run_rounded(self, feeds: Feeds, by: float) -> list[Array]:
        """Run the model with a relative error of `by` in each inexact float32 result."""
        factor = {_NUDGE: np.array(1 + by, np.float32)}
        return list(self._session(_perturb_results).run({**feeds, **factor}).values())

    def _load(self) -> tuple[ir.Model, Path]:
        return ir.load(self._path, format="protobuf"), self._path.parent

    def _session(self, alter: Callable[[ir.Model], None]) -> Session:
        if alter not in self._sessions:
            self._sessions.clear()
            try:
                model, folder = self._load()
                alter(model)
                message = ir.to_proto(model).SerializeToString()
                self._sessions[alter] = registry.runtime().open_model(message, folder)
            except RunError:
                raise
            except Exception as error:
                raise RunError(root_cause(error)) from error
        return self._sessions[alter]


def _return_all(model: ir.Model) -> None:
    sequences = ("SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SplitToSequence")
    made = [
        value for node in model.graph if node.op_type not in sequences for value in node.outputs
    ]
    model.graph.outputs.clear()
    model.graph.outputs.extend(value for value in made if value.name)


def _work_around(model: ir.Model) -> None:
    if model.opset_imports.get("", 0) < MIN_OPSET:
        raise RunError("its opset is too old")
    apply_workarounds(model)


def _perturb_results(model: ir.Model) -> None:
    model.graph.inputs.append(factor := ir.val(_NUDGE, ir.DataType.FLOAT, []))

    def scaled(new: Rewrite) -> ir.Value | None:
        return new("Mul", new.again(new.x), factor) if new.dtype == ir.DataType.FLOAT else None

    apply_rules(model, {op: [scaled] for op in _INEXACT})


def _perturb_embeddings(model: ir.Model) -> None:
    graph = model.graph
    lookups = [
        node
        for node in graph
        if node.op_type == "Gather"
        and (table := node.inputs[0])
        and table.is_initializer()
        and table.dtype == ir.DataType.FLOAT
    ]
    if not lookups:
        raise RunError("it has no tables")
    nudge, pattern = (ir.val(name, ir.DataType.FLOAT, []) for name in (_NUDGE, _PATTERN))
    graph.inputs.extend([nudge, pattern])
    new = Builder(graph)
    for node in lookups:
        rows = node.outputs[0]
        shares = new("Mul", new("Sin", new("Mul", rows, pattern)), nudge)
        new.redirect(rows, new("Add", rows, new("Mul", rows, shares)))
        new.insert_after(node)

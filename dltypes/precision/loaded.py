"""An ONNX file that is read once, for every step of a change of precision."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.ir.dtypes import dtype_of
from dltypes.ir.nodes import attribute, nodes_of, op_of, operand
from dltypes.precision import files
from dltypes.precision.baseline import with_baseline
from dltypes.precision.graph import DATA_MOVEMENT
from dltypes.precision.options import GraphFile, Narrowing
from dltypes.precision.recipes import convert
from dltypes.precision.runner import Runner
from dltypes.precision.upcasting import in_float32
from dltypes.precision.verdict import judge
from dltypes.precision.weights import array_of
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.protocols.precision import Batch, Measured
from dltypes.system.progress import progress
from dltypes.verify.budget import Budget


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A search makes graphs by the hundred, which would keep the garbage collector busy."""
    usual = gc.get_threshold()
    gc.set_threshold(500_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class LoadedModel:
    @_collecting_seldom()
    def __init__(self, file: GraphFile) -> None:
        progress("reading its weights")
        self._model = files.at_opset(files.load(file), files.OLDEST_OPSET)

    def runnable(self, widen: bool) -> Runnable:
        """Run it in its own arithmetic, which ONNX Runtime may lack, or in 32 bits for 16."""
        return _Runnable(in_float32(self._model) if widen else self._model)

    @_collecting_seldom()
    def judge(self, dtype: DType | None, batches: Sequence[Batch]) -> Measured:
        """Judge it in its own dtypes, or in `dtype`. With no batches, judge only its constants."""
        return judge(self._model, dtype, batches)

    def with_baseline(self, narrowing: Narrowing) -> Budget | Finding:
        """Return the budget with a baseline from the samples, or why they can judge nothing."""
        return with_baseline(self._model, narrowing)

    @_collecting_seldom()
    def narrow(self, narrowing: Narrowing, path: Path, weights_name: str) -> Measured:
        """Write the narrow model. The file is to be dropped if a finding is an error."""
        return convert(self._model, narrowing, path, weights_name)


class _Runnable(Runnable):
    def __init__(self, model: ir.Model) -> None:
        self._model = model

    @cached_property
    def _run(self) -> Runner:
        return Runner(self._model)

    def run(self, feeds: Feeds, /) -> list[Array]:
        dtypes = {y.name: dtype_of(y) for y in self._model.graph.outputs}
        return [
            np.asarray(array, dtype.to("numpy")) if dtype and dtype.kind != "string" else array
            for name, array in self._run(feeds).items()
            for dtype in [dtypes[name]]
        ]

    def index_limits(self) -> Mapping[str, int]:
        limits = dict[str, int]()
        for node in nodes_of(self._model.graph):
            if op_of(node) == "Gather" and (table := array_of(node.inputs[0])) is not None:
                rows, x = table.shape[attribute(node, "axis", 0)], operand(node, 1)
                while (producer := x.producer()) and op_of(producer) in (*DATA_MOVEMENT, "Cast"):
                    x = operand(producer)
                limits[str(x.name)] = min(rows, limits.get(str(x.name), rows))
        return limits

"""An ONNX file that is read once, for every step of a change of precision."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.precision import files
from dltypes.precision.converting import narrow
from dltypes.precision.options import GraphFile, Narrowing
from dltypes.precision.reference import with_baseline
from dltypes.precision.source import runnable
from dltypes.precision.verdict import judge
from dltypes.protocols import Runnable
from dltypes.protocols.precision import Batch, Measured
from dltypes.system.progress import progress
from dltypes.verify.budget import Budget


class LoadedModel:
    def __init__(self, file: GraphFile) -> None:
        progress("reading its weights")
        self._net = files.at_opset(files.load(file), files.OLDEST_OPSET)

    def runnable(self, widen: bool) -> Runnable:
        """In its own arithmetic, which ONNX Runtime may lack, or with 32 bits in place of 16."""
        return runnable(self._net, widen)

    def judge(self, dtype: DType | None, batches: Sequence[Batch]) -> Measured:
        """The model in its own dtypes, or in `dtype`. With no batches, only its constants."""
        return judge(self._net, dtype, batches, progress)

    def with_baseline(self, narrowing: Narrowing) -> Budget | Finding:
        """The budget, once the model has run on the samples; or why they can judge nothing."""
        return with_baseline(self._net, narrowing, progress)

    def narrow(self, narrowing: Narrowing, path: Path, weights_name: str) -> Measured:
        """Write the narrow model. The file is to be dropped if a finding is an error."""
        return narrow(self._net, narrowing, path, weights_name, progress)

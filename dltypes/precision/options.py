"""What a change of precision is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dltypes.core.dtype import DType
from dltypes.inference.proof import Proof
from dltypes.protocols.precision import Batch

if TYPE_CHECKING:
    from dltypes.verify.budget import Budget


@dataclass(frozen=True)
class GraphFile:
    """`dtypes` has those of its tensors that ONNX's own inference may not find."""

    path: Path
    dtypes: Mapping[str, DType] = field(default_factory=dict)


@dataclass(frozen=True)
class Narrowing:
    """What a model is to become. Only `calibration` may steer that, and `held_out` judges it."""

    dtype: DType | None
    budget: Budget
    calibration: Sequence[Batch] = ()
    held_out: Sequence[Batch] = ()
    # Globs for the names of nodes and weights that stay as wide as they are.
    keep: Sequence[str] = ()
    cast_io: bool = False
    int32_inputs: bool = False
    verify: bool = True
    # The deployment target whose form of quantization is to be written.
    target: str | None = None


def graph_file(path: Path, proof: Proof) -> GraphFile:
    specs = (item for case in proof.analysis.cases for item in case.tensors.items())
    dtypes = {name: spec.dtype for name, spec in specs if spec.dtype and not spec.sequence}
    return GraphFile(path.absolute(), dtypes)

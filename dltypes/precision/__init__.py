"""Judge a graph in float16 or bfloat16, and convert it to those or to int8."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dltypes.precision.options import GraphFile

if TYPE_CHECKING:
    from dltypes.precision.loaded import LoadedModel


def load(file: GraphFile) -> LoadedModel:
    """Call this in a worker, which then is the only process to import onnx. Raises RunError."""
    from dltypes.precision.loaded import LoadedModel

    return LoadedModel(file)

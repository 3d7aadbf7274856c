"""Which nodes of a graph ONNX Runtime would run, and where."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.formats.onnx_graph import Model
from dltypes.protocols import Support
from dltypes_onnx.targets.blame import blamed
from dltypes_onnx.targets.kernels import Build, stored
from dltypes_onnx.targets.kernels import installed as installed_kernels
from dltypes_onnx.targets.placement import Placement
from dltypes_onnx.targets.uses import Survey, every

__all__ = ["at_nodes", "installed_kernels", "on_cpu", "on_cuda", "refusal"]


def on_cpu(model: Model, signature: Signature, kernels: Build | None) -> Support:
    build = kernels or stored()
    return Support(build.version, Placement(build, on_cuda=False).findings(model, signature))


def on_cuda(model: Model, signature: Signature) -> Support:
    return Support(stored().version, Placement(stored(), on_cuda=True).findings(model, signature))


def refusal(model: bytes, folder: Path | None, weights: Mapping[str, TensorSpec]) -> str | None:
    from dltypes_onnx.trials import load_at

    return load_at(None, model, folder, weights)


def at_nodes(model: Model, signature: Signature, refusals: Sequence[Finding]) -> list[Finding]:
    uses = list(every(Survey(model, signature).uses))
    return [found for refused in refusals for found in blamed(refused, uses)]

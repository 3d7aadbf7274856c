"""Which nodes of a graph ONNX Runtime would run, and where."""

from __future__ import annotations

from dltypes.core.signature import Signature
from dltypes.formats.onnx.graph import Model
from dltypes.protocols.runtimes import Support
from dltypes_onnx.providers.kernels import Build, stored
from dltypes_onnx.providers.kernels import installed as installed_kernels
from dltypes_onnx.providers.placement import Placement

__all__ = ["installed_kernels", "on_cpu", "on_cuda"]


def on_cpu(model: Model, signature: Signature, kernels: Build | None) -> Support:
    build = kernels or stored()
    return Support(build.version, Placement(build, on_cuda=False).findings(model, signature))


def on_cuda(model: Model, signature: Signature) -> Support:
    return Support(stored().version, Placement(stored(), on_cuda=True).findings(model, signature))

"""Which nodes of a graph ONNX Runtime would run, and where."""

from __future__ import annotations

from collections.abc import Sequence

from dltypes.core.signature import Signature
from dltypes.formats.onnx.graph import Model
from dltypes.protocols.runtimes import Support
from dltypes_onnx.providers.kernels import Build, stored, table
from dltypes_onnx.providers.kernels import installed as installed_kernels
from dltypes_onnx.providers.placement import Placement

__all__ = ["installed_kernels", "on_cpu", "release", "releases"]


def releases() -> Sequence[str]:
    return table().releases


def release(name: str, on_cuda: bool) -> Placement:
    return Placement(stored(name, on_cuda))


def on_cpu(model: Model, signature: Signature, kernels: Build | None) -> Support:
    return Placement(kernels or stored(releases()[-1])).judge(model, signature)

"""The names of deployment targets, and the stored table that each stands for."""

from __future__ import annotations

from collections.abc import Sequence

from dltypes.core.releases import release_named
from dltypes.errors import UsageError, did_you_mean, excerpt
from dltypes.protocols import registry
from dltypes.protocols.runtimes import Deployment, Release

CPU, CUDA, TENSORRT = "onnxruntime-cpu", "onnxruntime-cuda", "tensorrt"
# These read an ONNX file, and have a table for each release.
VERSIONED = (CPU, CUDA, TENSORRT)
NAMES = (*VERSIONED, "litert", "tvm")
_OTHER_NAMES = {
    "cpu": CPU,
    "ort": CPU,
    "onnxruntime": CPU,
    "cuda": CUDA,
    "onnxruntime-gpu": CUDA,
    "trt": TENSORRT,
    "tflite": "litert",
}


def deployment_named(text: object) -> Deployment:
    """From `NAME` or `NAME@VERSION`."""
    name, has_version, version = str(text).partition("@")
    if not isinstance(text, str) or name not in NAMES:
        similar = _OTHER_NAMES.get(name.lower(), name)
        hint = did_you_mean(similar, NAMES, f"the targets are {', '.join(NAMES)}")
        raise UsageError(f"no target `{excerpt(name)}`", hint)
    if not has_version:
        return Deployment(name)
    if name not in VERSIONED:
        hint = f"write `{name}`, and install the version that you deploy"
        raise UsageError(f"the target {name} takes no version", hint)
    return Deployment(name, release_named(version, releases_of(name), name))


def releases_of(name: str) -> Sequence[str]:
    if name == TENSORRT:
        return registry.adapter("tensorrt").engine_builder().releases()
    return registry.adapter("onnx").providers().releases()


def table_of(deployment: Deployment) -> Release:
    """That of the newest release, if none was named."""
    release = deployment.release or releases_of(deployment.name)[-1]
    if deployment.name == TENSORRT:
        return registry.adapter("tensorrt").engine_builder().release(release)
    return registry.adapter("onnx").providers().release(release, deployment.name == CUDA)

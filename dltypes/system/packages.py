"""Which optional packages are installed, found without importing them."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable

from dltypes.errors import MissingPackageError

# module: the distributions that provide it, the usual one first
_DISTRIBUTIONS = {
    "ai_edge_litert": ("ai-edge-litert",),
    "cupy": ("cupy-cuda12x", "cupy-cuda13x", "cupy-cuda11x", "cupy"),
    "google.protobuf": ("protobuf",),
    "huggingface_hub": ("huggingface-hub",),
    "jaxlib": ("jax",),
    "onnx_ir": ("onnx-ir",),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "tensorflow": ("tensorflow", "tensorflow-cpu", "tf-nightly"),
    "tvm": ("apache-tvm",),
}


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def versions(module: str) -> dict[str, str]:
    """By distribution. More than one means that they have overwritten each other."""
    from importlib import metadata

    names = _DISTRIBUTIONS.get(module, (module,))
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def version(module: str) -> str | None:
    return next(iter(versions(module).values()), None)


def require(modules: Iterable[str], purpose: str) -> None:
    """Refuse, with the command that installs them, unless all the modules are there."""
    if absent := [module for module in dict.fromkeys(modules) if not is_installed(module)]:
        raise missing(absent, purpose)


def missing(modules: Iterable[str], purpose: str) -> MissingPackageError:
    names = [_DISTRIBUTIONS.get(module, (module,))[0] for module in modules]
    verb = "is" if len(names) == 1 else "are"
    return MissingPackageError(
        f"{purpose} needs {', '.join(names)}, which {verb} not installed",
        f"run `pip install {' '.join(names)}`",
    )

"""Which optional packages are installed, found without importing them."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Iterable, Mapping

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
# The bounds in pyproject.toml. A framework is often installed first, where pip never sees them.
OLDEST = {"torch": "2.8", "jax": "0.8", "tensorflow": "2.19", "onnx": "1.18", "onnxruntime": "1.22"}


def is_usable(module: str) -> bool:
    return is_installed(module) and not outdated(module)


def outdated(module: str, needed: str | None = None) -> str | None:
    """The version that is here, if it is older than that, or else than dltypes supports."""
    if not (needed := needed or OLDEST.get(module)):
        return None
    found = str(getattr(sys.modules.get(module), "__version__", None) or version(module) or "")
    return found if found and _release(found) < _release(needed) else None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def versions(module: str) -> dict[str, str]:
    """By distribution. More than one means that they have overwritten each other."""
    from importlib import metadata

    names = _DISTRIBUTIONS.get(module, (module,))
    # The first on the path is the one that is imported.
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: each.version for name, each in found.items() if each}


def version(module: str) -> str | None:
    return next(iter(versions(module).values()), None)


def require(modules: Iterable[str], purpose: str) -> None:
    """Refuse, with the command that installs them, unless all the modules are usable."""
    if absent := [module for module in dict.fromkeys(modules) if not is_usable(module)]:
        raise missing(absent, purpose)


def require_release(module: str, needed: str, purpose: str) -> None:
    if outdated(module, needed):
        raise missing([module], purpose, OLDEST | {module: needed})


def missing(
    modules: Iterable[str], purpose: str, oldest: Mapping[str, str] = OLDEST
) -> MissingPackageError:
    """For modules that are absent or outdated."""
    absent, needs, requirements = [], [], []
    for module in modules:
        name = _DISTRIBUTIONS.get(module, (module,))[0]
        if is_installed(module) and (found := outdated(module, oldest.get(module))):
            name = next(iter(versions(module)), name)  # Another build would overwrite this one.
            needs.append(f"{name} {oldest[module]} or newer, but {found} is installed")
            requirements.append(f'"{name}>={oldest[module]}"')
        else:
            absent.append(name)
    if absent:
        verb = "is" if len(absent) == 1 else "are"
        needs.append(f"{', '.join(absent)}, which {verb} not installed")
    return MissingPackageError(
        f"{purpose} needs {', and '.join(needs)}",
        f"run `pip install {' '.join([*requirements, *absent])}`",
    )

"""Find adapters. This is the only module that imports one, and only when it is needed."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from dltypes.core.dtype_names import base_framework
from dltypes.core.errors import UsageError
from dltypes.packages import is_installed, missing

if TYPE_CHECKING:
    from dltypes import protocols

ENTRY_POINT_GROUP = "dltypes.adapters"

# framework: the top-level modules in which its classes are defined
BUILT_IN = {
    "numpy": ("numpy", "ml_dtypes"),
    "torch": ("torch",),
    "jax": ("jax", "jaxlib"),
    "keras": ("keras",),
    "tensorflow": ("tensorflow",),
    "onnx": ("onnx", "onnx_ml_pb2", "onnx_ir", "onnxruntime"),
}
# Models are only converted to these, or checked against them.
_RUNTIMES = ("litert", "tvm", "tensorrt")


def dtypes(framework: str) -> protocols.DTypeAdapter:
    if framework == "safetensors":
        return cast(
            "protocols.DTypeAdapter", importlib.import_module("dltypes.formats.safetensors")
        )
    return cast("protocols.DTypeAdapter", _load(framework, "dtypes"))


def tensors(framework: str) -> protocols.TensorAdapter:
    return cast("protocols.TensorAdapter", _load(framework, "tensors"))


def exchange(framework: str) -> protocols.ExchangeAdapter:
    return cast("protocols.ExchangeAdapter", _load(framework, "exchange"))


def structures(framework: str) -> protocols.StructureAdapter:
    return cast("protocols.StructureAdapter", _load(framework, "structures"))


def specs(framework: str) -> protocols.SpecAdapter:
    return cast("protocols.SpecAdapter", _load(framework, "specs"))


def models(framework: str) -> protocols.ModelAdapter:
    return cast("protocols.ModelAdapter", _load(framework, "models"))


def sources(framework: str) -> protocols.SourceAdapter:
    return cast("protocols.SourceAdapter", _load(framework, "sources"))


def probe(framework: str) -> protocols.PromotionProbe:
    return cast("protocols.PromotionProbe", _load(framework, "probe"))


def watching(framework: str) -> protocols.Watcher:
    return cast("protocols.Watcher", _load(framework, "watching"))


def scripts() -> protocols.ScriptFiles:
    return cast("protocols.ScriptFiles", _load("torch", "scripts"))


def targets(name: str) -> protocols.TargetAdapter:
    return cast("protocols.TargetAdapter", _load(name, "targets"))


def dynamic_shapes() -> protocols.DynamicShapesReader:
    return cast("protocols.DynamicShapesReader", _load("torch", "specs"))


def memory_formats() -> protocols.MemoryFormats:
    return cast("protocols.MemoryFormats", _load("torch", "exchange"))


def state_dicts() -> protocols.StateDictFiles:
    return cast("protocols.StateDictFiles", _load("torch", "state_dicts"))


def hub_conforming() -> protocols.HubConforming:
    return cast("protocols.HubConforming", _load("onnx", "conforming"))


def hub_writer() -> protocols.HubWriter:
    return cast("protocols.HubWriter", _load("onnx", "writing"))


def hub_restating() -> protocols.HubRestating:
    return cast("protocols.HubRestating", _load("onnx", "restating"))


def hub_models() -> protocols.HubModels:
    return cast("protocols.HubModels", _load("onnx", "models"))


def hub_inference() -> protocols.HubInference:
    return cast("protocols.HubInference", _load("onnx", "infer"))


def hub_lowering() -> protocols.HubLowering:
    return cast("protocols.HubLowering", _load("onnx", "lowering"))


def hub_trials() -> protocols.HubTrials:
    return cast("protocols.HubTrials", _load("onnx", "trials"))


def hub_runtime() -> protocols.HubRuntime:
    return cast("protocols.HubRuntime", _load("onnx", "runtime"))


def hub_variants() -> protocols.HubVariants:
    return cast("protocols.HubVariants", _load("onnx", "variants"))


def hub_workarounds() -> protocols.HubWorkarounds:
    return cast("protocols.HubWorkarounds", _load("onnx", "workarounds"))


def hub_precision() -> protocols.HubPrecision:
    return cast("protocols.HubPrecision", _load("onnx", "precision"))


def hub_targets() -> protocols.HubTargets:
    return cast("protocols.HubTargets", _load("onnx", "targets"))


def engine_builder() -> protocols.EngineBuilder:
    return cast("protocols.EngineBuilder", _load("tensorrt", "support"))


def owners(value: Any, part: str) -> Iterator[str]:
    """The frameworks that define the value's class or a base of it, and whose adapter has `part`.

    A value can only come from a framework that is loaded, so this imports none.
    """
    classes = (*type(value).__mro__, *(value.__mro__ if isinstance(value, type) else ()))
    roots = {str(cls.__module__).partition(".")[0] for cls in classes}
    found = [name for name, modules in BUILT_IN.items() if roots.intersection(modules)]
    if not found and not roots <= sys.stdlib_module_names:
        found = [name for name in _plugins() if name in roots]
    return (name for name in found if _has(name, part))


def provides(framework: str, part: str) -> bool:
    return (framework in BUILT_IN or framework in _plugins()) and _has(framework, part)


@cache
def _plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.module for point in entry_points(group=ENTRY_POINT_GROUP)}


@cache
def _package(framework: str) -> str:
    if framework in BUILT_IN or framework in _RUNTIMES:
        return f"dltypes_{framework}"
    return _plugins().get(framework) or f"dltypes_{base_framework(framework)}"


@cache
def _has(framework: str, part: str) -> bool:
    return is_installed(f"{_package(framework)}.{part}")


def _load(framework: str, part: str) -> ModuleType:
    if not _has(framework, part):
        raise UsageError(f"dltypes has no {part} for {framework}")
    try:
        return importlib.import_module(f"{_package(framework)}.{part}")
    except ModuleNotFoundError as error:
        raise missing([str(error.name).partition(".")[0]], f"working with {framework}") from error

"""Find adapters by their manifests. This is the only module that imports one."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from dltypes import protocols
from dltypes.core.dtype_names import base_framework
from dltypes.errors import UsageError, root_cause
from dltypes.protocols.manifest import Format, Manifest, Part, Target
from dltypes.system.packages import missing

T = TypeVar("T")

ENTRY_POINT_GROUP = "dltypes.adapters"
# In the order in which they are asked. A safetensors file starts with a length, which can look like
# any magic bytes, so NumPy is first; a Keras object can be TensorFlow's too, so Keras is before it.
_BUILT_IN = ("numpy", "torch", "jax", "keras", "tensorflow", "litert", "onnx", "tvm", "tensorrt")


@cache
def built_in() -> dict[str, Manifest]:
    return {name: import_module(f"dltypes_{name}").MANIFEST for name in _BUILT_IN}


@cache
def plugins() -> dict[str, Manifest]:
    from importlib.metadata import entry_points

    found = {}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            found[point.name] = import_module(point.module).MANIFEST
        except Exception as error:
            message = f"the dltypes adapter {point.module} cannot be loaded: {root_cause(error)}"
            raise UsageError(message, "upgrade or uninstall it") from error
    return found


def manifests() -> Iterator[Manifest]:
    """Looking for plugins is slow, so it waits until the built-in adapters have been asked."""
    yield from built_in().values()
    yield from plugins().values()


def manifest(framework: str) -> Manifest:
    """`framework` may be a mode, such as `jax-x64`."""
    found = built_in().get(framework) or plugins().get(framework)
    if found is None and (found := built_in().get(base_framework(framework))) is None:
        raise UsageError(f"dltypes has no adapter for {framework}")
    return found


def built_in_formats() -> Iterator[Format]:
    return (format for each in built_in().values() for format in each.formats)


def plugin_formats() -> Iterator[Format]:
    return (format for each in plugins().values() for format in each.formats)


def formats() -> Iterator[Format]:
    return (format for each in manifests() for format in each.formats)


def targets() -> Iterator[Target]:
    return (target for each in manifests() for target in each.targets)


def owners(value: Any, part: str) -> Iterator[str]:
    """The frameworks that define the value's class or a base of it, and whose adapter has `part`.

    A value can only come from a framework that is loaded, so this imports none.
    """
    classes = (*type(value).__mro__, *(value.__mro__ if isinstance(value, type) else ()))
    roots = {str(cls.__module__).partition(".")[0] for cls in classes}
    found = [each for each in built_in().values() if not roots.isdisjoint(each.modules)]
    if not found and not roots <= sys.stdlib_module_names:
        found = [each for each in plugins().values() if not roots.isdisjoint(each.modules)]
    return (each.name for each in found if getattr(each, part))


def provides(framework: str, part: str) -> bool:
    return any(each.name == framework and getattr(each, part) for each in manifests())


def _load(part: Part[T], framework: str, what: str) -> T:
    if part is None:
        raise UsageError(f"dltypes has no {what} for {framework}")
    try:
        return part()
    except ModuleNotFoundError as error:
        raise missing([str(error.name).partition(".")[0]], f"working with {framework}") from error


def dtypes(framework: str) -> protocols.DTypeAdapter:
    return _load(manifest(framework).dtypes, framework, "dtypes")


def tensors(framework: str) -> protocols.TensorAdapter:
    return _load(manifest(framework).tensors, framework, "tensors")


def exchange(framework: str) -> protocols.ExchangeAdapter:
    return _load(manifest(framework).exchange, framework, "exchange")


def structures(framework: str) -> protocols.StructureAdapter:
    return _load(manifest(framework).structures, framework, "structures")


def sharding(framework: str) -> protocols.ShardedTensors:
    return _load(manifest(framework).sharding, framework, "sharding")


def specs(framework: str) -> protocols.SpecAdapter:
    return _load(manifest(framework).specs, framework, "specs")


def models(framework: str) -> protocols.ModelAdapter:
    return _load(manifest(framework).models, framework, "models")


def sources(framework: str) -> protocols.SourceAdapter:
    return _load(manifest(framework).sources, framework, "sources")


def builder(framework: str) -> protocols.Builder:
    return _load(manifest(framework).builder, framework, "builder")


def compiler(framework: str) -> protocols.Compiler:
    return _load(manifest(framework).compiler, framework, "compiler")


def quantizer(framework: str) -> protocols.Quantizer:
    return _load(manifest(framework).quantizer, framework, "quantizer")


def probe(framework: str) -> protocols.PromotionProbe:
    return _load(manifest(framework).probe, framework, "probe")


def audit_hooks(framework: str) -> protocols.AuditHooks:
    return _load(manifest(framework).audit_hooks, framework, "audit_hooks")


def memory_formats() -> protocols.MemoryFormats:
    return _load(manifest("torch").memory_formats, "torch", "memory_formats")


def dynamic_shapes() -> protocols.DynamicShapesReader:
    return _load(manifest("torch").dynamic_shapes, "torch", "dynamic_shapes")


def state_dicts() -> protocols.StateDictFiles:
    return _load(manifest("torch").state_dicts, "torch", "state_dicts")


def runtime() -> protocols.Runtime:
    return _load(manifest("onnx").runtime, "onnx", "runtime")


def dry_runs() -> protocols.DryRuns:
    return _load(manifest("onnx").dry_runs, "onnx", "dry_runs")


def providers() -> protocols.ExecutionProviders:
    return _load(manifest("onnx").providers, "onnx", "providers")


def engine_builder() -> protocols.EngineBuilder:
    return _load(manifest("tensorrt").engine_builder, "tensorrt", "engine_builder")

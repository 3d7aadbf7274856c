"""Find adapters by their manifests. This is the only module that imports one."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dltypes.core.dtype_names import base_framework
from dltypes.errors import UsageError, root_cause
from dltypes.protocols.manifest import Format, Manifest, Target

if TYPE_CHECKING:
    from dltypes.protocols.runtimes import Runtime

ENTRY_POINT_GROUP = "dltypes.adapters"
# In the order in which they are asked. A safetensors file starts with a length, which can look like
# any magic bytes, so NumPy is first; a Keras object can be TensorFlow's too, so Keras is before it.
_BUILT_IN = "numpy torch jax keras tensorflow litert onnx tvm tensorrt transformers cupy".split()
# It takes the arrays that no framework's adapter does.
DLPACK = "dlpack"


@cache
def built_in() -> dict[str, Manifest]:
    return {name: import_module(f"dltypes_{name}").MANIFEST for name in (*_BUILT_IN, DLPACK)}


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


def adapter(framework: str) -> Manifest:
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
        if not found and speaks_dlpack(value):
            found = [built_in()[DLPACK]]
    return (each.name for each in found if each.provides(part))


def speaks_dlpack(value: Any) -> bool:
    """Without `getattr`, which some objects answer for every name."""
    from inspect import getattr_static

    return not isinstance(value, type) and getattr_static(value, "__dlpack__", None) is not None


def provides(framework: str, part: str) -> bool:
    return any(each.name == framework and each.provides(part) for each in manifests())


def runtime() -> Runtime:
    return adapter("onnx").runtime()

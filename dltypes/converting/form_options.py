"""What a caller may ask of the result's opset, runtime and layout."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from dltypes.converting.request import Request
from dltypes.errors import UsageError, excerpt
from dltypes.formats.onnx.schemas import newest_opsets
from dltypes.protocols.deployments import CPU, VERSIONED, deployment_named, releases_of, table_of
from dltypes.protocols.manifest import Target
from dltypes.protocols.runtimes import Deployment
from dltypes.system import packages

# Before this, ops had no negative axes and took most of their settings as attributes.
OLDEST_OPSET = 11


def deployment_from(target: Any) -> Deployment | None:
    """`onnxruntime-cpu` alone is the installed release, as it is for `check`."""
    if target is None:
        return None
    if isinstance(target, list | tuple):
        raise UsageError("a file is written for one target", "name the oldest one that you deploy")
    deployment = deployment_named(target)
    if deployment.name not in VERSIONED:
        hint = f"pass --to {deployment.name} in its place"
        raise UsageError(f"{deployment.name} reads a format of its own, and no ONNX file", hint)
    installed = ".".join((packages.version("onnxruntime") or "").split(".")[:2])
    if deployment == Deployment(CPU) and installed in releases_of(CPU):
        return Deployment(CPU, installed)
    return deployment


def names_from(channels_last: Any) -> tuple[str, ...]:
    is_many = isinstance(channels_last, Iterable) and not isinstance(channels_last, str)
    names = list(channels_last) if is_many else [] if channels_last is None else [channels_last]
    if not all(isinstance(name, str) for name in names):
        hint = 'pass the names of inputs or outputs, as in channels_last=["image"]'
        raise UsageError(f"`channels_last` is {excerpt(repr(channels_last))}", hint)
    return tuple(dict.fromkeys(names))


def require_onnx_form(request: Request, target: Target) -> None:
    opset, deployment = request.opset, request.deployment
    if target.name != "onnx" and (opset is not None or deployment):
        flag = "--target" if deployment else "--opset"
        message = f"{flag} is about an ONNX file, and the result is for {target.name}"
        raise UsageError(message, "leave it out")
    if opset is None:
        return
    newest = newest_opsets()[""]
    if not isinstance(opset, Integral) or not OLDEST_OPSET <= int(opset) <= newest:
        message = f"cannot write opset {excerpt(repr(opset))}"
        raise UsageError(message, f"choose one from {OLDEST_OPSET} to {newest}")
    if deployment and opset > (last := (table := table_of(deployment)).newest_opset("") or opset):
        hint = f"leave out --opset, or choose one up to {last}"
        raise UsageError(f"{table.title} does not take opset {opset}", hint)

"""Which nodes of a graph ONNX Runtime would run, and where."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.formats.onnx_graph import Model
from dltypes.protocols import Support
from dltypes_onnx.targets.kernels import Build, stored
from dltypes_onnx.targets.kernels import installed as installed_kernels
from dltypes_onnx.targets.placement import Placement
from dltypes_onnx.targets.uses import Survey, Use, every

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
    return [found for refused in refusals for found in _at_nodes(refused, uses)]


def _at_nodes(refused: Finding, uses: Sequence[Use]) -> list[Finding]:
    """The lowering names a few nodes of an op that it lacks, and an unnamed one by its output."""
    named = (u for u in uses if refused.where in (u.stored.name, *u.stored.outputs[:1]))
    if (first := next(named, None)) is None:
        return [refused]
    cause = refused.message.partition(", at `")[0]
    is_whole_op = cause.endswith("has no lowering at this opset")
    if not is_whole_op:
        return [replace(refused, node=first.finding(refused.code, "", "").node)]
    alike = (use for use in uses if (use.title, use.opset) == (first.title, first.opset))
    message = f"dltypes' converter has no {first.title} at opset {first.opset}"
    return [use.finding(refused.code, message, refused.hint) for use in alike]

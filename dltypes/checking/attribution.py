"""From what a converter refused to the nodes of the ONNX graph that it meant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.formats.onnx.graph import Model
from dltypes.inference.uses import Survey, Use, every


def _attributed(refused: Finding, uses: Sequence[Use]) -> list[Finding]:
    """The finding as it is, where its nodes cannot be told for sure."""
    if refused.missing_native_op:
        # LiteRT knows nothing of the nodes, but most of its ops have ONNX's names.
        alike = [use for use in uses if use.title == refused.missing_native_op]
        if len({use.types for use in alike}) != 1:
            return [refused]
        message = f"LiteRT has no builtin op for {alike[0].op} at opset {alike[0].opset}"
        return [use.finding(refused.code, message, refused.hint) for use in alike]
    # The lowering calls a node that has no name after its output.
    named = (use for use in uses if refused.where in (use.stored.name, *use.stored.outputs[:1]))
    if (first := next(named, None)) is None:
        return [refused]
    if refused.missing_op is None:
        return [replace(refused, node=first.finding(refused.code, "", "").node)]
    message = f"{first.title} has no lowering at opset {first.opset}"
    return [
        use.finding(refused.code, message, refused.hint)
        for use in uses
        if (use.title, use.opset) == (first.title, first.opset)
    ]


def at_nodes(model: Model, signature: Signature, refusals: Sequence[Finding]) -> list[Finding]:
    uses = list(every(Survey(model, signature).uses))
    return [found for refused in refusals for found in _attributed(refused, uses)]

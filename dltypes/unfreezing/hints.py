"""Name `--unfreeze` as the fix of a frozen dim, where it would work."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.errors import SpecError
from dltypes.formats.onnx.graph import MAX_READ_WEIGHT, read_graph_model
from dltypes.inference.proof import Proof, open_graph

_FIX = "a size was traced into the graph as a number: `dltypes convert --unfreeze` frees it"


def with_unfreeze_hints(
    findings: Sequence[Finding], source: Any, signature: Signature, proof: Proof
) -> list[Finding]:
    """`proof` is that of an ONNX model, for the sizes that `signature` declares."""
    if any(each.code == "frozen-dim" for each in findings) and _can_unfreeze(
        source, signature, proof
    ):
        return [replace(f, hint=_FIX) if f.code == "frozen-dim" else f for f in findings]
    return list(findings)


def _can_unfreeze(source: Any, signature: Signature, proof: Proof) -> bool:
    from dltypes.unfreezing.constants import Constants
    from dltypes.unfreezing.dims import readings
    from dltypes.unfreezing.edits import Conflict
    from dltypes.unfreezing.planning import plan_edits

    with open_graph(source) as opened:
        if opened is None or any(
            each.severity == "error" and each.code != "false-declaration" for each in proof.findings
        ):
            return False
        model, constants = read_graph_model(*opened), Constants(*opened, MAX_READ_WEIGHT)
        for freed in readings(replace(signature, constraints=()), {}, proof, model.graph):
            with suppress(Conflict, SpecError):
                return bool(plan_edits(model, freed, constants).edits)
    return False

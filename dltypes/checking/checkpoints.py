"""Hold a quantized checkpoint to its config, and look at its scales."""

from __future__ import annotations

from pathlib import Path

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.files.detect import identify_checkpoint
from dltypes.formats import reading


def quantization_findings(path: Path, model: Signature) -> list[Finding]:
    """The reader has noted any that the header shows."""
    is_quantized = model.notes or any(spec.scheme for spec in model.parameters.values())
    if model.format not in ("safetensors", "gguf") or not is_quantized:
        return []
    from dltypes.casting.decoding.scales import scale_findings
    from dltypes.casting.sources import open_checkpoint

    found = identify_checkpoint(path)
    assert found is not None
    with open_checkpoint(path, *found) as (_, quantized), reading(path):
        return [*quantized.findings, *scale_findings(quantized.weights)]

"""Whether the installed LiteRT takes a `.tflite` file."""

from __future__ import annotations

from pathlib import Path

from dltypes import formats
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.formats.blob import open_blob
from dltypes.formats.tflite.model import Operator, read_model
from dltypes_litert.interpreter import Interpreter


def unsupported(path: Path, signature: Signature) -> list[Finding]:
    """The runtime has a few custom ops of its own, and stops at the first that it lacks."""
    cause = Interpreter(path, signature.name).refusal(is_static=not signature.symbols)
    if cause is None:
        return []
    with formats.reading(path), open_blob(path) as blob:
        graphs = read_model(blob).graphs
        custom = [op for graph in graphs for op in graph.operators if op.is_custom]
        found = [_at(op) for op in custom if op.op in cause or op.op.startswith("Flex")]
    hint = "change what the message names, or try another version of the runtime"
    whole = Finding("target-unsupported", f"LiteRT cannot load it: {cause}", hint)
    return found or [whole]


def _at(op: Operator) -> Finding:
    if op.op.startswith("Flex"):
        message = f"TensorFlow's {op.op.removeprefix('Flex')} is no builtin op of LiteRT"
        hint = "write that part with other ops, or ship the Flex delegate and ignore this finding"
    else:
        message = f"LiteRT has no kernel for the custom op {op.op}"
        hint = "write that part with builtin ops, or register the kernel and ignore this finding"
    return Finding("target-unsupported", message, hint, op.name, node=f"{op.name}: {op.op}")

"""Take out of a model what tells of the machine that it was made on: paths and lines of source."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import Any

import onnx

from dltypes.formats.onnx.graph import TRACE_KEY, innermost_line

# torch's own text for a node, with its arguments.
_FX_KEY = "pkg.torch.onnx.fx_node"
_ROOTS = "Users content data home kaggle media mnt opt private root scratch srv tmp usr var work"
_PART = r"""[^\s"'<>|,;:()\[\]{}]"""
# A node's name may look like a path too, so one counts only from a usual root, or to Python source.
_PATH = re.compile(
    rf"(?<![\w./\\])(?:/(?:{_ROOTS.replace(' ', '|')}|workspace)/{_PART}*|/{_PART}+\.py\b"
    rf"|[A-Za-z]:[\\/]{_PART}+)"
)


def scrub(model: onnx.ModelProto) -> None:
    """A node keeps its module path, and the name of its file with the line."""
    for part in _parts(model):
        if part.doc_string:
            part.doc_string = _description(part.doc_string)
        entries = getattr(part, "metadata_props", ())
        for index, entry in reversed(list(enumerate(entries))):
            is_trace = entry.key == TRACE_KEY
            entry.value = _frame(entry.value, True) if is_trace else _PATH.sub(_name, entry.value)
            if entry.key == _FX_KEY or (is_trace and not entry.value):
                del part.metadata_props[index]
    model.graph.name = _PATH.sub(_name, model.graph.name)


def _description(text: str) -> str:
    is_trace = re.search(r'File "[^"\n]+", line \d+|\.py\(\d+\): ', text)
    return _frame(text, is_innermost_last=False) if is_trace else _PATH.sub(_name, text)


def _frame(trace: str, is_innermost_last: bool) -> str:
    path, _, line = (innermost_line(trace, is_innermost_last) or "").rpartition(":")
    return f'File "{PureWindowsPath(path).name}", line {line}' if path else ""


def _name(found: re.Match[str]) -> str:
    path = PureWindowsPath(found[0])  # It reads both kinds of slash.
    return "~" if path.parent.name in ("home", "Users") else path.name


def _parts(model: onnx.ModelProto) -> Iterator[Any]:
    yield model
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from (function, *function.value_info, *_in_nodes(function.node))


def _in_graph(graph: onnx.GraphProto) -> Iterator[Any]:
    yield from (graph, *graph.input, *graph.output, *graph.value_info, *graph.initializer)
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Any) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield attribute
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _in_graph(graph)

"""Decide whether a SavedModel can be loaded and run without touching anything but its tensors.

Its graph may hold ops that read and write files, call Python or reach the network. Every op that
loading or calling can run is held against `saved_model_ops.txt`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from dltypes.errors import excerpt
from dltypes.formats import reading
from dltypes.formats.blob import open_blob, untrusted
from dltypes.formats.protobuf import Message

_META_GRAPHS = 2
_GRAPH_DEF, _SAVER, _COLLECTIONS, _SIGNATURES, _OBJECT_GRAPH = 2, 3, 4, 5, 7
_SAVE_TENSOR, _RESTORE_OP = 2, 3
_NODES, _LIBRARY, _FUNCTIONS = 1, 2, 1
_FUNCTION_SIGNATURE, _FUNCTION_NODES = 1, 3
_NAME, _OP, _INPUTS, _ATTRIBUTES = 1, 2, 3, 5
_VALUE_LIST, _VALUE_TEXT, _VALUE_FUNCTION, _LIST_FUNCTIONS, _FUNCTION_ATTRIBUTES = 1, 2, 10, 9, 2


def screen(path: Path) -> None:
    """Raise unless all that can run is computation, and the restoring of its own variables."""
    with reading(path), open_blob(path / "saved_model.pb" if path.is_dir() else path) as blob:
        for meta_graph in Message(blob).messages(_META_GRAPHS):
            if risk := next(_Graph(meta_graph).risks(), None):
                raise untrusted(risk)


@cache
def _allowed() -> frozenset[str]:
    lines = Path(__file__).with_name("saved_model_ops.txt").read_text().splitlines()
    return frozenset(op for line in lines if not line.startswith("#") for op in line.split())


class _Graph:
    def __init__(self, meta_graph: Message) -> None:
        self.meta_graph = meta_graph
        graph = meta_graph.message(_GRAPH_DEF)
        # A name that is used twice stands for both, whichever TensorFlow would pick.
        self.nodes: dict[str, list[Message]] = {}
        self.functions: dict[str, list[Message]] = {}
        for node in graph.messages(_NODES):
            self.nodes.setdefault(node.text(_NAME), []).append(node)
        for function in graph.message(_LIBRARY).messages(_FUNCTIONS):
            name = function.message(_FUNCTION_SIGNATURE).text(_NAME)
            self.functions.setdefault(name, []).extend(function.messages(_FUNCTION_NODES))
        # Protobuf merges a field that is given twice, and this reader sees only the last.
        fields = (_GRAPH_DEF, _SAVER, _OBJECT_GRAPH)
        counts = [len([*meta_graph.messages(field)]) for field in fields]
        self.is_ambiguous = max(*counts, len([*graph.messages(_LIBRARY)])) > 1

    def risks(self) -> Iterator[str]:
        if self.is_ambiguous:
            yield "a structure that dltypes cannot screen"
        saver = self.meta_graph.message(_SAVER)
        restoring = self._ancestors([saver.text(_RESTORE_OP)])
        of_the_saver = restoring | self._ancestors([saver.text(_SAVE_TENSOR)])
        mentions = b"\0".join(
            value.serialized()
            for field in (_SIGNATURES, _COLLECTIONS)
            for key, value in self.meta_graph.messages_by_key(field).items()
            if (field, key) != (_COLLECTIONS, "savers")
        )
        roots = (n for n in self.nodes if n not in of_the_saver or n.encode() in mentions)
        called = self.meta_graph.message(_OBJECT_GRAPH).serialized()
        functions = [name for name in self.functions if name.encode() in called]
        yield from self._risks(self._ancestors(roots), functions, _allowed())
        yield from self._risks(restoring, [], _allowed() | {"RestoreV2"})

    def _ancestors(self, edges: Iterable[str]) -> set[str]:
        found, waiting = set(), list(edges)
        while waiting:
            name = waiting.pop().removeprefix("^").partition(":")[0]
            if name in self.nodes and name not in found:
                found.add(name)
                waiting += (edge for node in self.nodes[name] for edge in node.texts(_INPUTS))
        return found

    def _risks(self, names: set[str], functions: list[str], ops: frozenset[str]) -> Iterator[str]:
        entered = set(functions)
        waiting = [node for name in sorted(names) for node in self.nodes[name]]
        waiting += (node for name in functions for node in self.functions[name])
        while waiting:
            op = (node := waiting.pop()).text(_OP)
            attributes = node.messages_by_key(_ATTRIBUTES)
            # TensorFlow writes function names with a prefix that no op has.
            is_call = op in self.functions and op.startswith("__")
            if op not in ops and not is_call and not _prints_to_a_stream(op, attributes):
                yield f"the op `{excerpt(op)}`, at `{excerpt(node.text(_NAME))}`"
            for name in {op, *_functions_in(attributes.values())} - entered:
                entered.add(name)
                waiting += self.functions.get(name, ())


def _prints_to_a_stream(op: str, attributes: dict[str, Message]) -> bool:
    stream = attributes.get("output_stream")
    return op == "PrintV2" and (stream is None or not stream.text(_VALUE_TEXT).startswith("file:"))


def _functions_in(values: Iterable[Message]) -> Iterator[str]:
    for value in values:
        lists = value.messages(_VALUE_LIST)
        listed = (function for each in lists for function in each.messages(_LIST_FUNCTIONS))
        for function in (*value.messages(_VALUE_FUNCTION), *listed):
            yield function.text(_NAME)
            yield from _functions_in(function.messages_by_key(_FUNCTION_ATTRIBUTES).values())

"""The subgraphs of a TFLite file, and its entry points. Weights stay in the file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dltypes.formats.blob import Blob, damaged
from dltypes.formats.flatbuffer import Table
from dltypes.formats.tflite.operators import BUILTINS, read_options
from dltypes.formats.tflite.tensor import Tensor, states_rank

_MODEL_OPERATORS, _MODEL_SUBGRAPHS, _MODEL_BUFFERS, _MODEL_SIGNATURES = 1, 2, 4, 7
_CODE_OLD, _CODE_CUSTOM, _CODE_BUILTIN = 0, 1, 3
_GRAPH_TENSORS, _GRAPH_INPUTS, _GRAPH_OUTPUTS, _GRAPH_OPERATORS = range(4)
_OP_CODE, _OP_INPUTS, _OP_OUTPUTS, _OP_OPTIONS, _OP_MORE_OPTIONS = 0, 1, 2, 4, 12
_BUFFER_DATA, _BUFFER_OFFSET, _BUFFER_SIZE = range(3)
_SIGNATURE_INPUTS, _SIGNATURE_OUTPUTS, _SIGNATURE_KEY, _SIGNATURE_SUBGRAPH = 0, 1, 2, 4
_ENTRY_NAME, _ENTRY_TENSOR = 0, 1


@dataclass(frozen=True, eq=False)
class Operator:
    """`op` is a builtin's name, or a custom op's own. An input that is left out is None."""

    op: str
    is_custom: bool
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any]
    position: int

    @property
    def name(self) -> str:
        """The file names no ops, so viewers call one after its result."""
        return next((x.name for x in self.outputs if x.name), f"{self.op}_{self.position}")


@dataclass(frozen=True, eq=False)
class Subgraph:
    _table: Table
    _codes: Sequence[Table]
    tensors: Sequence[Tensor]

    @cached_property
    def inputs(self) -> list[Tensor]:
        return [self.tensor(index) for index in self._table.numbers(_GRAPH_INPUTS, "i")]

    @cached_property
    def outputs(self) -> list[Tensor]:
        return [self.tensor(index) for index in self._table.numbers(_GRAPH_OUTPUTS, "i")]

    @cached_property
    def operators(self) -> list[Operator]:
        return [self._operator(*each) for each in enumerate(self._table.tables(_GRAPH_OPERATORS))]

    def tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self.tensors):
            raise damaged(f"it refers to tensor {index:,} of {len(self.tensors):,}")
        return self.tensors[index]

    def _operator(self, position: int, table: Table) -> Operator:
        if (index := table.integer(_OP_CODE, "I")) >= len(self._codes):
            raise damaged(f"it refers to op code {index:,} of {len(self._codes):,}")
        code = self._codes[index]
        number = max(code.integer(_CODE_OLD, "b"), code.integer(_CODE_BUILTIN, "i"))
        op = BUILTINS[number] if 0 <= number < len(BUILTINS) else f"BUILTIN_{number}"
        inputs = [None if i == -1 else self.tensor(i) for i in table.numbers(_OP_INPUTS, "i")]
        outputs = [self.tensor(index) for index in table.numbers(_OP_OUTPUTS, "i")]
        if op == "CUSTOM":
            return Operator(code.text(_CODE_CUSTOM) or op, True, inputs, outputs, {}, position)
        options = read_options(op, table.table(_OP_OPTIONS) or table.table(_OP_MORE_OPTIONS))
        return Operator(op, False, inputs, outputs, options, position)


class Entry(NamedTuple):
    """A way to call the model: a subgraph, and the names of its inputs and outputs."""

    graph: Subgraph
    inputs: Sequence[tuple[str, Tensor]]
    outputs: Sequence[tuple[str, Tensor]]


class Model(NamedTuple):
    """A file with no signatures has one entry, under None."""

    graphs: Sequence[Subgraph]
    entries: Mapping[str | None, Entry]


def read_model(blob: Blob) -> Model:
    """It reads on from `blob` as its parts are used."""
    if blob.peek(4, 4) != b"TFL3":
        raise damaged("it lacks the TFL3 mark, so it is damaged or in another format")
    root = Table.root(blob)
    codes = root.tables(_MODEL_OPERATORS)  # These end the file, so reading them detects a cut.
    buffers = [_contents(buffer, blob) for buffer in root.tables(_MODEL_BUFFERS)]
    stored = [(graph, graph.tables(_GRAPH_TENSORS)) for graph in root.tables(_MODEL_SUBGRAPHS)]
    are_ranks_stated = any(states_rank(tensor) for _, tensors in stored for tensor in tensors)
    graphs = [
        Subgraph(graph, codes, [Tensor(tensor, buffers, are_ranks_stated) for tensor in tensors])
        for graph, tensors in stored
    ]
    entries: dict[str | None, Entry] = {
        each.text(_SIGNATURE_KEY): _entry(each, graphs[each.integer(_SIGNATURE_SUBGRAPH, "I")])
        for each in root.tables(_MODEL_SIGNATURES)
    }
    if not entries:
        main = graphs[0]
        sides = ([(x.name, x) for x in dict.fromkeys(side)] for side in (main.inputs, main.outputs))
        entries[None] = Entry(main, *sides)
    return Model(graphs, entries)


def _entry(definition: Table, graph: Subgraph) -> Entry:
    def listed(slot: int) -> list[tuple[str, Tensor]]:
        items = definition.tables(slot)
        tensors = [graph.tensor(item.integer(_ENTRY_TENSOR, "I")) for item in items]
        return [
            (item.text(_ENTRY_NAME) or x.name, x) for item, x in zip(items, tensors, strict=True)
        ]

    return Entry(graph, listed(_SIGNATURE_INPUTS), listed(_SIGNATURE_OUTPUTS))


def _contents(buffer: Table, blob: Blob) -> Blob:
    offset, size = buffer.integer(_BUFFER_OFFSET, "Q"), buffer.integer(_BUFFER_SIZE, "Q")
    if offset <= 1:  # Only large models keep their weights after the flatbuffer.
        offset, size = buffer.data(_BUFFER_DATA).span
    return blob.slice(offset, size)

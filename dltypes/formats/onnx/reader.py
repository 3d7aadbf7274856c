"""The signature of an ONNX model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from dltypes.core import clauses
from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES, from_code
from dltypes.core.ports import MAX_NESTING, Port, Ports, map_specs, unique_name
from dltypes.core.signature import Signature, all_symbols, name_by_position
from dltypes.core.spec import tensor_spec
from dltypes.errors import DLTypesError
from dltypes.formats.blob import damaged, open_blob, parse_json
from dltypes.formats.onnx import fields as proto
from dltypes.formats.onnx.quantization import OPS as SCALING_OPS
from dltypes.formats.onnx.quantization import Scales
from dltypes.formats.onnx.tensor import dims_of, needed_bytes
from dltypes.formats.protobuf import Message
from dltypes.formats.side_files import shortfalls
from dltypes.symbolic.constraint import Constraint
from dltypes.symbolic.dim import Dim, Expr, symbol, symbols_of
from dltypes.symbolic.expression import is_symbol_name, parse_exported_dim, parse_limits

# ONNX has no place for a dim's range, so `convert` records the source's under this metadata key.
LIMITS_KEY, BEHAVIOUR_KEY = "dltypes.require", "dltypes.behaviour"
CONTROL_FLOW_OPS = ("If", "Loop", "Scan", "SequenceMap")

# Texts that exporters write for "unknown". Two of them are not one size.
_ANONYMOUS = ("", "?", "*", "-1", "_", "None", "null")


@dataclass(frozen=True)
class Declared:
    """A value info, with each dim as the file has it."""

    name: str
    dtype: DType | None = None
    dims: Sequence[int | str | None] | None = None
    optional: bool = False
    sequence: bool = False
    note: str | None = None


def read(path: Path) -> list[Signature]:
    with open_blob(path) as blob:
        model = Message(blob)
        # The opsets are written after the graph, so a file cut between fields lacks them.
        needs_opset = not 0 < model.integer(proto.MODEL_IR_VERSION) < 3
        if not model.has(proto.MODEL_GRAPH) or (needs_opset and not model.has(proto.MODEL_OPSET)):
            lacking = "opset" if model.has(proto.MODEL_GRAPH) else "graph"
            raise damaged(f"it has no {lacking}, so it is cut short or in another format")
        return [read_model(model, path)]


def weights_files(path: Path) -> set[str]:
    """The files that hold its external weights, as it names them."""
    with open_blob(path) as blob:
        return set(needed_bytes(_Contents(Message(blob)).stored))


def read_model(model: Message, path: Path | None = None) -> Signature:
    graph, contents = model.message(proto.MODEL_GRAPH), _Contents(model)
    absent = shortfalls(path, needed_bytes(contents.stored)) if path else ()
    outermost = (tensor for tensor, _, depth in contents.weights if depth == 0)
    defaults = {tensor.text(proto.TENSOR_NAME): tensor for tensor in outermost}
    scales = Scales(contents.scaling, defaults, path and path.parent)
    inputs = [read_value(value) for value in graph.messages(proto.GRAPH_INPUT)]
    # A graph may list one value as an output twice.
    outputs = {v.name: v for v in map(read_value, graph.messages(proto.GRAPH_OUTPUT))}
    signature = signature_of([v for v in inputs if v.name not in defaults], [*outputs.values()])
    metadata = model.strings_by_key(proto.MODEL_METADATA)
    return replace(
        signature,
        inputs=map_specs(signature.inputs, lambda port: scales.attached(port.name, port.spec)),
        outputs=map_specs(signature.outputs, lambda port: scales.attached(port.name, port.spec)),
        parameters=Ports(_parameters(contents, scales)),
        assumed=_recorded_limits(metadata.get(LIMITS_KEY), signature),
        behaviour=_recorded_behaviour(metadata.get(BEHAVIOUR_KEY), signature),
        provenance=replace(
            signature.provenance,
            overridable=frozenset(value.name for value in inputs if value.name in defaults),
            missing_weights=absent,
        ),
    )


def _parameters(contents: _Contents, scales: Scales) -> Iterator[Port]:
    taken: set[str] = set()  # Sibling subgraphs may use the same names.
    for tensor, dims, depth in contents.weights:
        name = tensor.text(proto.TENSOR_NAME)
        spec = tensor_spec(_dtype(tensor.integer(proto.TENSOR_DTYPE)), dims)
        yield Port((unique_name(name, taken, "'"),), spec if depth else scales.attached(name, spec))


def read_value(value: Message) -> Declared:
    name, kind = value.text(proto.VALUE_NAME), value.message(proto.VALUE_TYPE)
    optional = kind.has(proto.TYPE_OPTIONAL)
    kind = kind.message(proto.TYPE_OPTIONAL).message(proto.TYPE_ELEMENT) if optional else kind
    sequence = kind.has(proto.TYPE_SEQUENCE)
    kind = kind.message(proto.TYPE_SEQUENCE).message(proto.TYPE_ELEMENT) if sequence else kind
    if not kind.has(proto.TYPE_TENSOR) and not kind.has(proto.TYPE_SPARSE):
        note = f"`{name}` has no tensor type (it may be a map), so nothing is known of it"
        return Declared(name, None, None, optional, sequence, note)
    tensor = kind.message(proto.TYPE_TENSOR if kind.has(proto.TYPE_TENSOR) else proto.TYPE_SPARSE)
    dims = [
        dim.integer(proto.DIM_VALUE)
        if dim.has(proto.DIM_VALUE)
        else _named(dim.text(proto.DIM_PARAM))
        for dim in tensor.message(proto.TYPE_SHAPE).messages(proto.SHAPE_DIM)
    ]
    return Declared(
        name,
        _dtype(tensor.integer(proto.TYPE_ELEMENT)),
        dims if tensor.has(proto.TYPE_SHAPE) else None,
        optional,
        sequence,
        f"`{name}` is sparse; its dense shape is shown" if kind.has(proto.TYPE_SPARSE) else None,
    )


def signature_of(
    inputs: Sequence[Declared], outputs: Sequence[Declared] = (), *, alone: bool = False
) -> Signature:
    """`alone` is for a value taken out of its graph, whose dims may refer to other values'."""
    meanings, stored = _read_dim_texts(inputs, outputs, alone)

    def dim(stored: int | str | None) -> Dim | None:
        if isinstance(stored, str):
            return meanings.get(stored)
        return None if stored is None or stored < 0 else stored

    def port(value: Declared) -> Port:
        shape = None if value.dims is None else map(dim, value.dims)
        spec = tensor_spec(value.dtype, shape, optional=value.optional, sequence=value.sequence)
        return Port((value.name,), spec)

    signature = Signature(
        Ports(map(port, inputs)),
        Ports(map(port, outputs)),
        format="onnx",
        notes=tuple(value.note for value in (*inputs, *outputs) if value.note),
    )
    return name_by_position(signature, stored)


def _read_dim_texts(
    inputs: Sequence[Declared], outputs: Sequence[Declared], alone: bool
) -> tuple[dict[str, Dim], dict[str, str]]:
    """A dim for each `dim_param`, and the text behind each symbol that stands for free text."""

    def texts(values: Sequence[Declared]) -> list[str]:
        found = (dim for value in values for dim in value.dims or () if isinstance(dim, str))
        return [text for text in dict.fromkeys(found) if text.strip() not in _ANONYMOUS]

    parsed = {text: parse_exported_dim(text) for text in texts([*inputs, *outputs])}
    # `past + seq` is a sum only if both are dims; `batch-size` is one name.
    introducers = [*texts(inputs), *filter(is_symbol_name, texts(outputs))]
    known = {n for t in introducers if len(names := symbols_of(parsed[t])) == 1 for n in names}
    meanings: dict[str, Dim] = {}
    stored = {}
    for text, dim in parsed.items():
        hyphenated = re.fullmatch(r"\w+(-\w+)+", text)
        if isinstance(dim, Expr) and (dim.symbols <= known or (alone and not hyphenated)):
            meanings[text] = dim
        else:
            stored[f"#{len(meanings)}"] = text
            meanings[text] = symbol(f"#{len(meanings)}")
    return meanings, stored


def _named(text: str) -> int | str:
    """Some exporters write a fixed size as a name."""
    return int(text) if re.fullmatch(r"[1-9][0-9]{0,17}", text) else text


def _dtype(code: int) -> DType | None:
    return from_code(code, ONNX_CODES, "ONNX") if code else None


class _Contents:
    """What one pass over the graphs gathers."""

    def __init__(self, model: Message) -> None:
        # Each initializer, its dims, and how deep in subgraphs it is.
        self.weights: list[tuple[Message, tuple[int, ...], int]] = []
        # Every tensor that may lie in another file.
        self.stored: list[Message] = []
        self.scaling: list[tuple[str, Message]] = []
        self.add_graph(model.message(proto.MODEL_GRAPH), depth=0)
        for function in model.messages(proto.MODEL_FUNCTIONS):
            self.add_nodes(function.messages(proto.FUNCTION_NODE), depth=1)

    def add_graph(self, graph: Message, depth: int) -> None:
        if depth > MAX_NESTING:
            raise damaged(f"its subgraphs are nested more than {MAX_NESTING} levels deep")
        for tensor in graph.messages(proto.GRAPH_INITIALIZER):
            self.weights.append((tensor, dims_of(tensor), depth))
            self.stored.append(tensor)
        for sparse in graph.messages(proto.GRAPH_SPARSE):
            dims = dims_of(sparse, proto.SPARSE_DIMS)
            self.weights.append((self._add_sparse(sparse), dims, depth))
        self.add_nodes(graph.messages(proto.GRAPH_NODE), depth)

    def add_nodes(self, nodes: Iterable[Message], depth: int) -> None:
        for node in nodes:
            op = node.text(proto.NODE_OP)
            if depth == 0 and op in SCALING_OPS:
                self.scaling.append((op, node))
            # A tensor in another file has this key.
            if op in CONTROL_FLOW_OPS or node.may_contain(b"location"):
                for attribute in node.messages(proto.NODE_ATTRIBUTE):
                    self._add_attribute(attribute, depth)

    def _add_attribute(self, attribute: Message, depth: int) -> None:
        def held(*fields: int) -> Iterator[Message]:
            return chain(*map(attribute.messages, fields))

        self.stored += held(proto.ATTRIBUTE_TENSOR, proto.ATTRIBUTE_TENSORS)
        for sparse in held(proto.ATTRIBUTE_SPARSE, proto.ATTRIBUTE_SPARSES):
            self._add_sparse(sparse)
        for graph in held(proto.ATTRIBUTE_GRAPH, proto.ATTRIBUTE_GRAPHS):
            self.add_graph(graph, depth + 1)

    def _add_sparse(self, sparse: Message) -> Message:
        values = sparse.message(proto.SPARSE_VALUES)
        self.stored += (values, sparse.message(proto.SPARSE_INDICES))
        return values


def _recorded_limits(text: str | None, signature: Signature) -> tuple[Constraint, ...]:
    try:
        limits = parse_limits(parse_json(text or "[]", "it"))
    except (DLTypesError, TypeError):
        raise damaged(f"its `{LIMITS_KEY}` metadata is not a list of constraints") from None
    # Another tool may have renamed or fixed a dim since.
    names = set(all_symbols(signature))
    return tuple(part for part in limits if part.symbols <= names)


def _recorded_behaviour(text: str | None, signature: Signature) -> tuple[clauses.Clause, ...]:
    try:
        found = clauses.from_document(parse_json(text or "{}", "it"))
    except (DLTypesError, AttributeError):
        raise damaged(f"its `{BEHAVIOUR_KEY}` metadata is not a table of clauses") from None
    return tuple(c for c in found if not clauses.fault_in(c, signature.inputs, signature.outputs))

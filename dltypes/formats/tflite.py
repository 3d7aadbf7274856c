"""TFLite (LiteRT) models. The slot numbers are those of its schema.fbs."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from dltypes.core.dtype_names import from_code, numbered
from dltypes.core.ports import Port, Ports, in_natural_order
from dltypes.core.signature import Provenance, Signature
from dltypes.core.spec import Quantization, TensorSpec, tensor_spec
from dltypes.errors import SpecError
from dltypes.formats.blob import Blob, damaged, open_blob
from dltypes.formats.flatbuffer import Table

_CODES = numbered(
    """float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64
    resource variant uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2"""
)

_MODEL_OPERATORS, _MODEL_SUBGRAPHS, _MODEL_BUFFERS, _MODEL_SIGNATURES = 1, 2, 4, 7
_GRAPH_TENSORS, _GRAPH_INPUTS, _GRAPH_OUTPUTS = 0, 1, 2
_TENSOR_SHAPE, _TENSOR_TYPE, _TENSOR_BUFFER, _TENSOR_NAME, _TENSOR_QUANTIZATION = 0, 1, 2, 3, 4
_TENSOR_SHAPE_SIGNATURE, _TENSOR_HAS_RANK, _TENSOR_EXTERNAL = 7, 8, 10
_BUFFER_DATA, _BUFFER_OFFSET, _BUFFER_SIZE = 0, 1, 2
_SIGNATURE_INPUTS, _SIGNATURE_OUTPUTS, _SIGNATURE_KEY, _SIGNATURE_SUBGRAPH = 0, 1, 2, 4
_ENTRY_NAME, _ENTRY_TENSOR = 0, 1
_SCALE, _ZERO_POINT, _QUANTIZED_AXIS = 2, 3, 6


def read(path: Path) -> list[Signature]:
    with open_blob(path) as blob:
        if blob.peek(4, 4) != b"TFL3":
            raise damaged("it lacks the TFL3 mark, so it is damaged or in another format")
        model = Table.root(blob)
        model.tables(_MODEL_OPERATORS)  # These end the file, so reading them detects a cut.
        graphs = model.tables(_MODEL_SUBGRAPHS)
        tensors = [graph.tables(_GRAPH_TENSORS) for graph in graphs]
        # Older converters did not write has_rank, and then an empty shape is a scalar.
        ranks_stated = any(t.integer(_TENSOR_HAS_RANK, "B") for graph in tensors for t in graph)
        filled = [_has_data(buffer, blob) for buffer in model.tables(_MODEL_BUFFERS)]
        parameters, tied = _parameters((t for graph in tensors for t in graph), filled)

        def port(tensor: Table, name: str | None = None) -> Port:
            own_name = tensor.text(_TENSOR_NAME)
            return Port((name or own_name,), _spec(tensor, ranks_stated), alias=own_name)

        def listed(definition: Table, slot: int) -> Ports:
            graph = tensors[definition.integer(_SIGNATURE_SUBGRAPH, "I")]
            return in_natural_order(
                port(graph[entry.integer(_ENTRY_TENSOR, "I")], entry.text(_ENTRY_NAME))
                for entry in definition.tables(slot)
            )

        def of_main_graph(slot: int) -> Ports:
            return Ports(port(tensors[0][i]) for i in dict.fromkeys(graphs[0].numbers(slot, "i")))

        interfaces: dict[str | None, tuple[Ports, Ports]] = {
            d.text(_SIGNATURE_KEY): (listed(d, _SIGNATURE_INPUTS), listed(d, _SIGNATURE_OUTPUTS))
            for d in model.tables(_MODEL_SIGNATURES)
        } or {None: (of_main_graph(_GRAPH_INPUTS), of_main_graph(_GRAPH_OUTPUTS))}
    provenance = Provenance(tied=tied)
    return [
        Signature(inputs, outputs, parameters, format="tflite", name=name, provenance=provenance)
        for name, (inputs, outputs) in interfaces.items()
    ]


def _has_data(buffer: Table, blob: Blob) -> bool:
    offset, size = buffer.integer(_BUFFER_OFFSET, "Q"), buffer.integer(_BUFFER_SIZE, "Q")
    if offset > 1:  # Large models keep their weights after the flatbuffer.
        return blob.slice(offset, size).size > 0
    return buffer.data(_BUFFER_DATA).size > 0


def _parameters(tensors: Iterable[Table], filled: list[bool]) -> tuple[Ports, frozenset[str]]:
    ports: dict[str, Port] = {}
    seen, tied = set(), set()
    for index, tensor in enumerate(tensors):
        buffer = tensor.integer(_TENSOR_BUFFER, "I")
        external = tensor.integer(_TENSOR_EXTERNAL, "I")
        if external or (buffer and filled[buffer]):
            name = tensor.text(_TENSOR_NAME)
            name = f"{name}:{index}" if name in ports else name
            ports[name] = Port((name,), _spec(tensor, ranks_stated=False))
            if (buffer, external) in seen:
                tied.add(name)
            seen.add((buffer, external))
    return Ports(ports.values()), frozenset(tied)


def _spec(tensor: Table, ranks_stated: bool) -> TensorSpec:
    # `shape` shows 1 for a dynamic dim.
    dims = tensor.numbers(_TENSOR_SHAPE_SIGNATURE, "i") or tensor.numbers(_TENSOR_SHAPE, "i")
    unranked = ranks_stated and not dims and not tensor.integer(_TENSOR_HAS_RANK, "B")
    return tensor_spec(
        from_code(tensor.integer(_TENSOR_TYPE, "b"), _CODES, "TFLite"),
        None if unranked else [None if dim < 0 else dim for dim in dims],
        quantization=_quantization(tensor.table(_TENSOR_QUANTIZATION), len(dims)),
    )


def _quantization(table: Table | None, rank: int) -> Quantization | None:
    if table is None or not (scale := table.numbers(_SCALE, "f")):
        return None
    # Some converters give a per-channel bias the axis of its weights.
    axis = min(table.integer(_QUANTIZED_AXIS, "i"), rank - 1) if len(scale) > 1 else None
    try:
        return Quantization(tuple(scale), tuple(table.numbers(_ZERO_POINT, "q")) or None, axis)
    except SpecError:  # A scale of 0 is how converters mark a tensor as not quantized.
        return None

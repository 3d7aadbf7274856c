"""The signatures of a TFLite file."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from dltypes.core.ports import Port, Ports, in_natural_order
from dltypes.core.signature import Provenance, Signature
from dltypes.formats.blob import open_blob
from dltypes.formats.tflite.model import read_model
from dltypes.formats.tflite.tensor import Tensor


def read(path: Path) -> list[Signature]:
    with open_blob(path) as blob:
        model = read_model(blob)
        parameters, tied = _parameters(x for graph in model.graphs for x in graph.tensors)
        return [
            Signature(
                _ports(entry.inputs, is_named=name is not None),
                _ports(entry.outputs, is_named=name is not None),
                parameters,
                format="tflite",
                name=name,
                provenance=Provenance(tied=tied),
            )
            for name, entry in model.entries.items()
        ]


def _ports(tensors: Iterable[tuple[str, Tensor]], is_named: bool) -> Ports:
    ports = (Port((name,), tensor.spec, alias=tensor.name) for name, tensor in tensors)
    return in_natural_order(ports) if is_named else Ports(ports)


def _parameters(tensors: Iterable[Tensor]) -> tuple[Ports, frozenset[str]]:
    ports: dict[str, Port] = {}
    seen, tied = set(), set()
    for index, tensor in enumerate(tensors):
        if tensor.is_constant:
            name = f"{tensor.name}:{index}" if tensor.name in ports else tensor.name
            ports[name] = Port((name,), tensor.spec)
            if tensor.storage in seen:
                tied.add(name)
            seen.add(tensor.storage)
    return Ports(ports.values()), frozenset(tied)

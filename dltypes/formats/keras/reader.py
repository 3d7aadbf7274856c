"""Keras 3 models: a zip or folder with config.json and model.weights.h5."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path as FilePath
from typing import Any

from dltypes.core.dtype_names import parse_dtype
from dltypes.core.ports import MAX_NESTING, UNKNOWN_PORTS, Path, Port, Ports
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.errors import FileError
from dltypes.formats.archive import open_archive
from dltypes.formats.blob import Blob, open_blob, parse_json
from dltypes.formats.keras import hdf5

_UNKNOWN = tensor_spec(None, None)


def read(path: FilePath) -> list[Signature]:
    if not path.is_dir():
        with open_archive(path) as archive:
            return [_read(archive.blob)]
    with ExitStack() as files:
        return [_read(lambda name: files.enter_context(open_blob(path / name)))]


def interface_port(path: Path, layer: str, spec: TensorSpec, *, named: bool) -> Port:
    """A port is called by its dict key where it has one, and otherwise by its layer."""
    if path and isinstance(path[0], str):
        return Port(path, spec, alias=layer)
    return Port((layer,), spec, named)


def numbered_repeats(ports: list[Port]) -> Ports:
    """One layer can give several outputs."""
    counts = Counter(port.name for port in ports)
    numbers = {name: itertools.count() for name, count in counts.items() if count > 1}
    return Ports(
        replace(port, path=(*port.path, next(numbers[port.name]))) if port.name in numbers else port
        for port in ports
    )


def _read(member: Callable[[str], Blob]) -> Signature:
    inputs, outputs = _interface(parse_json(member("config.json").read(), "config.json")["config"])
    notes = ["a .keras file does not store the dtypes and shapes of its outputs"]
    if not inputs.known:
        notes = [
            "this subclassed or unbuilt model stores no inputs or outputs; export a SavedModel"
        ]
    try:
        found = hdf5.datasets(member("model.weights.h5"))
        parameters = Ports(Port((n,), s) for n, s in found if not n.startswith("optimizer/"))
    except FileError as error:
        parameters = UNKNOWN_PORTS
        notes.append(f"the weights were not counted: {error.message}")
    return Signature(inputs, outputs, parameters, format="keras", notes=tuple(notes))


def _interface(config: dict[str, Any]) -> tuple[Ports, Ports]:
    listed = config["layers"] if isinstance(config.get("layers"), list) else []
    layers = [layer for layer in listed if isinstance(layer, dict)]
    specs = {
        layer["config"]["name"]: _input_spec(layer["config"])
        for layer in layers
        if layer.get("class_name") == "InputLayer"
    }
    if not specs:
        return UNKNOWN_PORTS, UNKNOWN_PORTS
    # A Sequential model lists neither.
    inputs = _references(config.get("input_layers", [next(iter(specs)), 0, 0]))
    outputs = _references(config.get("output_layers", [layers[-1]["config"]["name"], 0, 0]))
    return (
        Ports(interface_port(path, name, specs[name], named=True) for path, name in inputs),
        numbered_repeats([interface_port(p, name, _UNKNOWN, named=False) for p, name in outputs]),
    )


def _input_spec(config: dict[str, Any]) -> TensorSpec:
    shape = config.get("batch_shape", config.get("batch_input_shape"))
    return tensor_spec(
        parse_dtype(config["dtype"], "keras"),
        None if shape is None else [None if dim is None else int(dim) for dim in shape],
        optional=bool(config.get("optional")),
    )


def _references(tree: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """The layer behind each `[layer, node, tensor]` in nested lists and dicts."""
    if len(path) > MAX_NESTING:
        raise FileError(f"its inputs or outputs are nested more than {MAX_NESTING} levels deep")
    match tree:
        case [str(layer), int(), int()]:
            yield path, layer
        case {"class_name": "__tuple__", "config": {"value": items}}:
            yield from _references(items, path)
        case dict():
            for key, child in tree.items():
                yield from _references(child, (*path, key))
        case list():
            for index, child in enumerate(tree):
                yield from _references(child, (*path, index))

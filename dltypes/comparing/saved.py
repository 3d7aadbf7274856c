"""Read a folder of saved inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dltypes.core.ports import Port, Ports
from dltypes.core.signature import Signature, name_anonymous_dims
from dltypes.core.spec import tensor_spec
from dltypes.errors import FileError, failing_as, listing
from dltypes.exchange.specs import dtype
from dltypes.files import read_signatures
from dltypes.files.detect import is_pretrained_folder
from dltypes.formats import reading
from dltypes.protocols import Array, registry
from dltypes.verify.columns import Column, columns_of

_ARCHIVES, _SINGLES = (".npz", ".safetensors"), (".npy", ".pb")
_ROLE = re.compile(r"(?i)(?<![a-z])(in|out)puts?(?![a-z])")
_COUNTED = re.compile(r"(in|out)put_\d+|(in|out)put\.arr_\d+")
_SAVE = 'save each run with np.savez("run0.npz", **inputs, **outputs)'


@dataclass
class SavedRun:
    """`roles` has "in" or "out" for the arrays whose file says which they are."""

    label: str
    columns: dict[str, Column] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)

    def load(self, names: Collection[str]) -> dict[str, Array]:
        return {name: np.asarray(self.columns[name][...]) for name in names}


def holds_saved_runs(path: Path) -> bool:
    """Whether it is an .npz, or a folder that is no model."""
    with reading(path):
        if not path.is_dir():
            return path.suffix.lower() == ".npz"
        markers = (each.markers for each in registry.formats() if each.markers)
        is_model = any(all((path / name).exists() for name in own) for own in markers)
        return not is_model and not is_pretrained_folder(path)


class Saved:
    """One run is in memory at a time."""

    def __init__(self, path: Path) -> None:
        self._groups = list(_groups(path))
        if not self._groups:
            kinds = "is no model, and has no .npz, .npy, .pb or .safetensors file"
            raise FileError(f"{path}: the folder {kinds}", f"name a model, or {_SAVE}")

    def runs(self) -> Iterator[SavedRun]:
        return (_read(label, files) for label, files in self._groups)

    def signature(self, inputs: Collection[str]) -> Signature:
        """An array that its file gives no role is an input if `inputs` has its name."""
        first = next(self.runs())
        shapes: dict[str, list[int | None]] = {n: [*c.shape] for n, c in first.columns.items()}
        for run in self.runs():
            if run.columns.keys() != shapes.keys():
                message = f"{run.label}: it has {listing(run.columns)}, and {first.label} has"
                raise FileError(f"{message} {listing(shapes)}", "save the same arrays for each run")
            for name, column in run.columns.items():
                if len(column.shape) != len(shapes[name]):
                    message = f"{run.label}: `{name}` has another rank than in {first.label}"
                    raise FileError(message, "save the same arrays for each run")
                pairs = zip(shapes[name], column.shape, strict=True)
                shapes[name] = [size if size == own else None for size, own in pairs]
        ports: dict[str, list[Port]] = {"in": [], "out": []}
        for name, column in first.columns.items():
            spec = tensor_spec(dtype(column.dtype), shapes[name])
            role = first.roles.get(name) or ("in" if name in inputs else "out")
            ports[role].append(Port((name,), spec, named=not _COUNTED.fullmatch(name)))
        return name_anonymous_dims(Signature(Ports(ports["in"]), Ports(ports["out"])))


def _groups(path: Path) -> Iterator[tuple[str, list[Path]]]:
    """The files of each run: those whose names differ only by `input` and `output`."""
    with reading(path):
        if not path.is_dir():
            yield str(path), [path]
            return
        folders = [path, *(each for each in _entries(path) if each.is_dir())]
        listed = [(folder, _entries(folder)) for folder in folders]
    for folder, entries in listed:
        groups: dict[str, list[Path]] = {}
        for file in entries:
            if (suffix := file.suffix.lower()) in _ARCHIVES:
                groups.setdefault(_ROLE.sub("", file.stem), []).append(file)
            elif suffix == ".npy" or (suffix == ".pb" and _ROLE.match(file.stem)):
                groups.setdefault("", []).append(file)
        for key, files in groups.items():
            yield str(files[0] if key else folder), files


def _entries(folder: Path) -> list[Path]:
    def natural(path: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)

    return sorted((each for each in folder.iterdir() if not each.name.startswith(".")), key=natural)


def _read(label: str, files: list[Path]) -> SavedRun:
    run = SavedRun(label)
    for file in files:
        columns = columns_of(file) if file.suffix.lower() not in _SINGLES else _single(file)
        # `input_ids.npy` is the name of an array, and may well be an input of that name.
        role = _ROLE.search(file.stem) if file.suffix.lower() != ".npy" else None
        role = role or re.fullmatch(r"(in|out)put(s|_\d+)?", file.stem)
        for stored, column in columns.items():
            is_unnamed = role and re.fullmatch(r"arr_\d+", stored)
            name = f"{role[1].lower()}put.{stored}" if role and is_unnamed else stored
            if name in run.columns:
                raise FileError(f"{label}: two of its arrays are called `{name}`", "rename one")
            run.columns[name] = column
            if role:
                run.roles[name] = role[1].lower()
    return run


def _single(file: Path) -> dict[str, Column]:
    if file.suffix.lower() == ".npy":
        read_signatures(file)  # It finds what is damaged.
        with failing_as(FileError, f"{file}: it cannot be read", _SAVE):
            array = np.load(file, allow_pickle=False)
        return {file.stem: array.astype(array.dtype.newbyteorder("="), copy=False)}
    import onnx

    from dltypes.ir.arrays import to_array

    with failing_as(FileError, f"{file}: it is not an ONNX tensor", _SAVE):
        tensor = onnx.TensorProto.FromString(file.read_bytes())
        if tensor.data_location == tensor.EXTERNAL:
            raise ValueError("its values are in another file")
        return {tensor.name or file.stem: to_array(tensor)}

"""The files that make up a model or a checkpoint, so that no write harms the wrong ones."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dltypes.errors import DLTypesError
from dltypes.files.detect import identify, identify_checkpoint
from dltypes.formats import reading, safetensors
from dltypes.formats.blob import beside
from dltypes.formats.onnx import reader
from dltypes.formats.protobuf import heading
from dltypes.formats.tensorflow import saved_model

_KERAS_FILES = ("config.json", "metadata.json", "model.weights.h5")
# The fields of ONNX's StringStringEntryProto.
_KEY, _VALUE = 1, 2


def files_of(path: Path) -> list[Path]:
    """`path` and all that is read along with it. Its reader reports a damaged model, not this."""
    with suppress(DLTypesError), reading(path):
        format, entry = identify_checkpoint(path) or _named(path)
        if format == "savedmodel":
            return [path, entry, *saved_model.own_files(entry)]
        if format == "tensorflow":
            return [path, entry, *entry.parent.glob(f"{glob.escape(entry.stem)}.data-*")]
        if format == "gguf":
            from dltypes.formats import gguf

            return [path, *gguf.parts_of(entry)]
        if entry.is_dir():
            return [path, *(entry / name for name in _KERAS_FILES)]
        return [path, entry, *side_files_of(entry)]
    return [path]


def side_files_of(file: Path) -> list[Path]:
    """The external weights that an ONNX model names, or the shards of an index."""
    with suppress(DLTypesError), reading(file):
        if safetensors.is_index(file):
            names = set(safetensors.read_index(file)[0].values())
        elif file.is_file() and identify(file)[0].name == "onnx":
            names = reader.weights_files(file)
        else:
            return []
        return [beside(file.parent, name) for name in sorted(names)]
    return []


def with_side_files_renamed(file: Path, names: Mapping[str, str]) -> bytes:
    """The model or index, with other names for its side files. Each keeps its length in bytes."""

    def stored(name: str) -> bytes:
        if safetensors.is_index(file):
            return json.dumps(name).encode()
        key, value = b"location", os.fsencode(name)
        return heading(_KEY, len(key)) + key + heading(_VALUE, len(value)) + value

    data = file.read_bytes()
    for old, new in names.items():
        data = data.replace(stored(old), stored(new))
    return data


def _named(path: Path) -> tuple[str, Path]:
    format, entry = identify(path)
    return format.name, entry

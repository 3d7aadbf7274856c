"""Tell which format a file is in, and say so when its name claims another."""

from __future__ import annotations

import glob
import re
from pathlib import Path

from dltypes.errors import DLTypesError, FileError, listing
from dltypes.formats import reading
from dltypes.formats.blob import open_blob
from dltypes.formats.header import (
    Header,
    PickledWeights,
    TorchScript,
    refuse_pickle,
    refuse_placeholder,
)
from dltypes.formats.safetensors import is_index, read_index
from dltypes.formats.side_files import side_file
from dltypes.protocols import registry
from dltypes.protocols.manifest import Format

# The names that transformers and diffusers give a checkpoint in torch's format.
_TORCH_NAMES = ("*.bin.index.json", "*pytorch_model.bin")
_TELLING_LINE = re.compile(rb"^[^\w\n]*(version\s*=|\[(inputs|outputs|parameters)\])", re.M)


def identify(path: Path) -> tuple[Format, Path]:
    """The format, and the path to give to its reader."""
    if "\0" in str(path):
        raise FileError("a file name cannot contain a zero byte")
    if path.is_dir():
        return _identify_folder(path)
    with open_blob(path) as blob:
        found = _by_content(Header(path, blob))
    if owner := next((f for f in registry.built_in_formats() if f.markers == (path.name,)), None):
        return owner, path.parent
    claimed = format_by_suffix(path)
    if found and claimed and found is not claimed:
        raise FileError(
            f"it is named {path.suffix} but is {found.title}", f"rename it to {found.suffixes[0]}"
        )
    if format := found or claimed:
        return format, path
    raise FileError("it is not in a format that dltypes knows", _supported())


def format_by_suffix(path: Path) -> Format | None:
    suffix = path.suffix.lower()
    return next((f for f in registry.formats() if suffix in f.suffixes), None) if suffix else None


def _identify_folder(path: Path) -> tuple[Format, Path]:
    for format in registry.formats():
        if format.markers and all((path / name).exists() for name in format.markers):
            return format, path
    if (path / "saved_model.pbtxt").exists():
        raise FileError("it is a SavedModel in text form", "save it in the binary form")
    for pattern in ("*.safetensors.index.json", "*.safetensors"):
        match sorted(path.glob(pattern)):
            case [only]:
                return identify(only)
            case [_, *_] as several:
                names = listing(file.name for file in several)
                raise FileError(f"the folder has several checkpoints: {names}", "name one of them")
    raise FileError("the folder has no saved_model.pb and no safetensors", "name a model file")


def _by_content(header: Header) -> Format | None:
    refuse_placeholder(header.head)
    # Looking for plugins takes longer than reading most files, so they come last.
    for table in (registry.built_in_formats, registry.plugin_formats):
        for format in table():
            if format.magic and re.match(format.magic, header.head, re.DOTALL):
                return format
        for format in table():
            if format.matches and format.matches(header):
                return format
    _refuse_foreign(header)
    return None


def _refuse_foreign(header: Header) -> None:
    """Name a file that no adapter reads, where its kind is well known."""
    head = header.head
    if "serialized_exported_program.json" in (header.members or ()):
        raise FileError("it is a .pt2 from torch 2.7 or older", "save it again with a newer torch")
    refuse_pickle(header)
    if header.members is not None:
        raise FileError("it is a zip archive with no model at its top level", "unpack it first")
    if head.startswith(b"\x89HDF"):
        raise FileError("it is an HDF5 file", "load it in Keras and save it as .keras")
    if head.startswith(b"\x1f\x8b"):
        raise FileError("it is compressed with gzip", _supported())
    if head[4:8] == b"ORTM":
        raise FileError("it is in ORT format", _supported())
    if len(head) > 8 and re.fullmatch(rb"(\xef\xbb\xbf)?[\t\r\n -~]+", head):
        raise FileError("it is a text file, not a model", _supported())


def _supported() -> str:
    *others, last = (f.label for f in registry.formats() if f.label)
    return f"dltypes reads {', '.join(others)} and {last}"


def is_torchscript(path: Path) -> bool:
    try:
        identify(path)
    except (FileError, OSError) as error:
        return isinstance(error, TorchScript)
    return False


def is_document(path: Path) -> bool:
    """Whether the file is meant as a contract or a stored signature, not as a model."""
    if path.suffix.lower() in (".toml", ".json", ".pbtxt"):
        return not is_index(path) and path.name != "saved_model.pbtxt"
    if format_by_suffix(path):
        return False
    try:
        with open_blob(path) as blob:
            head = blob.peek(0, 1 << 16).replace(b"\0", b"")
    except (OSError, ValueError, DLTypesError):
        return False
    return _TELLING_LINE.search(head) is not None


def identify_checkpoint(path: Path) -> tuple[str, Path] | None:
    """The checkpoint's format and the file to open; None for a model that has a graph."""
    with reading(path):
        # TensorFlow names a checkpoint by the prefix of its files.
        index = path if path.suffix == ".index" else Path(f"{path}.index")
        if index.is_file() and any(index.parent.glob(f"{glob.escape(index.stem)}.data-*")):
            return "tensorflow", index
        try:
            format, entry = identify(path)
        except PickledWeights:
            return "torch", path
        except TorchScript:
            return None
        except FileError:
            found = ([*path.glob(pattern)] for pattern in _TORCH_NAMES if path.is_dir())
            if len(files := next(filter(None, found), [])) != 1 or any(path.glob("*.safetensors")):
                raise
            return identify_checkpoint(files[0])
        if is_index(entry) and _has_torch_shards(entry):
            return "torch", entry
    return (format.name, entry) if format.name in ("safetensors", "gguf", "npz", "npy") else None


def _has_torch_shards(index: Path) -> bool:
    first = next(iter(read_index(index)[0].values()), None)
    try:
        if first is not None:
            identify(side_file(index, first))
    except (FileError, OSError) as error:  # The reader reports any other fault, with its shard.
        return isinstance(error, PickledWeights)
    return False


def is_pretrained_folder(path: Path) -> bool:
    """As transformers saves a model. An unpacked .keras model has a config too."""
    with reading(path):
        others = (path / name for name in ("saved_model.pb", "model.weights.h5"))
        return (path / "config.json").is_file() and not any(file.exists() for file in others)

"""Tell which format a file is in, and say so when its name claims another."""

from __future__ import annotations

import re
import stat
from dataclasses import dataclass
from pathlib import Path

from dltypes.core.errors import FileError, listing
from dltypes.formats.blob import Blob, damaged, open_blob


@dataclass(frozen=True)
class Format:
    title: str
    suffixes: tuple[str, ...]
    reader: str


FORMATS = {
    "onnx": Format("an ONNX model", (".onnx",), "onnx"),
    "pt2": Format("a torch.export archive", (".pt2",), "pt2"),
    "jax": Format("a JAX export", (".jaxexp",), "jax_export"),
    "savedmodel": Format("a SavedModel", (), "saved_model"),
    "keras": Format("a Keras model", (".keras",), "keras"),
    "tflite": Format("a TFLite model", (".tflite",), "tflite"),
    "safetensors": Format("a safetensors file", (".safetensors",), "safetensors"),
    "npz": Format("a NumPy archive", (".npz",), "npz"),
    "npy": Format("a NumPy array", (".npy",), "npz"),
}
_SUPPORTED = (
    "dltypes reads ONNX, .pt2, JAX exports, SavedModel, .keras, .tflite, safetensors and .npz"
)
_EXPORT_FROM_TORCH = "save the model with torch.export.save, or convert its weights to safetensors"


class PickledWeights(FileError):
    """A `torch.save` file: it has no signature to read, but its weights can be converted."""


class TorchScript(FileError):
    """It has no signature to read, but it can be converted."""


def is_torchscript(path: Path) -> bool:
    try:
        identify(path)
    except (FileError, OSError) as error:
        return isinstance(error, TorchScript)
    return False


def identify(path: Path) -> tuple[str, Path]:
    """The format, and the path to give to its reader."""
    if "\0" in str(path):
        raise FileError("a file name cannot contain a zero byte")
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        return _identify_folder(path)
    with open_blob(path) as blob:
        found = _sniff(blob, path)
    if path.name == "saved_model.pb":
        return "savedmodel", path.parent
    claimed = next((n for n, f in FORMATS.items() if path.suffix.lower() in f.suffixes), None)
    if found and claimed and found != claimed:
        raise FileError(
            f"it is named {path.suffix} but is {FORMATS[found].title}",
            f"rename it to {FORMATS[found].suffixes[0]}",
        )
    if name := found or claimed:
        return name, path
    raise FileError("it is not in a format that dltypes knows", _SUPPORTED)


def _identify_folder(path: Path) -> tuple[str, Path]:
    if (path / "saved_model.pb").exists():
        return "savedmodel", path
    if (path / "saved_model.pbtxt").exists():
        raise FileError("it is a SavedModel in text form", "save it in the binary form")
    if (path / "config.json").exists() and (path / "model.weights.h5").exists():
        return "keras", path
    for pattern in ("*.safetensors.index.json", "*.safetensors"):
        match sorted(path.glob(pattern)):
            case [only]:
                return identify(only)
            case [_, *_] as several:
                names = listing(file.name for file in several)
                raise FileError(f"the folder has several checkpoints: {names}", "name one of them")
    raise FileError("the folder has no saved_model.pb and no safetensors", "name a model file")


def refuse_placeholder(head: bytes) -> None:
    """Refuse what a failed checkout or download leaves in a file's place."""
    if not head:
        raise damaged("the file is empty")
    if head.startswith(b"version https://git-lfs"):
        raise FileError(
            "it is a Git LFS pointer, not the file itself",
            "run `git lfs pull`; in GitHub Actions, check out with `lfs: true`",
        )
    if re.match(rb"\s*<(!doctype html|html|\?xml)", head, re.IGNORECASE):
        raise FileError("it is a web page, not a model", "download the raw file")


def _sniff(blob: Blob, path: Path) -> str | None:
    head = blob.peek(0, 64)
    refuse_placeholder(head)
    # safetensors comes first: it starts with a length, which can look like any magic number.
    if head[5:9] == b"\0\0\0{" and head[:4] != b"PK\x03\x04":
        return "safetensors"
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _sniff_zip(path)
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith(b"\x89HDF"):
        raise FileError("it is an HDF5 file", "load it in Keras and save it as .keras")
    if re.match(rb"\x80[\x02-\x05][\x8a\x95}\]c(]", head):
        raise PickledWeights("it is a pickle, which cannot be read safely", _EXPORT_FROM_TORCH)
    if head.startswith((b"GGUF", b"\x1f\x8b")) or head[4:8] == b"ORTM":
        kind = {b"GG": "a GGUF file", b"\x1f\x8b": "compressed with gzip"}.get(head[:2])
        raise FileError(f"it is {kind or 'in ORT format'}", _SUPPORTED)
    if head.lstrip().startswith(b"{") and path.name.endswith(".index.json"):
        return "safetensors"
    # An ONNX model starts with its IR version, then a field from 2 to 8.
    if re.match(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]", head):
        return "onnx"
    from dltypes.formats.jax_export import is_jax_export

    if is_jax_export(blob):
        return "jax"
    if len(head) > 8 and re.fullmatch(rb"(\xef\xbb\xbf)?[\t\r\n -~]+", head):
        raise FileError("it is a text file, not a model", _SUPPORTED)
    return None


def _sniff_zip(path: Path) -> str:
    from dltypes.formats.archive import open_archive

    with open_archive(path) as archive:
        names = archive.names
    inner = {name.partition("/")[2] for name in names}
    if "archive_format" in inner:
        return "pt2"
    if "config.json" in names:
        return "keras"
    if all(name.endswith(".npy") for name in names):
        return "npz"
    if "serialized_exported_program.json" in names:
        raise FileError("it is a .pt2 from torch 2.7 or older", "save it again with a newer torch")
    if "data.pkl" in inner:
        if "constants.pkl" in inner:
            hint = "`dltypes convert` takes it with --trust and --input; or use torch.export.save"
            raise TorchScript("it is a TorchScript model, which stores no types", hint)
        raise PickledWeights("it is a torch.save pickle, not an export", _EXPORT_FROM_TORCH)
    raise FileError("it is a zip archive with no model at its top level", "unpack it first")

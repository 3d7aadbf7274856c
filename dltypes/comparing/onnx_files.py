"""Load and run ONNX files with their weights left on disk. Call this in a worker process."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from dltypes.errors import RunError
from dltypes.formats.blob import open_blob
from dltypes.formats.onnx import fields as proto
from dltypes.formats.onnx.tensor import dtype_of, is_external, size_of
from dltypes.formats.protobuf import Message, encoded
from dltypes.protocols import Array, Feeds, Session, registry
from dltypes.verify.perturbed import PerturbedFile

# Shape inference reads smaller ones, and finds them only inside the message.
_MIN_APART = 1 << 16


def without_weights(path: Path) -> tuple[bytes, Path]:
    """The model and the folder of its weights. Each large one points at its bytes in the file."""
    with open_blob(path) as blob:
        model = Message(blob)
        graph = model.message(proto.MODEL_GRAPH)
        tensors = list(graph.messages(proto.GRAPH_INITIALIZER))
        if any(map(is_external, tensors)) or not (name := (file := path.resolve()).name).isascii():
            return path.read_bytes(), path.parent
        parts = (encoded(proto.GRAPH_INITIALIZER, _apart(each, name)) for each in tensors)
        light = graph.without(proto.GRAPH_INITIALIZER) + b"".join(parts)
        return model.without(proto.MODEL_GRAPH) + encoded(proto.MODEL_GRAPH, light), file.parent


def _apart(tensor: Message, file: str) -> bytes:
    field = proto.TENSOR_RAW_DATA
    if not tensor.has(field) and str(dtype_of(tensor)) == "float32":
        field = proto.TENSOR_TYPED_DATA["float32"]  # Packed floats are the same bytes.
    span = tensor.span(field)
    if span is None or not _MIN_APART <= span[1] == size_of(tensor):
        return tensor.serialized()
    light = onnx.TensorProto.FromString(tensor.without(field))
    light.data_location = light.EXTERNAL
    for key, value in (("location", file), ("offset", span[0]), ("length", span[1])):
        light.external_data.add(key=key, value=str(value))
    return bytes(light.SerializeToString())


class _Perturbed(PerturbedFile):
    def _load(self) -> tuple[ir.Model, Path]:
        model, folder = without_weights(self._path)
        return ir.from_proto(onnx.ModelProto.FromString(model)), folder


class Sessions:
    """With `one_at_a_time`, a session is closed before another opens, to save memory."""

    def __init__(self, one_at_a_time: bool) -> None:
        self._one_at_a_time = one_at_a_time
        self._plain: dict[Path, Session] = {}
        self._perturbed: dict[Path, _Perturbed] = {}

    def load(self, path: Path) -> None:
        if path not in self._plain:
            self._make_room()
            self._plain[path] = self._open(path)

    def run(self, path: Path, feeds: Feeds) -> list[Array]:
        self.load(path)
        return list(self._plain[path].run(feeds).values())

    def run_nudged(self, path: Path, feeds: Feeds, by: float, seed: int) -> list[Array]:
        return self._altered(path).run_nudged(feeds, by, seed)

    def run_rounded(self, path: Path, feeds: Feeds, by: float) -> list[Array]:
        return self._altered(path).run_rounded(feeds, by)

    def _open(self, path: Path) -> Session:
        with suppress(RunError):  # The file itself then gives the error that its users would get.
            if self._one_at_a_time:
                return registry.runtime().open_model(*without_weights(path))
        try:
            return registry.runtime().open_file(path)
        except RunError as error:
            raise RunError(error.message, "`dltypes check` says what is wrong with it") from error

    def _altered(self, path: Path) -> _Perturbed:
        if path not in self._perturbed:
            self._make_room()
            self._perturbed[path] = _Perturbed(path)
        return self._perturbed[path]

    def _make_room(self) -> None:
        if self._one_at_a_time:
            self._plain.clear()
            self._perturbed.clear()

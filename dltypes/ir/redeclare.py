"""Write a model again with other input and output shapes.

This edits the message itself, since onnx-ir has no sparse weights and no maps.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, EncodeError

from dltypes.core.dtype_names import ONNX_CODES
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.errors import UsageError
from dltypes.formats.blob import beside, damaged, open_blob
from dltypes.formats.onnx.reader import LIMITS_KEY
from dltypes.ir.anonymize import scrub

_CHUNK = 1 << 24
# A runtime maps a weight that starts on a page.
_PAGE = 1 << 12


def write_as_it_is(source: Any, path: Path) -> None:
    _save(_message(source), path)


def write_redeclared(
    source: Any, signature: Signature, limits: Sequence[str], path: Path, weights_name: str
) -> None:
    model = _message(source)
    # A runtime takes equal names for equal sizes, so the old ones must not linger inside.
    for dim in messages_in(model, onnx.TensorShapeProto.Dimension):
        dim.ClearField("dim_param")
    ports = {**signature.outputs, **signature.inputs}
    for value in (*model.graph.input, *model.graph.output):
        if value.name in ports:
            _state(value.type, ports[value.name], signature.provenance.stored_names)
    others = [entry for entry in model.metadata_props if entry.key != LIMITS_KEY]
    del model.metadata_props[:]
    model.metadata_props.extend(others)
    if limits:
        model.metadata_props.add(key=LIMITS_KEY, value=json.dumps(list(limits)))
    external = [t for t in messages_in(model, onnx.TensorProto) if t.data_location == t.EXTERNAL]
    if external and not isinstance(source, Path):
        raise UsageError("the model's external weights are not loaded", "pass its path")
    if external:
        _copy_weights(external, source.parent, path.with_name(weights_name))
    scrub(model)
    _save(model, path)


def _message(source: Any) -> onnx.ModelProto:
    """One of its own, so that the caller's model stays as it is."""
    if isinstance(source, Path):
        try:
            return onnx.load(source, format="protobuf", load_external_data=False)
        except DecodeError:
            raise damaged("it is not valid protobuf").at(source) from None
    if not isinstance(source, onnx.ModelProto):
        import onnx_ir

        converted: onnx.ModelProto = onnx_ir.to_proto(source)
        return converted
    model = onnx.ModelProto()
    model.CopyFrom(source)
    return model


def _save(model: onnx.ModelProto, path: Path) -> None:
    try:
        path.write_bytes(model.SerializeToString())
    except (EncodeError, ValueError):
        hint = "save it with external data, and pass its path"
        raise UsageError("the model is too large for one file", hint) from None


def messages_in(message: Any, kind: Any) -> Iterator[Any]:
    if isinstance(message, kind):
        yield message
    if not isinstance(message, onnx.TensorProto):  # To list its fields would copy its bytes.
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    yield from messages_in(part, kind)


def _state(kind: Any, spec: TensorSpec, texts: Mapping[str, str]) -> None:
    while (which := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        kind = getattr(kind, which).elem_type
    if which == "map_type" or (which is None and (spec.dtype is None or spec.sequence)):
        return
    tensor = getattr(kind, which or "tensor_type")
    tensor.elem_type = spec.dtype.to("onnx") if spec.dtype else tensor.elem_type
    if spec.rank != len(tensor.shape.dim) or spec.rank == 0:
        tensor.ClearField("shape")
        if spec.rank is not None:
            tensor.shape.SetInParent()
            tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in range(spec.rank))
    for stored, dim in zip(tensor.shape.dim, spec.shape or (), strict=False):
        stored.ClearField("value")
        if isinstance(dim, int):
            stored.dim_value = dim
        elif dim is not None:
            stored.dim_param = texts.get(str(dim), str(dim))


def _copy_weights(tensors: Sequence[onnx.TensorProto], folder: Path, path: Path) -> None:
    with path.open("wb") as file:
        for tensor in tensors:
            place = {entry.key: entry.value for entry in tensor.external_data}
            size = ONNX_CODES[tensor.data_type].nbytes(tensor.dims)
            file.write(bytes(-file.tell() % _PAGE))
            del tensor.external_data[:]
            for key, value in (("location", path.name), ("offset", file.tell()), ("length", size)):
                tensor.external_data.add(key=key, value=str(value))
            with open_blob(beside(folder, place.get("location", ""))) as blob:
                weight = blob.slice(int(place.get("offset") or 0), size)
                for start in range(0, size, _CHUNK):
                    file.write(weight.peek(start, _CHUNK))

"""Real inputs: an .npz or safetensors file keyed by input name, or a folder of such batches."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dltypes.casting.buffers import numpy_dtype
from dltypes.core.dtype import DType
from dltypes.core.signature import Signature, input_domain
from dltypes.errors import FileError, UsageError, closest, listing
from dltypes.exchange.specs import dtype as dtype_of
from dltypes.exchange.specs import spec_of
from dltypes.formats import reading
from dltypes.protocols import Array, Feeds, registry
from dltypes.verify.columns import HOLDS_OBJECTS, Column, Unreadable, columns_of
from dltypes.verify.data_shapes import sizes_of
from dltypes.verify.transposed import TransposedData

_SUFFIXES = (".npz", ".safetensors")
# Kinds of dtype, by which of them may stand for one another.
_KINDS = {"bool": "exact", "integer": "exact", "floating": "real", "complex": "complex"}


@dataclass(frozen=True)
class Labelled:
    """A scratch file that messages name after the samples that it was made from."""

    name: str
    file: Path


def batches(data: Any) -> Iterator[tuple[str, Feeds]]:
    """Each batch with a name for messages. One is in memory at a time."""
    if isinstance(data, list) and data and all(hasattr(item, "label") for item in data):
        yield from ((batch.label, batch.load()) for batch in data)
        return
    for label, columns in sources(data):
        yield label, {name: column[...] for name, column in columns.items()}


def sources(data: Any) -> Iterator[tuple[str, Mapping[str, Column]]]:
    """Each dict or file, with its arrays not yet read."""
    if isinstance(data, Mapping):
        yield "`data`", {name: _as_column(name, value) for name, value in data.items()}
    elif isinstance(data, TransposedData):
        yield from ((label, data.columns(own)) for label, own in sources(data.data))
    elif isinstance(data, Labelled):
        yield data.name, columns_of(data.file)
    elif isinstance(data, str | os.PathLike):
        if not (files := data_files(data)):
            raise FileError(
                f"{data}: the folder has no .npz or .safetensors file",
                'save each batch in it with np.savez("batch0.npz", NAME=array)',
            )
        for file in files:
            yield str(file), columns_of(file)
    elif isinstance(data, list | tuple) and data:
        for item in data:
            yield from sources(item)
    else:
        raise UsageError(
            "`data` has no arrays by input name",
            "pass a path, a dict of arrays, or a list of these",
        )


def data_files(data: Any) -> list[Path]:
    """The files that `data` names."""
    if isinstance(data, list | tuple):
        return [file for item in data for file in data_files(item)]
    if not isinstance(data, str | os.PathLike):
        return []
    with reading(data):
        if not (path := Path(data)).is_dir():
            return [path]
        # macOS leaves a hidden `._NAME` beside each file that it copies.
        files = (file for file in path.iterdir() if not file.name.startswith("._"))
        return sorted(file for file in files if file.suffix.lower() in _SUFFIXES)


def fit(label: str, batch: Feeds, signature: Signature) -> tuple[Feeds, dict[str, int]]:
    """The batch's arrays in the dtypes of the model's inputs, and the sizes of its symbols."""
    require_arrays(label, batch, signature)
    inputs = signature.inputs
    try:
        sizes = sizes_of(inputs, {name: spec_of(batch[name]) for name in inputs})
    except UsageError as error:
        raise error.at(label) from None
    feeds = {name: as_input(label, name, batch[name], spec.dtype) for name, spec in inputs.items()}
    for name, spec in inputs.items():
        if (actual := spec_of(feeds[name])).dtype not in spec.dtypes:
            message = f"{label}: `{name}` is {actual}, but the model takes {spec}"
            raise UsageError(message, f"save it as {spec.dtype_text}")
    # An empty cache is a real input. No limit was proved for size 0, so the run decides.
    is_empty = not any(array.size for array in feeds.values() if array.ndim)
    zeros = {name for name, size in sizes.items() if not size and not is_empty}
    for limit in input_domain(signature, with_assumed=False):
        if limit.symbols <= sizes.keys() - zeros and not limit.holds(sizes):
            given = ", ".join(f"{name} = {sizes[name]}" for name in sorted(limit.symbols))
            raise UsageError(
                f"{label}: it has {given}, but the model needs `{limit}`",
                "save batches that the model accepts, as several files in one folder",
            )
    return feeds, sizes


def require_arrays(label: str, names: Collection[str], signature: Signature) -> None:
    for name in signature.inputs:
        if name not in names:
            hint = f"it has {listing(names)}"
            if similar := closest(name, set(names) - signature.inputs.keys()):
                hint = f"rename `{similar}` to `{name}`"
            if "arr_0" in names:
                hint = (
                    f"its arrays have no names: save them with np.savez(file, **{{{name!r}: ...}})"
                )
            raise UsageError(f"{label}: it has no array for the input `{name}`", hint)


def fed_as(stored: np.dtype[Any], wanted: DType | None) -> np.dtype[Any]:
    """A float is rounded to the input's own, and an integer or a bool takes the input's type.

    An integer never becomes a float, since pixels from 0 to 255 are seldom what a model expects.
    """
    if wanted is None or wanted.kind not in _KINDS:
        return stored
    # NumPy saves bfloat16 as two raw bytes.
    is_raw = stored.str == "|V2" and wanted.name == "bfloat16"
    if is_raw or _KINDS.get(dtype_of(stored).kind) == _KINDS[wanted.kind]:
        return numpy_dtype(wanted)
    return stored


def as_input(label: str, name: str, array: Array, wanted: DType | None) -> Array:
    """In the dtype that `fed_as` gives. Raises UsageError for a value that does not fit it."""
    if (dtype := fed_as(array.dtype, wanted)) == array.dtype:
        return array
    if dtype_of(array).kind == "opaque":
        return array.view(dtype)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if dtype_of(array).kind in ("integer", "bool"):
        lost = cast.astype(array.dtype) != array
        lost |= (cast < 0) != (array < 0)
    else:
        lost = (np.isfinite(cast) != np.isfinite(array)) | (np.isnan(cast) != np.isnan(array))
    if lost.any():
        raise UsageError(
            f"{label}: `{name}` has {array[lost].ravel()[0]}, which {dtype} cannot hold",
            "scale the data, or let the model take a wider dtype",
        )
    return np.asarray(cast)


def _as_column(name: str, value: Any) -> Column:
    """What is no array is an error only if the model takes it."""
    try:
        owner = next(registry.owners(value, "sources"), None)
        array = registry.adapter(owner).sources().to_numpy(value) if owner else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        hint = "pass NumPy arrays, with samples of different sizes padded or in a list of dicts"
        return Unreadable(UsageError(f"`{name}` in `data` is no array: {error}", hint))
    if array.dtype.hasobject and not all(isinstance(item, str | bytes) for item in array.flat):
        hint = "pad the samples to one size, or pass a list of dicts, one for each size"
        return Unreadable(UsageError(f"`{name}` in `data` {HOLDS_OBJECTS}", hint))
    return array.astype(array.dtype.newbyteorder("="), order="C")

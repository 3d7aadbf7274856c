"""Real inputs: an .npz or safetensors file keyed by input name, or a folder of such batches."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dltypes import registry
from dltypes.core.errors import FileError, UsageError, closest, listing
from dltypes.core.signature import Signature, input_domain
from dltypes.core.sizes import sizes_from_shapes
from dltypes.core.spec import with_symbols
from dltypes.protocols import Array, Feeds
from dltypes.tensors import spec_of
from dltypes.verify.columns import Column, columns_of

_SUFFIXES = (".npz", ".safetensors")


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
        yield "`data`", {name: _as_array(name, value) for name, value in data.items()}
    elif isinstance(data, str | os.PathLike):
        path = Path(data)
        files = [f for f in path.iterdir() if f.suffix in _SUFFIXES] if path.is_dir() else [path]
        if not files:
            raise FileError(f"{path}: the folder has no .npz or .safetensors file")
        for file in sorted(files):
            yield str(file), columns_of(file)
    elif isinstance(data, list | tuple) and data:
        for item in data:
            yield from sources(item)
    else:
        raise UsageError(
            "`data` has no arrays by input name",
            "pass a path, a dict of arrays, or a list of these",
        )


def fit(label: str, batch: Feeds, signature: Signature) -> tuple[Feeds, dict[str, int]]:
    """The batch's arrays for the model's inputs, and the sizes that they give its symbols."""
    for name in signature.inputs:
        if name not in batch:
            similar = closest(name, batch.keys() - signature.inputs.keys())
            hint = f"rename `{similar}` to `{name}`" if similar else f"it has {listing(batch)}"
            raise UsageError(f"{label}: it has no array for the input `{name}`", hint)
    feeds = {name: batch[name] for name in signature.inputs}
    sizes = sizes_from_shapes(signature.inputs, {name: a.shape for name, a in feeds.items()})
    for name, spec in signature.inputs.items():
        actual = spec_of(feeds[name])
        fits = all(size >= 0 for size in sizes.values()) and (
            with_symbols(spec, sizes).shape == actual.shape
        )
        if not fits or actual.dtype not in spec.dtypes:
            hint = f"save it as {spec.dtype_text}" if fits else "equal names mean equal sizes"
            raise UsageError(f"{label}: `{name}` is {actual}, but the model takes {spec}", hint)
    # An empty cache is a real input. No limit was proved for size 0, so the run decides.
    is_empty = not any(array.size for array in feeds.values() if array.ndim)
    zeros = {name for name, size in sizes.items() if not size and not is_empty}
    for limit in input_domain(signature, with_assumed=False):
        if zeros.isdisjoint(limit.symbols) and not limit.holds(sizes):
            given = ", ".join(f"{name} = {sizes[name]}" for name in sorted(limit.symbols))
            raise UsageError(
                f"{label}: it has {given}, but the model needs `{limit}`",
                "save batches that the model accepts, as several files in one folder",
            )
    return feeds, sizes


def _as_array(name: str, value: Any) -> Array:
    try:
        owner = next(registry.owners(value, "sources"), None)
        array = registry.sources(owner).to_numpy(value) if owner else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"`{name}` in `data` is no array: {error}", "pass NumPy arrays") from None
    return array.astype(array.dtype.newbyteorder("="), order="C")

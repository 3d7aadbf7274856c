"""The files that a model refers to: external weights, shards and variables."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from dltypes.errors import FileError, excerpt
from dltypes.formats.blob import beside


def side_file(model: Path, relative: str) -> Path:
    """Neither its name nor a link may lead out of the folder that the file `model` is in.

    Otherwise converting a stranger's model could copy any of the user's files into the result.
    """
    file = beside(model.parent, relative)
    target = Path(os.path.realpath(file))
    if not any(target.is_relative_to(home) for home in _homes(model)):
        raise FileError(
            f"`{excerpt(relative)}` is a link to {target}, which is outside its folder",
            "if you trust that file, copy it there in place of the link",
        )
    return file


def _homes(model: Path) -> Iterator[Path]:
    folder = Path(os.path.realpath(model.parent))
    yield folder
    # In a cache, the model is a link as well, into the same store.
    yield Path(os.path.realpath(model)).parent
    # Hugging Face's has a store for each repository, and one that they share.
    for parent in folder.parents:
        if parent.name == "snapshots":
            yield from (parent.with_name("blobs"), parent.parent.parent / "blobs")


def shortfalls(model: Path, needed: Mapping[str, int]) -> tuple[str, ...]:
    """What is wrong with the weights files, given the bytes that each should have."""
    problems = []
    for name, size in needed.items():
        if not (file := side_file(model, name)).is_file():
            problems.append(f"the weights file `{name}` is missing")
        elif (found := file.stat().st_size) < size:
            problems.append(f"the weights file `{name}` has {found:,} bytes, but needs {size:,}")
    return tuple(problems)

"""JAX's trees, by our paths."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax

from dltypes.core.ports import Path


def jax_leaves(tree: Any) -> Iterator[tuple[Path, Any]]:
    def part(key: Any) -> str | int:
        if isinstance(key, jax.tree_util.SequenceKey):
            return int(key.idx)
        return str(key.name if isinstance(key, jax.tree_util.GetAttrKey) else key.key)

    return ((tuple(map(part, keys)), leaf) for keys, leaf in jax.tree.leaves_with_path(tree))


def split_path(path: Path) -> Path:
    """No parameter has a dot in its name, so `past.0` is the first item of `past`."""
    first, *rest = str(path[0]).split(".")
    return (first, *(int(part) if part.isdecimal() else part for part in rest), *path[1:])


def dotted(path: Path) -> str:
    return ".".join(map(str, path))

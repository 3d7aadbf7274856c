"""Files written by `torch.save`, loaded with `weights_only` and mapped, not read."""

from __future__ import annotations

import copy
import mmap
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dltypes.casting.subtrees import no_subtree, under_key
from dltypes.core.ports import leaves
from dltypes.errors import DLTypesError, FileError, root_cause
from dltypes.formats.checkpoint import Checkpoint, Piece, Weight, packed_for_torch
from dltypes.formats.safetensors import is_index, read_index, require_listed
from dltypes.formats.side_files import side_file
from dltypes_torch.isolation import quietly
from dltypes_torch.tensors import spec_of, view_of


def read(path: Path, key: str | None) -> Checkpoint:
    shard_of, index_metadata = read_index(path) if is_index(path) else ({}, {})
    state = _load_shards(path, shard_of) if is_index(path) else _load(path)
    if key is not None:
        if not _tensor_names(subtree := _subtree(state, key)) or torch.is_tensor(subtree):
            raise no_subtree(key, _tensor_names(state))
        state = subtree
    numbers = {file: number for number, file in enumerate(dict.fromkeys(shard_of.values()))}
    weights: dict[str, Weight] = {}
    aliases, skipped = {}, []
    first_user: dict[object, str] = {}
    subtrees: dict[str, None] = {}
    for keys, value in leaves(state):
        name = _joined(keys) or path.stem
        if (spec := spec_of(value)) is None:
            skipped.append(name)
            continue
        if name in weights or name in aliases:
            raise FileError(
                f"two tensors are called `{name}` once nested keys are joined", "rename one"
            )
        odd = value.layout != torch.strided or value.is_quantized or value.is_meta
        if odd or spec.dtype is None or spec.sizes is None:
            raise FileError(f"`{name}` is not a dense tensor", "call .to_dense() or .dequantize()")
        if len(keys) > 1:
            subtrees[f"{key}.{keys[0]}" if key else str(keys[0])] = None
        if first_user.setdefault(view_of(value), name) != name:
            aliases[name] = first_user[view_of(value)]
        else:
            shard = numbers.get(shard_of.get(f"{key}.{name}" if key else name, ""), 0)
            weights[name] = Weight(name, spec.dtype, spec.sizes, partial(_pieces, value), shard)
    # transformers looks for this entry in a safetensors file.
    found = Checkpoint(list(weights.values()), aliases, {"format": "pt"}, index_metadata, skipped)
    return replace(found, tree=state, subtrees=list(subtrees))


def _load(path: Path) -> Any:
    path.stat()  # A missing file is not torch's to explain.
    try:
        with quietly():
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise FileError(
            "it holds more than tensors, so loading it could run code",
            "load it in your own code and save only `model.state_dict()`",
        ) from None
    except Exception as error:
        raise FileError(f"torch cannot load it: {root_cause(error)}") from None


def _load_shards(index: Path, shard_of: Mapping[str, str]) -> Any:
    state: Any = OrderedDict()
    for file in dict.fromkeys(shard_of.values()):
        try:
            shard = _load(side_file(index, file))
        except DLTypesError as error:
            raise error.at(f"shard {file}") from None
        state.update(item for item in shard.items() if shard_of.get(item[0], file) == file)
        if hasattr(shard, "_metadata"):
            vars(state).setdefault("_metadata", OrderedDict()).update(shard._metadata)
    require_listed(shard_of, state)
    return state


def _joined(keys: Sequence[object]) -> str:
    return ".".join(map(str, keys))


def _tensor_names(tree: Any) -> list[str]:
    return [_joined(keys) for keys, value in leaves(tree) if torch.is_tensor(value)]


def _subtree(tree: Any, key: str) -> Any:
    """The key may end inside a state dict's own dotted names, as `state_dict.model` does."""
    if not isinstance(tree, Mapping | list | tuple):
        return None
    children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    named = {str(name): child for name, child in children}
    if key in named:
        return named[key]
    for name, child in named.items():
        if (rest := under_key(key, name)) and (found := _subtree(child, rest)) is not None:
            return found
    part: Any = OrderedDict(
        (inner, child) for name, child in named.items() if (inner := under_key(name, key))
    )
    # `load_state_dict` reads each module's version from it.
    if versions := getattr(tree, "_metadata", None):
        modules = (("" if name == key else under_key(name, key), v) for name, v in versions.items())
        part._metadata = OrderedDict(item for item in modules if item[0] is not None)
    return part or None


def write(checkpoint: Checkpoint, scratch: Path, starts: Mapping[str, int], path: Path) -> None:
    """`starts` says where in the file `scratch` each tensor's bytes are."""
    with scratch.open("rb+") as file:
        data = mmap.mmap(file.fileno(), 0) if scratch.stat().st_size else None
    state = {}
    for weight in map(packed_for_torch, checkpoint.weights):
        dtype = weight.dtype.to("torch")
        if data is None or not weight.nbytes:
            state[weight.name] = torch.empty(weight.shape, dtype=dtype, device="cpu")
        else:
            count, offset = weight.nbytes // dtype.itemsize, starts[weight.name]
            flat = torch.frombuffer(data, dtype=dtype, count=count, offset=offset)
            state[weight.name] = flat.reshape(weight.shape)
    state |= {alias: state[name] for alias, name in checkpoint.aliases.items()}
    tree = state if checkpoint.tree is None else _with_tensors(checkpoint.tree, state)
    try:
        torch.save(tree, path)
    except RuntimeError as error:  # How its zip writer reports a full disk.
        raise OSError(root_cause(error)) from None


def _with_tensors(tree: Any, tensors: Mapping[str, Any]) -> Any:
    """A copy of all that was loaded, with the new tensors in the places of the old."""
    copies = {}
    for keys, old in leaves(tree):
        if torch.is_tensor(old):
            # A tensor that was saved alone has no name of its own.
            new = tensors[_joined(keys)] if _joined(keys) else next(iter(tensors.values()))
            if isinstance(old, torch.nn.Parameter):
                new = torch.nn.Parameter(new, old.requires_grad)
            else:
                new = new.detach().requires_grad_(old.requires_grad)
            vars(new).update(vars(old))
            copies[id(old)] = new
    return copy.deepcopy(tree, copies)


def _pieces(tensor: Any, size: int) -> Iterator[Piece]:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8).numpy()
    for start in range(0, data.size, size):
        yield partial(data.__getitem__, slice(start, start + size))

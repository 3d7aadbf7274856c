"""Load a .pt2 file. This changes torch's global registries, so it is only for a worker process."""

from __future__ import annotations

import collections
import contextlib
import importlib
import os
from pathlib import Path
from typing import Any

from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from dltypes.errors import FileError, root_cause
from dltypes.formats.torch.screen import container_types


def load_program(path: Path, trust: bool) -> Any:
    if not trust:
        # A second guard behind the screen: torch then refuses to unpickle anything but tensors.
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    for name, fields in container_types(path).items():
        if trust and name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            with contextlib.suppress(Exception):  # Pickled example inputs may need the real class.
                importlib.import_module(name.rpartition(".")[0])
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register_stand_in(name, fields)
    try:
        # `torch.export.load` would replace the cause of a failure with "see the warnings".
        with path.open("rb") as file:
            return load_pt2(file).exported_programs["model"]
    except Exception as error:
        raise FileError(
            f"{path.name}: torch cannot load it: {root_cause(error)}",
            "export it again with this version of torch, or pass the live model to convert_model",
        ) from error


def _register_stand_in(name: str, fields: list[str] | None) -> None:
    """torch refuses to load a program that returns, say, a transformers output class unless that
    class is registered. Any container that keeps its children in order will do."""
    if fields is not None:
        stand_in = collections.namedtuple("StandIn", fields, rename=True)  # type: ignore[misc]
        pytree._register_namedtuple(stand_in, serialized_type_name=name)
        return

    class StandIn:
        def __init__(self, children: Any, context: Any) -> None:
            self.children = list(children)
            self.context = context

    pytree.register_pytree_node(
        StandIn,
        lambda node: (node.children, node.context),
        StandIn,
        serialized_type_name=name,
        to_dumpable_context=lambda context: context,
        from_dumpable_context=lambda context: context,
        flatten_with_keys_fn=lambda node: (
            [(pytree.SequenceKey(index), child) for index, child in enumerate(node.children)],
            node.context,
        ),
    )

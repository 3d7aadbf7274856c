"""What an exported program's graph says about the inputs it needs and the state it changes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

# Ops whose result holds only values of their first argument.
_REARRANGING = frozenset(
    """_to_copy _unsafe_view alias cat chunk clone contiguous detach expand flatten flip getitem
    narrow permute repeat reshape roll select slice split split_with_sizes squeeze stack t to
    transpose unbind unflatten unsqueeze view""".split()
)


def index_limits(program: torch.export.ExportedProgram) -> dict[str, int]:
    """By placeholder name, the smallest table that the input indexes."""
    limits = {}
    for node in program.graph.find_nodes(op="placeholder"):
        if rows := list(_tables(node, set())):
            limits[node.name] = min(rows)
    return limits


def sorts_unstably(program: torch.export.ExportedProgram) -> bool:
    return any(
        _op_name(node) in ("topk", "sort", "argsort", "kthvalue", "median", "mode")
        and not node.kwargs.get("stable")
        for node in all_nodes(program)
    )


def written_parameters(program: torch.export.ExportedProgram) -> list[str]:
    """The parameters that a call changes in place, as an embedding with `max_norm` does."""
    names = program.graph_signature.inputs_to_parameters
    written = []
    for node in all_nodes(program):
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False) and node.args:
            target = node.args[0]
            while isinstance(target, torch.fx.Node) and getattr(target.target, "is_view", False):
                target = target.args[0]
            # A block under `no_grad` is a subgraph whose placeholders keep their outer names.
            if (name := getattr(target, "name", None)) in names:
                written.append(names[name])
    return list(dict.fromkeys(written))


def all_nodes(program: torch.export.ExportedProgram) -> Iterator[Any]:
    for module in program.graph_module.modules():
        yield from module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()


def shape_env(program: torch.export.ExportedProgram) -> Any:
    """What the tracer knew of the sizes, if the program still has it."""
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    return next((x.fake_mode.shape_env for x in values if hasattr(x, "fake_mode")), None)


def _op_name(node: torch.fx.Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")


def _tables(node: torch.fx.Node, seen: set[Any]) -> Iterator[int]:
    seen.add(node)
    for user in node.users:
        op = _op_name(user)
        if op in _REARRANGING and user not in seen and _among(node, user.args[0]):
            yield from _tables(user, seen)
        elif isinstance(rows := _rows_indexed(op, user.args, node), int) and rows > 0:
            yield rows


def _among(node: torch.fx.Node, argument: Any) -> bool:
    return any(item is node for item in (argument if isinstance(argument, list) else [argument]))


def _rows_indexed(op: str, args: tuple[Any, ...], node: torch.fx.Node) -> Any:
    match op, args:
        case (("embedding" | "embedding_bag" | "_embedding_bag"), (table, index, *_)):
            axis = 0
        case (
            ("index_select" | "gather" | "scatter" | "scatter_add" | "index_add"),
            (table, axis, index, *_),
        ):
            pass
        case (("index" | "index_put"), (table, indices, *_)) if _among(node, indices):
            axis, index = list(indices).index(node), node
        case ("one_hot", (index, classes)):
            return classes if index is node else None
        case _:
            return None
    value = table.meta.get("val")
    return (
        value.shape[axis]
        if index is node and isinstance(value, torch.Tensor) and value.dim()
        else None
    )

"""Passes that simplify a node by its constant operands, and change no result."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from dltypes.ir.builder import store

# op: the number that changes nothing, and the places where it may stand
_NEUTRAL = {"Add": (0, (0, 1)), "Sub": (0, (1,)), "Mul": (1, (0, 1)), "Div": (1, (1,))}


def split_stacked_weights(model: ir.Model) -> None:
    """Give each expert of a mixture a weight of its own, which a runtime can pack or quantize."""
    graph = model.graph
    for stack in list(graph.initializers.values()):
        users, tensor = stack.consumers(), stack.const_value
        if tensor is None or len(tensor.shape) != 3 or len(users) != tensor.shape[0]:
            continue
        rows = [_row_taken(user, stack) for user in users]
        if set(rows) == set(range(len(users))):
            for user, row in zip(users, rows, strict=True):
                graph.register_initializer(
                    own := store(ir.Value(name=f"{stack.name}.{row}"), tensor.numpy()[row])
                )
                user.op_type = "Identity"
                user.attributes.clear()
                user.replace_input_with(0, own)
                user.resize_inputs(1)


def _row_taken(node: ir.Node, stack: ir.Value) -> int | None:
    if node.op_type != "Gather" or node.inputs[0] is not stack or node.attributes.get_int("axis"):
        return None
    index = None if node.inputs[1] is None else ir.convenience.get_const_tensor(node.inputs[1])
    return None if index is None or index.shape else int(index.numpy())


def drop_neutral_operands(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        number, places = _NEUTRAL.get(node.op_type, (0, ()))
        for place in places:
            if not node.domain and _is_exactly(node.inputs[place], number):
                node.op_type = "Identity"
                node.replace_input_with(0, node.inputs[1 - place])
                node.resize_inputs(1)
                break


def _is_exactly(value: Any, number: int) -> bool:
    tensor = ir.convenience.get_const_tensor(value)
    return tensor is not None and not tensor.shape and tensor.numpy().item() == number

"""Nodes that tell a proof what a framework's op requires, where its ONNX form takes more."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from dltypes.ir.builder import Builder
from dltypes.ir.nodes import operand
from dltypes.protocols.proofs import Origin

_ENDLESS = 1 << 30


def guard_windows_and_slices(graph: ir.Graph, origins: dict[str, Origin], slice_op: str) -> None:
    """ONNX lets a window overhang, and ends a slice where its input ends. `slice_op` does not."""
    new = Builder(graph)
    for node in list(graph):
        if (origin := origins.get(str(node.name))) is None:
            continue
        if node.op_type in ("AveragePool", "MaxPool") and (room := _beside_window(new, node)):
            reason = "the input must be as large as the window"
        elif node.op_type == "Slice" and origin.op == slice_op and len(node.inputs) == 3:
            room, reason = _beside_slice(new, node), "the slice must lie within the input"
        else:
            continue
        new("ConstantOfShape", room)  # No size may be negative.
        origins |= {str(each.name): origin._replace(reason=reason) for each in new.pending}
        node.prepend(new.pending)
        new.pending = []


def _beside_window(new: Builder, node: ir.Node) -> ir.Value | None:
    attributes = node.attributes
    if attributes.get_string("auto_pad", "").startswith("SAME"):
        return None
    kernel = np.array(attributes.get_ints("kernel_shape"))
    reach = (kernel - 1) * attributes.get_ints("dilations", (1,)) + 1
    pads = np.reshape(attributes.get_ints("pads", (0, 0)), (2, -1)).sum(0)
    return new("Sub", new("Shape", operand(node), start=2), reach - pads)


def _beside_slice(new: Builder, node: ir.Node) -> ir.Value:
    starts, ends = operand(node, 1), operand(node, 2)
    last = new("Where", new("Less", ends, _ENDLESS), ends, starts)
    return new("Sub", new("Shape", operand(node)), last)

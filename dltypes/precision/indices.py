"""Take int32 where a net took int64."""

from __future__ import annotations

from dltypes.core.dtype import DTYPES
from dltypes.precision.net import (
    MEASURERS,
    Net,
    Node,
    Writer,
    op_of,
    rename_inputs,
    set_nodes,
    tensor_type,
)

_INT32, _INT64 = DTYPES["int32"], DTYPES["int64"]


def with_int32_inputs(net: Net) -> Net:
    """Each is widened again inside, except for the nodes that take it as it is."""
    net = net.copy()
    writer = Writer(net)
    for value in net.graph.input:
        if net.dtypes.get(name := value.name) is not _INT64:
            continue
        net.dtypes[name] = _INT32
        # An input that is returned under its own name has one dtype.
        for port in (value, *(output for output in net.graph.output if output.name == name)):
            tensor_type(port).elem_type = _INT32.to("onnx")
        if readers := [n for n in net.nodes() if name in n.input and not _takes_int32(n, name)]:
            wide = {name: writer.cast(name, _INT64)}
            for node in readers:
                rename_inputs(node, wide)
    set_nodes(net.graph, [*writer.nodes, *net.graph.node])
    return net


def _takes_int32(node: Node, name: str) -> bool:
    is_index = op_of(node) in ("Gather", "GatherElements") and node.input[0] != name
    return is_index or op_of(node) in (*MEASURERS, "Cast")

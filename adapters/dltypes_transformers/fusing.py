"""Write RMSNorm in the form that ONNX Runtime fuses into one kernel."""

from __future__ import annotations

import onnx_ir as ir


def divide_by_roots(graph: ir.Graph) -> None:
    """`x * rsqrt(y)` becomes `x / sqrt(y)`, which differs by a rounding at most."""
    for node in [node for node in graph if node.op_type == "Mul"]:
        x, factor = node.inputs
        inverse = factor.producer() if factor else None
        if inverse is None or inverse.op_type != "Reciprocal" or x is factor:
            continue
        root, is_shared = inverse.inputs[0], len(inverse.outputs[0].uses()) > 1
        maker = root.producer() if root else None
        if (
            maker
            and maker.op_type == "Sqrt"
            and not (is_shared or inverse.outputs[0].is_graph_output())
        ):
            node.op_type = "Div"
            node.replace_input_with(1, root)
            graph.remove(inverse, safe=True)

"""Rewrite the nodes of an exported graph that ONNX Runtime gets wrong at their edges.

The replacements are standard ops, so the file is right in any runtime. A graph that goes on to
another framework needs none of this.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx_ir as ir
from onnx_ir.passes import common

from dltypes.ir.rewriter import RULES, Rewrite, Rule

# They fill the table.
from dltypes.ir.workarounds import (
    floats,  # noqa: F401
    integers,  # noqa: F401
    needless,  # noqa: F401
    other_floats,  # noqa: F401
)

# From here on, every reduction takes its axes as an input.
MIN_OPSET = 18


def apply_workarounds(model: ir.Model, carries_nan: bool = True) -> None:
    """Without `carries_nan`, as for a model that will be quantized, a NaN may be skipped."""
    apply_rules(model, RULES, carries_nan)


def apply_rules(model: ir.Model, rules: Mapping[str, list[Rule]], carries_nan: bool = True) -> None:
    nodes = [node for node in model.graph.all_nodes() if not node.domain and node.op_type in rules]
    dtype_of = _dtypes(model, nodes)
    taken = {value.name for node in model.graph.all_nodes() for value in node.outputs}
    # All are decided on the graph as it was exported, before any is replaced.
    rewrites = [Rewrite(node, dtype_of, taken, carries_nan) for node in nodes]
    results = [
        next(filter(None, (rule(new) for rule in rules[new.node.op_type])), None)
        for new in rewrites
    ]
    for rewrite, result in zip(rewrites, results, strict=True):
        if result is not None:
            rewrite.commit(result)


def _dtypes(model: ir.Model, nodes: list[ir.Node]) -> Callable[[ir.Value], ir.DataType | None]:
    """Inferred on a copy, so that the file gets no shapes that nothing has checked."""
    inferred: dict[ir.Value, ir.DataType | None] = {}
    if any(node.outputs[0].dtype is None for node in nodes):
        copy = model.clone()
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(copy)
        for node, twin in zip(model.graph.all_nodes(), copy.graph.all_nodes(), strict=True):
            inferred |= {a: b.dtype for a, b in zip(node.outputs, twin.outputs, strict=True)}
    return lambda value: value.dtype or inferred.get(value)

"""Run a function's own nodes with its calls inlined, to see the tensors between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dltypes_tensorflow.to_onnx.programs import CALLS, Edge, Library, Program, Site, attributes_of


def replayed(function: Any, library: Library, sites: Sequence[Site], *inputs: Any) -> list[Any]:
    """The tensor at each site, and then the function's results."""
    made: dict[tuple[str, ...], Sequence[Any]] = {}

    def run(program: Program, arguments: Sequence[Any], calls: tuple[str, ...]) -> list[Any]:
        graph = tf.compat.v1.get_default_graph()
        values = dict(zip(program.arguments, arguments, strict=True))
        for node in program.in_order():
            path, given = (*calls, node.name), [values[edge] for edge in program.inputs[node.name]]
            if node.op in CALLS:
                made[path] = run(library[node.attr["f"].func.name], given, path)
            else:
                made[path] = graph.create_op(node.op, given, attrs=attributes_of(node)).outputs
            values |= {Edge(node.name, number): x for number, x in enumerate(made[path])}
        return [values[edge] for edge in program.results]

    def main(*given: Any) -> list[Any]:
        function.add_to_graph()  # Its loops and branches name functions of its own.
        results = run(library.main, [*given, *map(tf.identity, function.captured_inputs)], ())
        return [*(made[site.path][site.number] for site in sites), *results]

    return list(tf.function(main, autograph=False)(*inputs))

"""The signatures of live torch models."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import sympy
import torch

from dltypes.core.declare import declare
from dltypes.core.dtype import DTYPES
from dltypes.core.ports import Port, Ports
from dltypes.core.signature import Provenance, Signature
from dltypes.core.spec import tensor_spec
from dltypes.formats.torch.program import Leaf, Program, Tree, input_paths, signature_of
from dltypes.protocols import Tracing
from dltypes_torch.graphs import shape_env
from dltypes_torch.isolation import evaluating
from dltypes_torch.specs import with_dynamic_shapes
from dltypes_torch.tensors import spec_of, view_of
from dltypes_torch.tracing import trace

_SCALARS = {
    "bool": (bool, torch.SymBool),
    "int64": (int, torch.SymInt),
    "float64": (float, torch.SymFloat),
}


def signatures(model: Any, tracing: Tracing) -> list[Signature] | None:
    if isinstance(model, torch.export.ExportedProgram):
        return [program_signature(model)]
    if not isinstance(model, torch.nn.Module):
        return None
    if tracing.declared is None and tracing.examples is None:
        parameters, tied = _weights(
            [
                *model.named_parameters(remove_duplicate=False),
                *model.named_buffers(remove_duplicate=False),
            ]
        )
        note = "a module has no input types until it is traced; pass `inputs=`"
        provenance = Provenance(tied=tied)
        return [
            Signature(parameters=parameters, format="torch", notes=(note,), provenance=provenance)
        ]
    with evaluating(model):
        return [program_signature(trace(model, tracing), tracing.dynamic_shapes)]


def program_signature(program: Any, dynamic_shapes: Any = None) -> Signature:
    """`dynamic_shapes` restores the dim names, which the program itself does not keep."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    specs = program.graph_signature
    stored = {**program.constants, **program.state_dict}
    kinds = ("PARAMETER", "BUFFER", "CONSTANT_TENSOR")
    parameters, tied = _weights(
        (spec.target, stored[spec.target]) for spec in specs.input_specs if spec.kind.name in kinds
    )
    described = Program(
        tree_of(program.call_spec.in_spec),
        tree_of(program.call_spec.out_spec),
        argument_names(program),
        [_leaf(s.arg, values, False) for s in specs.input_specs if s.kind.name == "USER_INPUT"],
        [_leaf(s.arg, values, True) for s in specs.output_specs if s.kind.name == "USER_OUTPUT"],
        {
            str(expression): (_end(limits.lower), _end(limits.upper))
            for expression, limits in program.range_constraints.items()
        },
        getattr(program, "_guards_code", ()),
        _recorded_guards(program)
        + [
            sympy.srepr(condition.node.expr)
            for node in program.graph.nodes
            if node.target is torch.ops.aten._assert_scalar.default
            and isinstance(
                condition := values.get(getattr(node.args[0], "name", "")), torch.SymBool
            )
        ],
        parameters,
        tied,
    )
    signature = replace(signature_of(described), format="torch")
    if dynamic_shapes is None:
        return signature
    unnamed = Ports(
        replace(port, spec=replace(port.spec, shape=(None,) * (port.spec.rank or 0)))
        for port in signature.inputs.entries
    )
    order = list(
        dict.fromkeys(p[0] for p in input_paths(described.in_tree, described.argument_names))
    )
    return declare(signature, with_dynamic_shapes(Signature(unnamed), dynamic_shapes, order))


def _recorded_guards(program: Any) -> list[str]:
    """Before 2.9, only the tracer's environment says what it assumed of the sizes."""
    if hasattr(program, "_guards_code") or (env := shape_env(program)) is None:
        return []
    conditions = (env.replace(guard.expr) for guard in env.guards)
    return [sympy.srepr(condition) for condition in conditions if condition.free_symbols]


def argument_names(program: Any) -> list[str]:
    return list(program.module_call_graph[0].signature.forward_arg_names or ())


def tree_of(spec: Any) -> Tree:
    if spec.is_leaf():
        return Tree()
    context = list(getattr(spec.context, "_fields", ())) or spec.context
    # The first name replaced the second in torch 2.10.
    children = spec.children() if hasattr(spec, "children") else spec.children_specs
    return Tree([tree_of(child) for child in children], context)


def _leaf(argument: Any, values: dict[str, Any], is_output: bool) -> Leaf:
    is_constant = hasattr(argument, "value")
    value = argument.value if is_constant else values[argument.name]
    if isinstance(value, torch.Tensor):
        return Leaf(argument.name, spec_of(value))
    scalar = next((name for name, types in _SCALARS.items() if isinstance(value, types)), None)
    if scalar and (is_output or not is_constant):
        return Leaf(argument.name or None, tensor_spec(DTYPES[scalar], ()))
    return Leaf(None, None, value)


def _end(bound: Any) -> int | None:
    return int(bound) if isinstance(bound, sympy.Integer) else None


def _weights(tensors: Iterable[tuple[str, Any]]) -> tuple[Ports, frozenset[str]]:
    ports, tied = [], set()
    first_user: dict[object, str] = {}
    for name, tensor in tensors:
        if spec := spec_of(tensor):
            ports.append(Port((name,), spec))
            if first_user.setdefault(view_of(tensor), name) != name:
                tied.add(name)
    return Ports(ports), frozenset(tied)

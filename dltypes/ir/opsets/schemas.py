"""What ONNX's schemas say of an op at an opset, and the IR version that a model needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from dltypes.core.dtype import DType

# In earlier ones, each weight must be an input too.
_OLDEST_IR = 4
_IR_WITH_FUNCTIONS, _IR_WITH_DEFAULTS, _IR_WITH_OVERLOADS = 8, 9, 10
# The first code of a dtype that each IR version added.
_IR_BY_FIRST_CODE = {17: 9, 21: 10, 23: 11, 24: 12, 25: 13, 27: 14}


@cache
def schema_at(op: str, opset: int, domain: str = "") -> Any:
    """None if the opset has no such op."""
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def defaults_of(op: str, opset: int) -> dict[str, Any]:
    """Every attribute. One with no default has None."""
    return {
        name: ir.serde.deserialize_attribute(own.default_value).value
        if own.default_value.name
        else None
        for name, own in schema_at(op, opset).attributes.items()
    }


def have_same_form(op: str, old: int, new: int) -> bool:
    """Whether two opsets differ at most in the op's dtypes."""
    a, b = schema_at(op, old), schema_at(op, new)
    if a is None or b is None or a.deprecated != b.deprecated:
        return False
    places = [[[p.name for p in side] for side in (s.inputs, s.outputs)] for s in (a, b)]
    return places[0] == places[1] and defaults_of(op, old) == defaults_of(op, new)


def parameters_of(node: ir.Node, schema: Any) -> Iterator[tuple[ir.Value, Any]]:
    """Each input and output that the node has, with the schema's parameter for it."""
    for values, parameters in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for index, value in enumerate(values):
            is_listed = index < len(parameters)
            is_repeated = parameters and parameters[-1].option.name == "Variadic"
            if value is not None and value.name and (is_listed or is_repeated):
                yield value, parameters[min(index, len(parameters) - 1)]


def admits(parameter: Any, dtype: DType, is_sequence: bool = False) -> bool:
    text = f"tensor({onnx.TensorProto.DataType.Name(dtype.to('onnx')).lower()})"
    text = f"seq({text})" if is_sequence else text
    return text in parameter.types or f"optional({text})" in parameter.types


def lowest_opset(nodes: Sequence[ir.Node], domain: str, opset: int) -> int:
    """The oldest one at which each of the domain's nodes is the same op as at `opset`."""
    schemas = (schema_at(n.op_type, opset, domain) for n in nodes if n.domain == domain)
    return max((schema.since_version if schema else opset for schema in schemas), default=1)


def lowest_ir_version(model: ir.Model) -> int:
    opsets = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    needed = [_OLDEST_IR, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)]
    for function in model.functions.values():
        has_defaults = any(each.value is not None for each in function.attributes.values())
        needed.append(_IR_WITH_DEFAULTS if has_defaults else _IR_WITH_FUNCTIONS)
        needed += [_IR_WITH_OVERLOADS] if function.overload else []
    # Another domain's op may take a dtype that is newer than the opset.
    ports = (*model.graph.inputs, *model.graph.outputs)
    weights = (value for graph in model.graphs() for value in graph.initializers.values())
    codes = {int(value.dtype or 0) for value in (*ports, *weights)}
    needed += (version for first, version in _IR_BY_FIRST_CODE.items() if max(codes | {0}) >= first)
    return max(needed)

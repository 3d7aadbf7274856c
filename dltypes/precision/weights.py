"""Read a model's constants, and take its weights out to serialize it cheaply."""

from __future__ import annotations

from collections.abc import Collection

import onnx
import onnx_ir as ir

from dltypes.core.dtype_names import ONNX_CODES
from dltypes.ir.cleanup import clear_value_info
from dltypes.ir.dtypes import is_float
from dltypes.precision.graph import clone
from dltypes.protocols import Array

# A larger constant is a weight: no op needs its values to know a shape.
_SMALL = 1024


def is_unpacked(dtype: ir.DataType) -> bool:
    """Strings and packed dtypes are left alone, since no precision changes them."""
    return (ONNX_CODES[dtype].bits or 0) >= 8


def array_of(value: ir.Value | None) -> Array | None:
    tensor = value.const_value if value else None
    return tensor.numpy() if tensor is not None and is_unpacked(tensor.dtype) else None


def constants_of(model: ir.Model) -> dict[ir.Value, Array]:
    values = model.graph.initializers.values()
    return {value: array for value in values if (array := array_of(value)) is not None}


def float_constants(model: ir.Model) -> dict[ir.Value, Array]:
    return {value: array for value, array in constants_of(model).items() if is_float(value)}


def is_weight(value: ir.Value | None) -> bool:
    return (array := array_of(value)) is not None and array.size > _SMALL


def reads_weight(node: ir.Node) -> bool:
    return any(map(is_weight, node.inputs))


def remove_unused_constants(model: ir.Model) -> None:
    for value in constants_of(model):
        if not value.uses():
            del model.graph.initializers[str(value.name)]


def weights_to_inputs(model: ir.Model, embedded: Collection[str] = ()) -> dict[str, Array]:
    """Turn the weights into inputs, apart from those in `embedded`, and return their arrays."""
    arrays = {}
    for value, array in constants_of(model).items():
        if array.size > _SMALL and (name := str(value.name)) not in embedded:
            arrays[name], value.const_value = array, None
            model.graph.inputs.append(model.graph.initializers.pop(name))
    return arrays


def without_weights(
    model: ir.Model, embedded: Collection[str] = (), typed: Collection[str] = ()
) -> onnx.ModelProto:
    """Serialize a model for ONNX's own tools, with its weights as inputs."""
    model = clone(model)
    clear_value_info(model, typed)
    weights_to_inputs(model, embedded)
    return ir.to_proto(model)

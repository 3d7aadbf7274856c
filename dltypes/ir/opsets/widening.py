"""Run a node in a wider dtype, between casts, where that gives the same result.

A 16-bit float is computed in float32 and rounded once, as runtimes' own kernels do.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DTYPES, HALVES, DType
from dltypes.ir.dtypes import FLOAT32, data_type
from dltypes.ir.nodes import known, subgraphs_of
from dltypes.ir.opsets.change import Change, Results
from dltypes.ir.opsets.schemas import admits, parameters_of, schema_at

# The values of a node that get another dtype.
Widening = Mapping[ir.Value, DType]

# These only select and move elements, or compare them for equality.
_MOVING = frozenset(
    """Compress Concat DepthToSpace Equal Expand Flatten Gather GatherElements GatherND Identity
    NonZero Pad Reshape ReverseSequence ScatterElements ScatterND Shape Size Slice SpaceToDepth
    Split Squeeze Tile Transpose Trilu Unsqueeze Where""".split()
)
_ORDERING = frozenset(
    """ArgMax ArgMin Clip Greater GreaterOrEqual Less LessOrEqual Max MaxPool Min ReduceMax
    ReduceMin Relu Sign TopK Unique""".split()
)
# The low bits of the result are right in any wider integer.
_WRAPPING = frozenset(
    """Abs Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CumSum DequantizeLinear Div MatMul Mod Mul
    Neg Sub""".split()
)
# An attribute or another input sets the dtype of the result.
_CASTING = frozenset(
    """Bernoulli BitCast Cast CastLike Constant ConstantOfShape EyeLike RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike""".split()
)
# Each holds every value of the dtype.
_WIDER = {
    "bool": "uint8 int32 float32",
    **dict.fromkeys(("int2", "int4"), "int8 int32"),
    **dict.fromkeys(("uint2", "uint4"), "uint8 int32"),
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32 int64 float32"),
    **dict.fromkeys(("int32", "uint32"), "int64 float64"),
}


def widenings(new: Change) -> Iterator[Widening]:
    """Those that the op's schema admits at `new.opset`, the cheapest first."""
    node, schema = new.node, schema_at(new.node.op_type, new.opset)
    if schema is None or node.op_type in _CASTING or subgraphs_of(node):
        return
    places = list(parameters_of(node, schema))
    if any(new.facts(value).is_sequence for value, _ in places):
        return
    halves = {value: FLOAT32 for value, _ in places if new.facts(value).dtype in HALVES}
    if new.get("output_dtype") and not halves.keys().isdisjoint(node.outputs):
        halves = {}
    candidates = [halves] if halves else []
    if node.inputs:
        variable = schema.inputs[1 if node.op_type == "Where" else 0].type_str
        data = [value for value, parameter in places if parameter.type_str == variable]
        # One value may also be the condition or the indices.
        if data and not any(v in data for v, p in places if p.type_str != variable):
            candidates += (halves | dict.fromkeys(data, dtype) for dtype in _wider(new, data[0]))
    for widening in candidates:
        typed = ((widening.get(v) or new.facts(v).dtype, parameter) for v, parameter in places)
        if all(dtype is None or admits(parameter, dtype) for dtype, parameter in typed):
            yield widening


def _wider(new: Change, data: ir.Value) -> Iterator[DType]:
    op, dtype = new.node.op_type, new.facts(data).dtype
    is_moving = op in _MOVING and new.get("reduction", "none") == "none"
    if dtype is None or not (is_moving or op in _ORDERING or op in _WRAPPING):
        return
    if dtype.name == "uint64" and (is_moving or op in ("Add", "Mul", "Sub")):
        yield DTYPES["int64"]  # It keeps every bit, though not the order.
    for wider in map(DTYPES.__getitem__, _WIDER.get(dtype.name, "").split()):
        if wider.kind == "integer" or op not in _WRAPPING:
            yield wider


def widened(new: Change, widening: Widening) -> Results:
    inputs = [
        _as(new, value, widening[value]) if value is not None and value in widening else value
        for value in new.node.inputs
    ]
    return [
        new.cast(result, new.type_of(old)) if old in widening else result
        for old, result in zip(new.node.outputs, new.repeat(*inputs), strict=True)
    ]


def _as(new: Change, value: ir.Value, dtype: DType) -> ir.Value:
    """A packed weight is stored anew, since an earlier opset cannot cast it either."""
    array = known(value) if (new.type_of(value).bits or 0) < 8 else None
    if array is None:
        return new.cast(value, dtype)
    return new.constant(np.asarray(array).astype(data_type(dtype).numpy()), "unpacked")


def cast_of_packed_weight(new: Change) -> Results | None:
    if new.node.op_type != "Cast" or known(new.x) is None:
        return None
    wider = _WIDER.get((dtype := new.type_of(new.x)).name)
    if wider is None or (dtype.bits or 0) >= 8 or dtype.kind != "integer":
        return None
    return new.repeat(_as(new, new.x, DTYPES[wider.split()[0]]))

"""How far one layer may differ between two graphs by rounding alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from dltypes.comparing.layers.graph import Graph
from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES

# The relative error of one layer on the same inputs, by the narrowest dtype in either graph.
ROUNDING = {"float32": 5e-6, "float16": 3e-3, "bfloat16": 2e-2, "int8": 6e-2, "int4": 2e-1}
_QUANTIZED = ("Quantize", "quantize", "Integer", "QLinear")
_IN_BLOCKS = ("GatherBlockQuantized", "MatMulBnb4", "MatMulNBits")
# A smaller constant is a scale or an index, and no weight.
MIN_WEIGHT = 1 << 8


def narrowest(graphs: Iterable[Graph], weights: Iterable[DType]) -> str:
    """`weights` are the dtypes that the sides store weights in, which a graph may have widened."""
    found = {*map(_kind, weights), *(kind for graph in graphs for kind in _kinds(graph))}
    return max(found, key=ROUNDING.__getitem__, default="float32")


def _kinds(graph: Graph) -> Iterator[str]:
    codes = [each.type.tensor_type.elem_type for each in graph.model.graph.input]
    codes += [x.data_type for x in graph.weights.values() if math.prod(x.dims) >= MIN_WEIGHT]
    codes += [step.node.attributes.get("to", 0) for step in graph.steps if step.op == "Cast"]
    dtypes = filter(None, map(ONNX_CODES.get, codes))
    # Bytes may as well be pixels or masks, so only the ops show that they are quantized.
    yield from (_kind(each) for each in dtypes if each.kind == "floating" or each.bits in (2, 4))
    for step in graph.steps:
        if step.op in _IN_BLOCKS:
            yield "int4" if step.node.attributes.get("bits", 4) < 8 else "int8"
        elif any(word in step.op for word in _QUANTIZED):
            yield "int8"


def _kind(dtype: DType) -> str:
    if dtype.name in ROUNDING:
        return dtype.name
    if dtype.kind not in ("integer", "floating") or (dtype.bits or 32) > 8:
        return "float32"
    return "int8" if dtype.bits == 8 else "int4"

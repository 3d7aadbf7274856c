"""The valid graphs that mutants are made from, by op."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import onnx

from tests.mutation import contrib
from tests.mutation.specimens import Specimen, of_model
from tests.support.graphs import OPSET, parsed
from tests.support.node_cases import as_array, node_cases

_NEWEST_OPSET = 28 if OPSET > 22 else OPSET
_MAX_ELEMENTS = 5000
_DTYPES = "float32 float16 int64 int32 int8 uint8 bool".split()
_POOL = "<kernel_shape=[2, 2], strides=[2, 2]>"

# One op makes the indices, and another uses them.
HANDOVERS = [
    ("float[1, 2, 4, 6] x", f"y, i = MaxPool{_POOL}(x) z = MaxUnpool{_POOL}(y, i)"),
    ("float[1, 2, 5, 6] x", f"y, i = MaxPool{_POOL}(x) s = Shape(x) z = MaxUnpool{_POOL}(y, i, s)"),
    ("float[1, 2, 4, 6] x, float[48] w", f"y, i = MaxPool{_POOL}(x) z = Gather(w, i)"),
    ("float[2, 5] x, float[2, 5] w", "y, i = TopK(x, [3]) z = GatherElements<axis=1>(w, i)"),
    ("float[2, 5] x, float[2, 5] w", "y, i = TopK(x, [3]) z = ScatterElements<axis=1>(w, i, y)"),
    ("float[5] x, float[5, 3] w", "y, i = TopK(x, [2]) z = Gather(w, i)"),
    ("float[2, 5] x, float[5, 3] w", "i = ArgMax<axis=1, keepdims=0>(x) z = Gather(w, i)"),
    ("float[2, 5] x, float[2, 5] w", "i = ArgMin<axis=1>(x) z = GatherElements<axis=1>(w, i)"),
    ("float[2, 5] x, float[5, 3] w", "i = ArgMax<axis=1>(x) c = Cast<to=6>(i) z = Gather(w, c)"),
    ("float[3, 4] x, float[3, 4] w", "i = NonZero(x) t = Transpose(i) z = GatherND(w, t)"),
    ("float[4] x, float[4, 2] w", "i = NonZero(x) s = Squeeze(i, [0]) z = Gather(w, s)"),
    ("float[3, 4] x, float[3, 4] w",
     "i = NonZero(x) t = Transpose(i) g = GatherND(x, t) z = ScatterND(w, t, g)"),
    ("float[6] x, float[6, 2] w", "y, i = Unique(x) z = Gather(w, i)"),
]  # fmt: skip


def _of_node_test(case):
    """Small integers and lists of numbers become constants, as in an export."""
    graph = case.model.graph
    has_graphs = any(a.type == onnx.AttributeProto.GRAPH for a in graph.node[0].attribute)
    ports = (*graph.input, *graph.output)
    if len(graph.node) > 1 or has_graphs or not all(p.type.HasField("tensor_type") for p in ports):
        return None
    arrays = [np.asarray(as_array(given)) for given in case.data_sets[0][0]]
    if graph.node[0].domain or any(
        x.dtype.name not in _DTYPES or x.size > _MAX_ELEMENTS for x in arrays
    ):
        return None
    if any(as_array(x).dtype.name not in _DTYPES for x in case.data_sets[0][1]):
        return None
    tensors = dict(zip((port.name for port in graph.input), arrays, strict=True))
    constants = frozenset(
        name
        for place, (name, x) in enumerate(tensors.items())
        if x.size <= 64 and (x.dtype.name in ("int32", "int64") or (x.ndim < 2 and place))
    )
    opset = min(case.model.opset_import[0].version, _NEWEST_OPSET)
    return Specimen(tuple(graph.node), tensors, constants, opset)


def _of_text(inputs, body):
    model = parsed(inputs, body)
    shapes = {
        p.name: [d.dim_value for d in p.type.tensor_type.shape.dim] for p in model.graph.input
    }
    return of_model(model, {name: contrib.data(*shape) for name, shape in shapes.items()})


@cache
def seeds():
    tests = filter(None, (_of_node_test(c) for c in node_cases() if "expanded" not in c.name))
    texts = (_of_text(*text) for text in HANDOVERS)
    by_op = defaultdict(list)
    for seed in (*tests, *contrib.lowered(), *contrib.only_checked(), *texts):
        by_op[seed.op].append(replace(seed, opset=max(seed.opset, 7)))
    return dict(sorted(by_op.items()))

"""ONNX's own node tests: each is a model of one op, or of its definition, with real outputs."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper


@cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def by_name(cases):
    named = {case.name: case for case in cases}
    assert len(named) == len(cases)
    return named


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def variant(case, form):
    """`constant`: small inputs are known, as shapes and axes are in an export. `symbolic`: so too,
    and the other inputs have a symbol for each size above 1."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    sizes = {}
    for port, given in zip(model.graph.input, case.data_sets[0][0], strict=False):
        if form == "plain" or not port.type.HasField("tensor_type"):
            continue
        array = np.asarray(as_array(given))
        is_setting = array.dtype.kind in "iub" or (array.ndim < 2 and port != model.graph.input[0])
        if array.dtype.kind in "iubf" and array.size <= 64 and (is_setting or form == "constant"):
            model.graph.initializer.append(numpy_helper.from_array(array, port.name))
        elif form == "symbolic":
            for dim in (dim for dim in port.type.tensor_type.shape.dim if dim.dim_value > 1):
                sizes[f"n{dim.dim_value}"] = dim.dim_value
                dim.dim_param = f"n{dim.dim_value}"
    for output in model.graph.output:
        output.type.Clear()
    return model, sizes

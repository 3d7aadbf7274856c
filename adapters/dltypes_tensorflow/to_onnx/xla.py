"""What jax2tf writes: one op that holds a StableHLO module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dltypes.errors import MissingPackageError
from dltypes.symbolic.dim import Expr
from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.values import Call


def call_module(call: Call, *inputs: Any) -> Sequence[tf.Tensor]:
    try:
        import dltypes_stablehlo as stablehlo
    except ImportError as error:
        message = "a model that jax2tf wrote needs jax, which is not installed"
        raise MissingPackageError(message, "run `pip install jax`") from error
    region, attributes, shared = call.region, call.node.attr, call.region.shared
    if any(not tf.is_tensor(x) or x.shape.rank is None for x in inputs):
        raise Unsupported("the rank of an operand is not known")
    values = [region.to_onnx(x) for x in inputs]
    symbols = {str(dim) for dims in shared.dims.values() for dim in dims if isinstance(dim, Expr)}
    # No symbol of the model may stand for a dim of these by accident.
    stem = "operand" + "_" * max(map(len, symbols), default=0)
    shapes = [shared.dims.get(v, list(x.shape)) for v, x in zip(values, inputs, strict=True)]
    arguments = [
        stablehlo.Input(f"{stem}_{index}", np.dtype(x.dtype.as_numpy_dtype), shapes[index])
        for index, x in enumerate(inputs)
    ]
    platforms = [name.decode() for name in attributes["platforms"].list.s] or ["cpu"]
    made = stablehlo.translate(attributes["module"].s, arguments, platforms=platforms)
    shared.opset = stablehlo.OPSET
    shared.limits += [limit for limit in made.limits if limit.symbols <= symbols]
    for argument, x in zip(arguments, inputs, strict=True):
        if rows := made.index_limits.get(argument.name):
            region.note_index(x, rows)
    results = region.splice(made.model.graph, values)
    specs = zip(attributes["Tout"].list.type, attributes["Sout"].list.shape, strict=True)
    return [
        region.from_onnx(value, tf.as_dtype(dtype), tf.TensorShape(shape))
        for value, (dtype, shape) in zip(results, specs, strict=True)
    ]

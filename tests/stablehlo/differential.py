"""Run a function in JAX, and its translation in ONNX Runtime."""

import jax
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from jax import export

from dltypes.core.dtype_names import ONNX_CODES, from_array_dtype
from dltypes.formats.jax.export import read_dim
from dltypes.ir.workarounds import apply_workarounds
from dltypes_onnx import exchange
from dltypes_stablehlo import Input, translate

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}


def exported_from(function, structs, platforms=("cpu",)):
    calls = "erf tan topk sinh cosh asin acos asinh acosh atanh".split()
    older = [export.DisabledSafetyCheck.custom_call(f"mhlo.{op}") for op in calls]
    return export.export(jax.jit(function), platforms=platforms, disabled_checks=older)(*structs)


def translated(function, structs, platforms=("cpu",)):
    exported = exported_from(function, structs, platforms)
    inputs = [
        Input(f"x{i}", x.dtype, [read_dim(str(dim)) for dim in x.shape])
        for i, x in enumerate(structs)
    ]
    kept = exported.module_kept_var_idx
    result = translate(exported.mlir_module_serialized, inputs, platforms=platforms, kept=kept)
    apply_workarounds(result.model)
    return result


def runner(model):
    proto = model if isinstance(model, onnx.ModelProto) else ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def run(*arrays):
        feeds = {
            port.name: exchange.from_host(np.array(x, order="C"), from_array_dtype(x.dtype), None)
            for port, x in zip(session.get_inputs(), arrays, strict=True)
        }
        results = session.run_with_ort_values([port.name for port in session.get_outputs()], feeds)
        return [exchange.to_host(x, ONNX_CODES[x.element_type()])[0].copy() for x in results]

    return run


def assert_same(actual, expected, absolute=1.0):
    """`absolute` is the size below which errors need not shrink with the values."""
    expected = [np.asarray(x) for x in jax.tree.leaves(expected)]
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"output {index}"
        if tolerance := TOLERANCES.get(wanted.dtype.name):
            got, wanted = got.astype(float), wanted.astype(float)
            np.testing.assert_allclose(
                got, wanted, tolerance, tolerance * absolute, err_msg=f"output {index}"
            )
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=f"output {index}")


def check(function, *arrays, shapes=None, constraints=(), more=(), absolute=1.0):
    """`shapes` makes dims symbolic, and `more` has further arguments for the same graph."""
    arrays = [np.asarray(x) for x in arrays]
    with jax.enable_x64(any(x.dtype.itemsize == 8 for x in arrays)):
        scope = export.SymbolicScope(constraints)
        structs = [
            jax.ShapeDtypeStruct(export.symbolic_shape(text, scope=scope, like=x.shape), x.dtype)
            for x, text in zip(arrays, shapes or ["..."] * len(arrays), strict=True)
        ]
        model = translated(function, structs).model
        run = runner(model)
        for each in (arrays, *more):
            assert_same(run(*each), jax.jit(function)(*each), absolute)
    return model


def quick(cases, count):
    """All but the first `count` run only with --full."""
    return [pytest.param(c, marks=[pytest.mark.full] * (i >= count)) for i, c in enumerate(cases)]


def ops_in(model):
    return [node.op_type for graph in model.graphs() for node in graph]


def normal(*shape, dtype="float32"):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype(dtype)

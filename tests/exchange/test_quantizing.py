"""Each definition gives the bits of its own runtime, on values that lie around the ties."""

from dataclasses import replace

import flatbuffers
import jax
import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch
import torch.ao.quantization.fx._decomposed
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import helper
from onnx.reference import ReferenceEvaluator

import dltypes
from dltypes import DLTypesError, convert, dequantize, quantize, spec
from tests.exchange.quantized import KERNEL_CASES, SHAPE, case, check_kernels
from tests.support.releases import at_least, since, tensor_proto
from tests.support.tensors import FRAMEWORKS, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*quantize.*:UserWarning")

AXES = [None, 0, 1, -1]
# Up to 2.11 at least, torch rounds before it adds the zero point, as the docs say.
OF_INSTALLED_TORCH = "torch" if at_least("torch", "2.12") else "xnnpack"
TORCH_TYPES = {"int8": torch.qint8, "uint8": torch.quint8, "int32": torch.qint32}


def by_onnx(op, x, wanted, reference=False):
    grid, shape = wanted.quantization, [] if wanted.quantization.axis is None else [-1]
    settings = [
        tensor_proto(np.array(values, dtype).reshape(shape), name)
        for name, values, dtype in (
            ("scale", grid.scale, np.float32),
            ("zero", grid.zero_point, wanted.dtype.to("numpy")),
        )
    ]
    node = helper.make_node(op, ["x", "scale", "zero"], ["y"], axis=grid.axis or 0)
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    outputs = [helper.make_empty_tensor_value_info("y")]
    graph = helper.make_graph([node], "g", [given], outputs, settings)
    opset = helper.make_opsetid("", 25 if at_least("onnxruntime", "1.24") else 22)
    model = helper.make_model(graph, opset_imports=[opset], ir_version=10)
    runner = (
        ReferenceEvaluator(model)
        if reference
        else onnxruntime.InferenceSession(model.SerializeToString())
    )
    return runner.run(None, {"x": x})[0]


def by_litert(op, x, wanted, kernels=OpResolverType.BUILTIN_REF):
    grid = wanted.quantization
    real = schema.TensorT(shape=list(x.shape), type=schema.TensorType.FLOAT32, name="real")
    stored = schema.TensorT(shape=list(x.shape), name="stored")
    stored.type = getattr(schema.TensorType, wanted.dtype.name.upper())
    stored.quantization = schema.QuantizationParametersT(
        scale=grid.scale, zeroPoint=grid.zero_point, quantizedDimension=(grid.axis or 0) % x.ndim
    )
    code = getattr(schema.BuiltinOperator, op)
    graph = schema.SubGraphT(inputs=[0], outputs=[1])
    graph.tensors = [real, stored] if op == "QUANTIZE" else [stored, real]
    graph.operators = [schema.OperatorT(inputs=[0], outputs=[1])]
    model = schema.ModelT(version=3, subgraphs=[graph], buffers=[schema.BufferT()])
    model.operatorCodes = [schema.OperatorCodeT(code, version=2, builtinCode=code)]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    runner = Interpreter(
        model_content=bytes(builder.Output()), experimental_op_resolver_type=kernels
    )
    runner.allocate_tensors()
    runner.set_tensor(0, x)
    runner.invoke()
    return runner.get_tensor(1)


def by_torch(x, wanted):
    grid, dtype = wanted.quantization, TORCH_TYPES[wanted.dtype.name]
    if grid.axis is None:
        return torch.quantize_per_tensor(torch.tensor(x), *grid.scale, *grid.zero_point, dtype)
    scale, zero = torch.tensor(grid.scale, dtype=torch.float64), torch.tensor(grid.zero_point)
    return torch.quantize_per_channel(torch.tensor(x), scale, zero, grid.axis % x.ndim, dtype)


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize(
    "dtype",
    [
        *"int8 uint8 int16 uint16".split(),
        *(
            pytest.param(name, marks=since("onnx", "1.19", "ml_dtypes in its reference evaluator"))
            for name in "int4 uint4 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
            "float4_e2m1fn".split()
        ),
        *(
            pytest.param(n, marks=since("onnx", "1.20", "2-bit integers"))
            for n in ("int2", "uint2")
        ),
    ],
)
def test_the_default_is_onnx(dtype, axis):
    x, wanted = case(dtype, axis)
    codes = quantize(x, wanted)
    for reference in (True, False) if dltypes.dtype(dtype).to("numpy").kind in "iu" else (True,):
        assert_same_bits(codes, by_onnx("QuantizeLinear", x, wanted, reference))
        real = by_onnx("DequantizeLinear", codes, wanted, reference)
        assert_same_bits(dequantize(codes, wanted), real)


@pytest.mark.parametrize("axis", AXES)
def test_int32_is_dequantized_as_in_onnx_runtime(axis):
    codes = np.random.default_rng(0).integers(-(2**31), 2**31, SHAPE, np.int32)
    wanted = case("int32", axis)[1]
    wanted = spec(wanted, zero_point=[0] * len(wanted.quantization.scale))
    assert_same_bits(dequantize(codes, wanted), by_onnx("DequantizeLinear", codes, wanted))


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("dtype", TORCH_TYPES)
def test_torchs_definition(dtype, axis):
    x, wanted = case(dtype, axis)
    # torch's scales are float64.
    wanted = spec(wanted, scale=np.array(wanted.quantization.scale) * (1 + 2**-27))
    expected = by_torch(x, wanted)
    own = dltypes.spec_of(expected)
    codes = quantize(torch.tensor(x), own, definition=OF_INSTALLED_TORCH)
    assert_same_bits(codes.numpy(), expected.int_repr().numpy())
    real = dequantize(codes, own, definition="torch")
    assert_same_bits(real.numpy(), expected.dequantize().numpy())


@pytest.mark.parametrize(
    ("value", "scale", "zero"),
    [("0x1.9d7854p-2", "0x1.9d76b6p-1", 200), ("0x1.c57e72p-2", "0x1.c58038p-1", 201)],
)
def test_torchs_fused_sum_is_not_rounded_twice(value, scale, zero):
    """These lie so near a tie that a sum in float64 falls on it."""
    x = np.float32([1, -1] * 32) * float.fromhex(value)
    wanted = spec("uint8", scale=float.fromhex(scale), zero_point=zero)
    assert_same_bits(
        quantize(x, wanted, definition=OF_INSTALLED_TORCH), by_torch(x, wanted).int_repr().numpy()
    )


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_tflites_definition(dtype, axis):
    x, wanted = case(dtype, axis)
    if dtype == "int16":  # It has no zero points there.
        wanted = spec(wanted, zero_point=[0] * len(wanted.quantization.scale))
    codes = quantize(x, wanted, definition="tflite")
    assert_same_bits(codes, by_litert("QUANTIZE", x, wanted))
    if dtype != "int16" or axis is None:
        real = by_litert("DEQUANTIZE", codes, wanted)
        assert_same_bits(dequantize(codes, wanted, definition="tflite"), real)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_xnnpacks_definition_is_litert_by_default_and_torchs_exported_op(dtype):
    x, wanted = case(dtype, None)
    codes, grid = quantize(x, wanted, definition="xnnpack"), wanted.quantization
    assert_same_bits(codes, by_litert("QUANTIZE", x, wanted, OpResolverType.AUTO))
    limits = wanted.dtype.min, wanted.dtype.max, wanted.dtype.to("torch")
    exported = torch.ops.quantized_decomposed.quantize_per_tensor
    assert_same_bits(
        codes, exported(torch.tensor(x), *grid.scale, *grid.zero_point, *limits).numpy()
    )


def test_no_two_definitions_are_the_same():
    x, wanted = case("int8", None)
    results = (quantize(x, wanted, definition=d) for d in ("onnx", "torch", "tflite", "xnnpack"))
    assert len({codes.tobytes() for codes in results}) == 4


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("axis", [None, 1])
def test_the_result_is_in_the_tensors_own_framework(framework, axis):
    x, wanted = case("int8", axis)
    given = convert(x, framework)
    codes = quantize(given, wanted)
    real = dequantize(codes, wanted)
    assert type(codes) is type(real) is type(given)
    assert_same_bits(convert(codes, "numpy"), expected := by_onnx("QuantizeLinear", x, wanted))
    assert_same_bits(convert(real, "numpy"), by_onnx("DequantizeLinear", expected, wanted))


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
@pytest.mark.parametrize(("definition", "dtype", "axis"), KERNEL_CASES)
def test_a_frameworks_own_kernels_give_the_same_bits(definition, dtype, axis, framework):
    check_kernels(definition, dtype, axis, framework, "cpu")


def test_a_tensor_stays_on_its_device():
    x = jax.device_put(np.ones(2, np.float32), jax.devices()[1])
    assert quantize(x, spec("int8", scale=0.5)).devices() == x.devices()


@pytest.mark.parametrize(
    "x",
    [
        np.float32(2.5),
        np.ones((0, 3), np.float32),
        np.arange(12, dtype=">f4").reshape(3, 4).T[::-1],
        np.linspace(-70, 70, 40_000).reshape(2, -1),
        np.float64([1e300, -1e300]),
        np.float16([0.1, 33.3]),
        np.array([0.1, 33.3], ml_dtypes.bfloat16),
    ],
)
def test_any_float_array_is_taken_as_float32(x):
    single = np.clip(np.asarray(x, np.float64), -1e6, 1e6).astype(np.float32)
    expected = np.clip(np.rint(single / np.float32(0.3)) + 1, -128, 127).astype(np.int8)
    assert_same_bits(quantize(x, spec("int8", scale=0.3, zero_point=1)), np.asarray(expected))


@pytest.mark.parametrize("shape", [(40_000, 2), (2, 40_000), (3, 9_000, 2)])
def test_a_large_tensor_meets_each_of_its_scales(shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    scale = np.linspace(0.01, 1, shape[1], dtype=np.float32)
    wanted = spec("int8", scale=scale, zero_point=[1] * shape[1], axis=1)
    assert_same_bits(quantize(x, wanted), by_onnx("QuantizeLinear", x, wanted))


X, INT8 = np.ones((2, 3), np.float32), spec("int8", scale=0.5)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: quantize(np.float32([1, np.nan]), INT8), r"nan at \[1\] cannot"),
        (lambda: quantize(torch.tensor([[-np.inf]]), INT8), r"-inf at \[0, 0\] cannot"),
        (lambda: dequantize(np.int8([1, 9]), spec("int8", scale=3e38)), r"gives inf at \[1\]"),
        (lambda: spec("int8", scale=0), "above 0"),
        (lambda: spec("int8", scale=[1, -1], axis=0), "above 0"),
        (lambda: spec("int8", scale=np.nan), "above 0"),
        (lambda: spec("int8", scale=np.inf), "above 0"),
        (lambda: spec("int8", scale=X), "a number or a list"),
        (lambda: spec("int8", scale=1, zero_point=0.5), "an integer"),
        (lambda: spec("int8", scale=[1, 2]), "need the `axis`"),
        (lambda: quantize(X, spec("int8", scale=1e-50)), "too small"),
        (lambda: quantize(X, spec("int8", scale=1e-40), definition="torch"), "too small"),
        (lambda: quantize(X, spec("int8", scale=1, zero_point=128)), "from -128 to 127"),
        (lambda: quantize(X, spec("float8_e5m2", scale=1, zero_point=1)), "must be 0"),
        (lambda: quantize(X, spec("int8", scale=[1, 2], axis=1)), "did you mean axis 0"),
        (lambda: quantize(X, spec("int8", scale=[1, 2], axis=2)), "has 2 dims"),
        (lambda: quantize(X, spec("int8[n, n]", scale=1)), "does not have the shape"),
        (lambda: quantize(X, "int8"), "has no scale"),
        (lambda: quantize(X, replace(INT8, quantization=None)), "has no scale"),
        (lambda: quantize(X, spec("float16", scale=1)), "not a type to quantize to"),
        (lambda: quantize(X, spec("integer", scale=1)), "not a type to quantize to"),
        (lambda: quantize(X, spec("float8_e5m2", scale=1), definition="torch"), "only ONNX"),
        (lambda: quantize(X, INT8, definition="litert"), "use onnx, torch, tflite"),
        (lambda: quantize(np.int8([1]), INT8), "only floats"),
        (lambda: quantize([1.0], INT8), "not a list"),
        (lambda: dequantize(np.uint8([1]), INT8), "is uint8, but the spec is for int8"),
        (lambda: dequantize(by_torch(X, spec(INT8, zero_point=0)), INT8), "x.dequantize()"),
        (lambda: quantize(torch.tensor(X).to_sparse(), INT8), "to_dense"),
        (lambda: jax.jit(lambda x: quantize(x, INT8))(X), "traced"),
        (lambda: tf.function(lambda x: quantize(x, INT8))(tf.constant(X)), "traced"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(DLTypesError, match=cause):
        call()

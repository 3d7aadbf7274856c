"""One suite for every adapter. Each framework lists its own dtypes."""

import warnings

import jax
import jax.numpy as jnp
import keras
import ml_dtypes
import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import tensorflow as tf
import torch
from tensorflow.core.framework import types_pb2

from dltypes import DLTypesError, Quantization, dtype, spec_of
from dltypes.core.dtype import DTYPES
from dltypes.core.dtype_names import SPELLINGS
from tests.support.releases import at_least, tensor_proto

KEYS = [jax.random.key(0, impl=impl).dtype for impl in ("threefry2x32", "rbg", "unsafe_rbg")]
NATIVE = {
    "numpy": {np.dtype(t) for t in np.sctypeDict.values() if np.dtype(t).kind not in "SU"}
    | {np.dtypes.StringDType()},
    "torch": {value for value in vars(torch).values() if isinstance(value, torch.dtype)},
    "jax": {*jax._src.dtypes._jax_dtype_set, *KEYS},
    "tensorflow": {tf.as_dtype(code) for code in types_pb2.DataType.values() if 0 < code < 100},
    "onnx": set(onnx.TensorProto.DataType.values()) - {0},
}
# What the oldest supported releases lack. Each is absent, at most, until the pinned release.
LATER = {
    "jax": ("0.10", "int1 uint1 float6_e2m3fn float6_e3m2fn"),
    "tensorflow": ("2.22", "int2 uint2 float4_e2m1fn"),
    "onnx": ("1.24", "int2 uint2 float8_e8m0fnu float6_e2m3fn float6_e3m2fn"),
}
TENSORS = {
    "numpy": lambda: np.zeros((2, 3), ml_dtypes.bfloat16),
    "torch": lambda: torch.zeros(2, 3, dtype=torch.bfloat16),
    "torch parameter": lambda: torch.nn.Linear(3, 2, device="meta").bfloat16().weight,
    "jax": lambda: jnp.zeros((2, 3), jnp.bfloat16),
    "tensorflow": lambda: tf.zeros((2, 3), tf.bfloat16),
    "tensorflow variable": lambda: tf.Variable(tf.zeros((2, 3), tf.bfloat16)),
    "tensorflow sparse": lambda: tf.sparse.from_dense(tf.ones((2, 3), tf.bfloat16)),
    "keras variable": lambda: keras.Variable("zeros", (2, 3), "bfloat16"),
    "onnx": lambda: tensor_proto(np.zeros((2, 3), ml_dtypes.bfloat16)),
    "onnx_ir": lambda: onnx_ir.val("x", onnx_ir.DataType.BFLOAT16, [2, 3]),
    "onnxruntime": lambda: onnxruntime.OrtValue.ortvalue_from_shape_and_type([2, 3], 16),
}


def too_new(framework):
    version, names = LATER.get(framework, ("0", ""))
    if at_least(framework, version):
        return set()
    return set(map(dtype, names.split())) - {dtype(x, framework) for x in NATIVE[framework]}


def installed(framework):
    return SPELLINGS[framework].keys() - too_new(framework)


@pytest.mark.parametrize("framework", NATIVE)
def test_every_dtype_of_the_framework_goes_there_and_back(framework):
    ours = {native: dtype(native, framework) for native in NATIVE[framework]}
    assert set(ours.values()) == installed(framework)
    for native, found in ours.items():
        assert found.to(framework) == native


@pytest.mark.parametrize("framework", NATIVE)
def test_every_other_dtype_is_refused(framework):
    for absent in set(DTYPES.values()) - set(SPELLINGS[framework]):
        with pytest.raises(DLTypesError, match=f"{framework} has no {absent}"):
            absent.to(framework)
    # A dtype of ONNX is a number, which is right in every release.
    for absent in too_new(framework) if framework != "onnx" else ():
        with pytest.raises(DLTypesError, match=f"installed {framework}.* has no {absent}.*upgrade"):
            absent.to(framework)


@pytest.mark.parametrize(
    ("name", "framework", "hint"),
    [
        ("float8_e4m3", "torch", "is float16"),
        ("float6_e2m3fn", "torch", "is float8_e4m3fn"),
        ("float4_e2m1fn", "torch", "float4_e2m1fn_x2"),
        ("float8_e8m0fnu", "tensorflow", "is bfloat16"),
        ("int4", "safetensors", "is int8"),
        ("uint3", "onnx", "is uint4"),
        ("complex32", "jax", "is complex64"),
        ("qint8", "numpy", "int8 holds its integers"),
        ("complex128", "safetensors", "two float64 tensors"),
        ("string", "torch", "none of its dtypes"),
        ("int4", "keras", "is int8"),
    ],
)
def test_a_dtype_that_a_framework_lacks_names_the_nearest(name, framework, hint):
    with pytest.raises(DLTypesError, match=f"{framework} has no {name}.*{hint}"):
        dtype(name).to(framework)


@pytest.mark.parametrize("framework", NATIVE)
def test_the_names_that_explain_shows_are_real(framework):
    scope = {**globals(), "TensorProto": onnx.TensorProto}
    for ours in installed(framework):
        name, native = SPELLINGS[framework][ours], ours.to(framework)
        assert (str(native) == name) if name.startswith("key<") else (native == eval(name, scope))


def test_the_frameworks_agree_on_what_the_dtype_is():
    for ours in installed("onnx") - {dtype("string")}:
        theirs = onnx_ir.DataType(ours.to("onnx"))
        assert (dtype(theirs), theirs.numpy()) == (ours, ours.to("numpy"))
        if at_least("onnx", "1.19"):  # Before that, it gives stand-ins for the types of ml_dtypes.
            assert onnx.helper.tensor_dtype_to_np_dtype(ours.to("onnx")) == ours.to("numpy")
    for ours in installed("tensorflow"):
        assert ours.to("tensorflow").name == ours.name
    for ours in SPELLINGS["torch"]:
        assert ours.nbytes([3], packed=False) == 3 * ours.to("torch").itemsize


def test_a_framework_settles_an_ambiguous_name_in_its_own_way():
    assert dtype("float", "numpy") is dtype(np.dtype("float"))
    assert dtype("int", "numpy") is dtype(np.dtype("int"))
    assert dtype("float", "torch") is dtype(torch.float)
    assert dtype("int", "torch") is dtype(torch.int)
    assert dtype("int", "jax") is dtype(jnp.zeros(1, int))
    assert dtype("float", "tensorflow") is dtype(tf.as_dtype("float"))
    assert dtype(tf.int32.as_datatype_enum, "tensorflow") is dtype("int32")
    assert dtype(onnx.TensorProto.INT8, "onnx") is dtype("int8")
    for builtin in (int, float, complex, bool):
        assert dtype(builtin, "torch") is dtype(torch.zeros(1, dtype=builtin))
        assert dtype(builtin, "numpy") is dtype(np.zeros(1, builtin))
        assert dtype(builtin, "jax") is dtype(jnp.zeros(1, builtin))


@pytest.mark.parametrize("kind", TENSORS)
def test_a_tensor_gives_its_spec_and_dtype(kind):
    assert str(spec_of(TENSORS[kind]())) == "bfloat16[2, 3]"
    assert dtype(TENSORS[kind]()) is dtype("bfloat16")


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: np.float16(1), "float16[]"),
        (lambda: np.array(["ab"]), "string[1]"),
        (lambda: np.zeros(2, ">i4"), "int32[2]"),
        (lambda: np.zeros(2, "datetime64[s]"), "datetime64[2]"),
        (lambda: torch.empty(2, 4, dtype=torch.float4_e2m1fn_x2), "float4_e2m1fn[2, 8]"),
        (
            lambda: torch.nested.nested_tensor([[1.0], [1.0, 2.0]], layout=torch.jagged),
            "float32[2, ?]",
        ),
        (lambda: tf.ragged.constant([[1], [1, 2]]), "int32[2, ?]"),
        (lambda: jax.random.split(jax.random.key(0)), "key_fry[2]"),
    ],
)
def test_unusual_tensors_give_their_logical_spec(make, text):
    assert str(spec_of(make())) == text


def test_scalar_types_are_dtypes():
    assert dtype(jnp.bfloat16) is dtype(ml_dtypes.bfloat16) is dtype("bf16")
    assert dtype(np.str_) is dtype(tf.string) is dtype(str)


def test_a_quantized_tensor_carries_its_parameters():
    scales, zeros = torch.tensor([0.5, 0.25]), torch.tensor([1, 2])
    with warnings.catch_warnings(action="ignore"):
        tensor = torch.quantize_per_channel(torch.ones(3, 2), scales, zeros, 1, torch.qint8)
    assert spec_of(tensor).quantization == Quantization((0.5, 0.25), (1, 2), 1)


def test_a_traced_value_gives_its_symbolic_spec():
    seen = []
    struct = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2*n"), jnp.float32)
    jax.eval_shape(lambda x: seen.append(str(spec_of(x))), struct)
    assert seen == ["float32[b, 2*n]"]

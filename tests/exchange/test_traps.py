"""Cases in which a framework's own call aborts, or silently changes the tensor."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
from onnx import TensorProto, helper
from safetensors.numpy import load_file

from dltypes import DLTypesError, cast_report, convert
from tests.support.tensors import FRAMEWORKS, aligned, make, read, run_node

INT32 = np.iinfo(np.int32)
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def cast(framework, values, source, target, casting="checked"):
    result = convert(make(framework, np.array(values, source)), dtype=target, casting=casting)
    return read(result).astype(np.float64).tolist()


def computed_by_onnx_runtime(value, to=TensorProto.FLOAT):
    return run_node(helper.make_node("Cast", ["x"], ["y"], to=to), to, x=value).numpy().tolist()


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("offset", [1, 4, 8])
def test_tensorflow_can_compute_on_what_was_not_aligned(offset, copy):
    array = aligned(np.arange(64, dtype=np.float32))[offset:]
    for source in (array, torch.from_numpy(array)):
        assert (convert(source, "tensorflow", copy=copy) * 2).numpy().tolist() == list(array * 2)
    with pytest.raises(DLTypesError, match="not aligned to 64 bytes"):
        convert(array, "tensorflow", copy=False)


def test_a_reversed_array_reaches_torch():
    assert convert(np.arange(3)[::-1], "torch").tolist() == [2, 1, 0]


def test_tensorflow_strings_arrive_or_are_refused():
    words = tf.constant(["ab", "é"])
    assert (
        convert(words, "numpy").tolist() == convert(words, "onnx").numpy().tolist() == ["ab", "é"]
    )
    with pytest.raises(DLTypesError, match="torch has no string"):
        convert(words, "torch")


@each_framework
def test_the_lowest_integer_is_never_divided(framework):
    assert cast(framework, [INT32.min, -1], "int32", "int8", "saturate") == [-128, -1]
    assert cast(framework, [INT32.min, -1], "int32", "bfloat16", "exact") == [INT32.min, -1]


def test_64_bits_reach_jax_only_whole_or_by_a_checked_cast():
    large = np.array([2**40 + 1])
    for array, narrow in ((large, "int32"), (np.array([0.1]), "float32")):
        with pytest.raises(DLTypesError, match=f'32-bit mode.*dtype="{narrow}".*to="jax-x64"'):
            convert(array, "jax")
    with pytest.raises(DLTypesError, match="1099511627777 at \\[0\\] is outside int32"):
        convert(large, "jax", dtype="int32")
    assert convert(large >> 20, "jax", dtype="int32").tolist() == [2**20]
    assert convert(large, "jax-x64").tolist() == [2**40 + 1]
    assert not jax.config.jax_enable_x64
    with jax.enable_x64(True):
        assert convert(large, "jax").tolist() == [2**40 + 1]


def test_a_transposed_array_is_not_scrambled(run, tmp_path):
    array = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16).T
    assert computed_by_onnx_runtime(convert(array, "onnx")) == array.tolist()
    np.savez(tmp_path / "in.npz", a=array.astype(np.float32))
    assert run("convert", tmp_path / "in.npz", tmp_path / "out.safetensors").exit_code == 0
    assert load_file(tmp_path / "out.safetensors")["a"].tolist() == array.tolist()


def test_a_big_endian_array_keeps_its_values():
    array = np.array([1, 2], ">i4")
    assert computed_by_onnx_runtime(convert(array, "onnx")) == [1, 2]
    assert convert(array, "torch", dtype="int8").tolist() == [1, 2]
    assert convert(array, dtype="int32").dtype.isnative
    assert convert(np.array(["ab"], ">U2"), dtype="string").dtype.isnative
    with pytest.raises(DLTypesError, match="a copy is needed: its byte order"):
        convert(array, dtype="int32", copy=False)


def test_jax_takes_stepped_broadcast_and_read_only_arrays():
    array = np.arange(6, dtype=np.int32)
    for view in (array[::2], np.broadcast_to(array, (2, 6)), np.frombuffer(array.tobytes(), "i4")):
        assert (convert(view, "jax") + 1).tolist() == (view + 1).tolist()


@pytest.mark.parametrize("target", ["numpy", "jax", "tensorflow"])
def test_a_lazy_sign_is_kept(target):
    conjugate = torch.tensor([1 + 2j]).conj()
    assert read(convert(conjugate, target)).tolist() == [1 - 2j]
    assert read(convert(conjugate.imag, target)).tolist() == [-2]
    assert read(convert(conjugate.imag, target, dtype="int8")).tolist() == [-2]


@pytest.mark.parametrize("name", ["int4", "uint4"])
def test_a_native_cast_needs_no_kernel_of_onnx_runtime(name):
    narrow = convert(convert(np.float32([1, 7, 3]), "onnx"), dtype=name, casting="native")
    assert (read(narrow).dtype.name, read(narrow).tolist()) == (name, [1, 7, 3])
    assert read(convert(narrow, dtype="float32", casting="native")).tolist() == [1, 7, 3]


def test_narrow_types_keep_their_values_and_their_type():
    nibbles = convert(np.array([1, 2, 3, 4, -5], ml_dtypes.int4), "onnx")
    # ONNX Runtime 1.22 reads int4 in this op, and not in Cast.
    node = helper.make_node("DequantizeLinear", ["x", "scale"], ["y"])
    scale = make("onnx", np.ones((), np.float32))
    assert read(run_node(node, TensorProto.FLOAT, x=nibbles, scale=scale)).tolist() == [
        1,
        2,
        3,
        4,
        -5,
    ]
    node = helper.make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT8E4M3FN)
    output = run_node(node, TensorProto.FLOAT8E4M3FN, x=convert(np.float32([1.5]), "onnx"))
    assert convert(output, "numpy").dtype == ml_dtypes.float8_e4m3fn
    assert convert(output, "torch").float().tolist() == [1.5]
    shell = torch.tensor([1, -5], dtype=torch.int8).view(torch.int4)
    assert (convert(shell, "jax").dtype, convert(shell, "jax").tolist()) == (jnp.int4, [1, -5])
    with pytest.raises(DLTypesError, match="not all values of int4"):
        convert(torch.tensor([100], dtype=torch.int8).view(torch.int4), "numpy")


@pytest.mark.parametrize("dtype", ["S", "U", "T", "O"])
def test_strings_and_bytes_reach_onnx_runtime_as_text(dtype):
    value = convert(np.array([b"ab"]).astype(dtype), "onnx")
    same = run_node(helper.make_node("Identity", ["x"], ["y"]), TensorProto.STRING, x=value)
    assert same.numpy().tolist() == ["ab"]


def test_bytes_that_are_no_text_go_only_where_bytes_can():
    raw = tf.constant([b"ok", b"\xff\0"])
    for target in ("numpy", "jax", "onnx"):
        with pytest.raises(DLTypesError, match='at \\[1\\] is not UTF-8.*dtype="object"'):
            convert(raw, target)
    array = convert(raw, "numpy", dtype="object")
    assert array.tolist() == convert(array, "tensorflow").numpy().tolist() == [b"ok", b"\xff\0"]
    with pytest.raises(DLTypesError, match="1 at \\[0\\] is an object"):
        convert(np.array([1], object), "tensorflow")


def test_structure_is_not_dropped_on_the_way_to_numpy():
    cases = {
        "dequantize": tf.constant([1], tf.qint8),
        "tf.sparse.to_dense": tf.sparse.from_dense([0, 1]),
        "to_tensor": tf.ragged.constant([[1], []]),
    }
    for fix, x in cases.items():
        with pytest.raises(DLTypesError, match=fix):
            convert(x, "numpy")


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_an_immutable_tensor_never_changes(framework):
    x = make(framework, np.zeros(64, np.float32))
    convert(x, "torch").add_(1)
    convert(x, "onnx").update_inplace(np.ones(64, np.float32))
    convert(convert(x, "numpy"), "torch").add_(1)
    with pytest.raises(ValueError, match="read-only"):
        convert(x, "numpy")[0] = 1
    tensor = torch.zeros(64)
    taken = convert(tensor, framework)
    tensor.add_(1)
    assert not read(x).any() and not read(taken).any()


def test_memory_that_jax_and_tensorflow_share_is_not_reused_by_either():
    x, y = jnp.zeros(1024), tf.Variable(tf.zeros(1024))
    views = [convert(x, "tensorflow"), convert(x, "numpy"), convert(y, "jax"), convert(y, "numpy")]
    constant = tf.zeros(1024)
    for donated in (x, convert(constant, "jax")):
        jax.jit(lambda a: a + 1, donate_argnums=0)(donated).block_until_ready()
    y.assign_add(tf.ones(1024))
    y[0].assign(5)
    y.scatter_nd_add([[1]], [1.0])
    assert not any(read(view).any() for view in [*views, constant])


@pytest.mark.parametrize("copy", [None, True])
def test_jax_has_its_own_copy_when_the_call_returns(copy):
    for _ in range(10):
        array = aligned(np.zeros(1 << 21, np.float32))
        results = [convert(a, "jax", copy=copy) for a in (array, array[1:], array[::2])]
        array[::-1] = 1
        assert not any(result.any() for result in results)


@each_framework
def test_a_float_outside_an_integer_type(framework):
    special = [np.nan, np.inf, 3e9]
    assert cast(framework, special, "f4", "int32", "saturate") == [0, INT32.max, INT32.max]
    assert cast(framework, [300] * 67, "f4", "uint8", "saturate") == [255] * 67
    for value, cause in zip(special, ("has no NaN", "2147483647", "2147483647"), strict=True):
        with pytest.raises(DLTypesError, match=cause):
            cast(framework, [value], "f4", "int32")
    with pytest.raises(DLTypesError, match="300 .* 0 to 255"):
        cast(framework, [300], "f4", "uint8")


@each_framework
def test_a_float_outside_float8(framework):
    for value, target, limit in ((500, "float8_e4m3fn", 448), (1e6, "float8_e5m2", 57344)):
        assert cast(framework, [value], "f4", target, "saturate") == [limit]
        with pytest.raises(DLTypesError, match=str(limit)):
            cast(framework, [value], "f4", target)


@each_framework
def test_a_float64_is_rounded_once(framework):
    assert cast(framework, [1 + 2**-8 + 2**-30], "f8", "bfloat16") == [1.0078125]


@each_framework
def test_subnormals_are_kept(framework):
    assert cast(framework, [2**-140, 1], "f8", "float32") == [2**-140, 1]
    assert cast(framework, [2**-130, 1], "f4", "bfloat16") == [2**-130, 1]
    assert cast(framework, [2**-24, 1], "f4", "float16") == [2**-24, 1]


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_subnormals_are_kept_where_the_process_flushes_them(framework):
    x, expected = make(framework, np.array([2**-140, 1])), np.float32([2**-140, 1]).tobytes()
    assert torch.set_flush_denormal(True)
    try:
        narrow = convert(x, dtype="float32")
        wide = convert(narrow, dtype="float64")
        with pytest.raises(DLTypesError, match="fraction"):
            convert(narrow, dtype="int32")
    finally:
        torch.set_flush_denormal(False)
    assert (read(narrow).tobytes(), read(wide).tolist()) == (expected, [2**-140, 1])


@each_framework
def test_counts_do_not_stall_in_a_narrow_type(framework):
    halves = make(framework, np.full(10_000, 0.5, ml_dtypes.bfloat16))
    report = cast_report(halves, "int8")
    assert (report.inexact, report.max_error) == (10_000, 0.5)

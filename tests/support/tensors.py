"""Make and read each framework's tensors by its own means, with no help from dltypes."""

import ctypes
import math
from importlib import import_module
from importlib.util import find_spec

import ml_dtypes
import numpy as np

from tests.support.releases import array_of, tensor_proto

# The GPU tests run with whichever are installed.
jax, onnx, onnx_ir, onnxruntime, tf, torch = (
    find_spec(name) and import_module(name)
    for name in ("jax", "onnx", "onnx_ir", "onnxruntime", "tensorflow", "torch")
)

FRAMEWORKS = ("numpy", "torch", "jax", "tensorflow", "onnx")
# Nothing is an instance of an empty tuple.
CLASSES = {
    "numpy": np.ndarray,
    "torch": torch.Tensor if torch else (),
    "jax": jax.Array if jax else (),
    "tensorflow": tf.Tensor if tf else (),
    "onnx": onnxruntime.OrtValue if onnxruntime else (),
}
_address_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

_STANDARD = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32
    float64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz int2 uint2 int4 uint4
    float4_e2m1fn """
_COMPLEX = "complex64 complex128 "
_JAX = "string float8_e8m0fnu float8_e4m3b11fnuz float8_e3m4 float8_e4m3 int1 uint1 "
_NUMPY = "float6_e2m3fn float6_e3m2fn float8_e5m3fnu complex32 bcomplex32"
_HELD_BY_NEWEST = {
    "numpy": (_STANDARD + _COMPLEX + _JAX + _NUMPY).split(),
    "torch": (_STANDARD + _COMPLEX + "float8_e8m0fnu int1 uint1 complex32").split(),
    "jax": (_STANDARD + _COMPLEX + _JAX).split(),
    "tensorflow": (_STANDARD + _COMPLEX + "string float8_e4m3b11fnuz").split(),
    "onnx": (_STANDARD + "string float8_e8m0fnu").split(),
}


def _is_too_new(framework, name):
    """Whether the installed release lacks the dtype, by its own account."""
    if not CLASSES[framework] or name == "string":
        return False
    if framework == "jax":
        return not hasattr(jax.numpy, name)
    if framework == "tensorflow":
        return not hasattr(import_module("tensorflow.python.framework.dtypes"), name)
    if framework == "onnx":
        code = int(onnx_ir.DataType.from_numpy(np.dtype(getattr(ml_dtypes, name, name))))
        try:
            onnxruntime.OrtValue.ortvalue_from_shape_and_type([1], code)
        except Exception as error:
            assert "not supported" in str(error)
            return True
    return False


TOO_NEW = {
    framework: [name for name in names if _is_too_new(framework, name)]
    for framework, names in _HELD_BY_NEWEST.items()
}
HELD = {
    framework: [name for name in names if name not in TOO_NEW[framework]]
    for framework, names in _HELD_BY_NEWEST.items()
}


def numpy_dtype(name):
    return np.dtypes.StringDType() if name == "string" else np.dtype(getattr(ml_dtypes, name, name))


def bits_of(name):
    if "int" in name:
        return ml_dtypes.iinfo(numpy_dtype(name)).bits
    if name.startswith(("float4_", "float6_")):
        return int(name[5])
    return 1 if name == "bool" else 8 * numpy_dtype(name).itemsize


def aligned(array):
    block = np.empty(array.nbytes + 64, np.uint8)
    result = np.ndarray(array.shape, array.dtype, block, -block.ctypes.data % 64)
    result[...] = array
    return result


def random_bits(name, shape, seed=0):
    """Any bit pattern, so NaNs with payloads and subnormals too."""
    random, size = np.random.default_rng(seed), int(np.prod(shape))
    if name == "string":
        words = ["", "ab", "é漢🙂", "nul\0", " pad ", "b'ab'"]
        return np.array([words[i] for i in random.integers(0, 6, size)], "T").reshape(shape)
    dtype = numpy_dtype(name)
    data = random.integers(0, 1 << min(bits_of(name), 8), size * dtype.itemsize, np.uint8)
    return aligned(data.view(dtype).reshape(shape))


def make(framework, array, device="cpu"):
    """A tensor with memory of its own."""
    is_text = array.dtype.kind == "T"
    array = array.copy() if is_text else aligned(array)
    if framework == "numpy":
        return array
    if framework == "torch":
        return _to_torch(array, device)
    if framework == "jax":
        with jax.enable_x64(True):
            return jax.device_put(array, jax.devices(device)[0])
    if framework == "tensorflow":
        with tf.device("CPU:0"):
            x = tf.constant(array.astype(object), tf.string) if is_text else tf.constant(array)
        # `tf.identity` would leave int32 on the host.
        return x if device == "cpu" else x._copy(device_name="GPU:0")
    proto = onnx.numpy_helper.from_array(array.astype(object)) if is_text else tensor_proto(array)
    value = run_node(onnx.helper.make_node("Constant", [], ["y"], value=proto), proto.data_type)
    return value if device == "cpu" else _ort_copy(value, device)


def _to_torch(array, device):
    name, data = array.dtype.name, array.reshape(-1).view(np.uint8)
    shape = array.shape
    if name == "float4_e2m1fn":
        name, data = name + "_x2", data[::2] | data[1::2] << 4
        shape = (*shape[:-1], shape[-1] // 2)
    tensor = torch.empty(data.size, dtype=torch.uint8, device=device).copy_(torch.tensor(data))
    return tensor.view(getattr(torch, name)).view(shape)


def _ort_copy(value, device):
    empty = onnxruntime.OrtValue.ortvalue_from_shape_and_type
    result = empty(value.shape(), value.element_type(), device)
    result.update_inplace(value)
    return result


def run_node(node, output_type, **feeds):
    inputs = [
        onnx.helper.make_tensor_value_info(n, x.element_type(), None) for n, x in feeds.items()
    ]
    outputs = [onnx.helper.make_tensor_value_info("y", output_type, None)]
    graph = onnx.helper.make_graph([node], "one", inputs, outputs)
    opset, ir_version = (25, 13) if "int2" in HELD["onnx"] else (22, 10)
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=ir_version
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run_with_ort_values(None, feeds)[0]


def read(x):
    """The tensor's values, in an array of their own."""
    if isinstance(x, CLASSES["torch"]):
        return _from_torch(x)
    if isinstance(x, CLASSES["onnx"]) and x.data_type() != "tensor(string)":
        x = x if x.device_name() == "cpu" else _ort_copy(x, "cpu")
        bits = math.prod(x.shape()) * onnx_ir.DataType(x.element_type()).bitwidth
        data = ctypes.string_at(x.data_ptr(), -(-bits // 8))
        proto = onnx.TensorProto(dims=x.shape(), data_type=x.element_type(), raw_data=data)
        return np.array(array_of(proto))
    if isinstance(x, CLASSES["tensorflow"]) and x.dtype == tf.string:
        items = [item.decode() for item in tf.reshape(x, [-1]).numpy()]
        return np.array(items, "T").reshape(x.shape)
    array = np.array(x.numpy() if hasattr(x, "numpy") else x)
    if array.dtype.kind in "OU":
        return array.astype("T")
    return array if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder())


def _from_torch(x):
    name, shape = str(x.dtype).removeprefix("torch."), tuple(x.shape)
    x = x.detach().resolve_conj().resolve_neg()
    data = x.unsqueeze(-1).view(torch.uint8) if x.numel() else torch.empty(0, dtype=torch.uint8)
    data = data.cpu().numpy().flatten()
    if name.endswith("_x2"):
        name, shape = name[:-3], (*shape[:-1], 2 * shape[-1])
        data = np.stack([data & 15, data >> 4], axis=1).reshape(-1)
    return data.view(numpy_dtype(name)).reshape(shape)


def assert_same_bits(x, expected, note=""):
    actual = read(x)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    if expected.dtype.kind == "T":
        assert actual.tolist() == expected.tolist(), note
    else:
        assert actual.tobytes() == expected.tobytes(), note


def pointer(x):
    if isinstance(x, CLASSES["jax"]):
        return x.unsafe_buffer_pointer()
    if isinstance(x, CLASSES["tensorflow"]):
        return x._numpy().ctypes.data if device_of(x) == "cpu" else exported_pointer(x)
    return x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr()


def exported_pointer(x):
    if isinstance(x, CLASSES["tensorflow"]):  # Its older releases have no `__dlpack__`.
        capsule = tf.experimental.dlpack.to_dlpack(x)
    else:
        capsule = getattr(x, "_ortvalue", x).__dlpack__()
    return ctypes.c_size_t.from_address(_address_in(capsule, b"dltensor")).value


def device_of(x):
    if isinstance(x, CLASSES["jax"]):
        return x.device.platform.replace("gpu", "cuda")
    if isinstance(x, CLASSES["tensorflow"]):
        return "cpu" if "CPU" in x.backing_device else "cuda"
    if isinstance(x, CLASSES["onnx"]):
        return x.device_name()
    return x.device.type if isinstance(x, CLASSES["torch"]) else "cpu"

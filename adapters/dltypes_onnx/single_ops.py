"""What ONNX Runtime does only inside a session, as models of one node."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import onnxruntime
from onnx import TensorProto, helper

from dltypes.casting import buffers
from dltypes.core.device import CPU, Device
from dltypes.core.dtype import DType
from dltypes.protocols import Array
from dltypes_onnx.sessions import CPU_PROVIDER, CUDA_PROVIDER, silent_options

# An opset and an IR version: those that every supported runtime loads, and those of later dtypes.
_VERSIONS, _LATER_VERSIONS = (21, 10), (25, 13)


def strings(array: Array) -> Any:
    """Its Python interface makes no OrtValue of strings, but it returns one."""
    tensor = TensorProto(dims=array.shape, data_type=TensorProto.STRING)
    tensor.string_data.extend(text.encode() for text in buffers.as_text(array).reshape(-1))
    node = helper.make_node("Constant", [], ["y"], value=tensor)
    return _session(node, [], TensorProto.STRING, CPU).run_with_ort_values(None, {})[0]


def cast(x: Any, dtype: DType, device: Device) -> Any:
    """None if the installed release has no kernel for it."""
    try:
        session = _cast_session(x.element_type(), dtype.to("onnx"), device)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return None
    return _run(session, x, device)


def copy(x: Any, runner: Device, device: Device) -> Any:
    """For a release that copies between devices only in a session, which runs on `runner`."""
    return _run(_copy_session(x.element_type(), runner), x, device)


def _run(session: Any, x: Any, device: Device) -> Any:
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", *device)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return binding.get_outputs()[0]


@lru_cache(maxsize=16)
def _cast_session(source: int, target: int, device: Device) -> Any:
    node = helper.make_node("Cast", ["x"], ["y"], to=target)
    return _session(node, [helper.make_tensor_value_info("x", source, None)], target, device)


@lru_cache(maxsize=16)
def _copy_session(code: int, device: Device) -> Any:
    node = helper.make_node("Identity", ["x"], ["y"])
    return _session(node, [helper.make_tensor_value_info("x", code, None)], code, device)


def _session(node: Any, inputs: list[Any], result: int, device: Device) -> Any:
    outputs = [helper.make_tensor_value_info("y", result, None)]
    last = max(value.type.tensor_type.elem_type for value in (*inputs, *outputs))
    opset, ir_version = _VERSIONS if last <= TensorProto.INT4 else _LATER_VERSIONS
    model = helper.make_model(
        helper.make_graph([node], node.op_type, inputs, outputs),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=ir_version,
    )
    options = silent_options()
    options.enable_cpu_mem_arena = False  # An arena would keep what a result frees.
    options.intra_op_num_threads = 1
    provider: Any = CPU_PROVIDER
    if device.kind != "cpu":
        provider = CUDA_PROVIDER, {"device_id": device.number}
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    message = model.SerializeToString()
    return onnxruntime.InferenceSession(message, options, [provider], enable_fallback=0)

"""Sessions of ONNX Runtime. It can abort, so call this in a worker process."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_state

from dltypes.core.device import CPU, Device
from dltypes.core.dtype_names import ONNX_CODES, from_array_dtype
from dltypes.errors import MissingKernelError, RunError, UsageError, failing_as, root_cause
from dltypes.formats.onnx.schemas import OpSignature
from dltypes.protocols import Array, Feeds
from dltypes_onnx import exchange
from dltypes_onnx.dtypes import CODES_BY_TEXT
from dltypes_onnx.sessions import CPU_PROVIDER, CUDA_PROVIDER, frugal_options


class Session:
    """`constants` are kept because the session may point into them."""

    def __init__(self, session: Any, constants: object = None) -> None:
        self._session, self._constants = session, constants
        # A graph may list one output twice, and a signature lists it once.
        self._names = list(dict.fromkeys(output.name for output in session.get_outputs()))

    def run(self, feeds: Feeds) -> dict[str, Array]:
        # `session.run` takes and returns only NumPy's own dtypes; OrtValues also carry bfloat16.
        with failing_as(RunError):
            values = {name: _to_ort(np.array(array, order="C")) for name, array in feeds.items()}
            results = self._session.run_with_ort_values(self._names, values)
            # An older release leaves out an inner tensor that it has merged with its twin.
            pairs = zip(self._names, results, strict=True)
            return {name: _from_ort(value) for name, value in pairs if value.has_value()}

    def run_plain(self, feeds: Feeds) -> dict[str, Any]:
        with failing_as(RunError):
            results = dict(zip(self._names, self._session.run(self._names, feeds), strict=True))
        # For an input that is an output too, an older release returns a view that dangles.
        return results | {name: feeds[name] for name in results if name in feeds}


def require(device: Device) -> None:
    if device.kind != "cpu" and (
        device.kind != "cuda" or CUDA_PROVIDER not in onnxruntime.get_available_providers()
    ):
        hint = "install onnxruntime-gpu" if device.kind == "cuda" else "use cpu or cuda"
        raise UsageError(f"this ONNX Runtime cannot run on {device}", hint)


def open_file(path: Path, device: Device = CPU, seed: int | None = None) -> Session:
    if seed is not None:  # A session draws its seeds when it is made.
        onnxruntime.set_seed(seed)
    provider: Any = CPU_PROVIDER
    if device.kind != "cpu":
        onnxruntime.preload_dlls()  # Or it finds the CUDA that pip installed only after torch has.
        provider = CUDA_PROVIDER, {"device_id": device.number or 0, "use_tf32": 0}
    try:
        session = onnxruntime.InferenceSession(
            str(path), frugal_options(), [provider], enable_fallback=0
        )
    except Exception as error:
        cause = root_cause(error).replace(str(path), path.name)
        fix = "change the op that it names"
        if _lacks_a_kernel(error) or "bfloat16" in cause:
            fix = "its CPU provider lacks most bfloat16 and some float64 kernels: export in float32"
            if device.kind != "cpu":
                fix = "change the nodes that `dltypes check --target onnxruntime-cuda` lists"
        elif "IR version" in cause or "official support for domain" in cause.lower():
            fix = "write an ONNX file with `--target onnxruntime-cpu`, for the installed release"
        hint = f"{fix}, or call convert_model with verify=False"
        raise RunError(f"ONNX Runtime cannot load it: {cause}", hint) from error
    if device.kind == "cpu":
        return Session(session)
    # Where CUDA's libraries do not load, it leaves that provider out by itself.
    if CUDA_PROVIDER not in session.get_providers():
        raise UsageError(f"ONNX Runtime finds no {device}", "`dltypes doctor` lists the devices")
    return Session(session)


def open_model(
    model: bytes, folder: Path | None = None, optimize: bool = True, constants: Feeds | None = None
) -> Session:
    options = frugal_options(folder, prepacks=bool(constants))
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        values = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, (constants or {}).values())]
        options.add_external_initializers(list(constants or ()), values)
        session = onnxruntime.InferenceSession(model, options, [CPU_PROVIDER])
    except Exception as error:
        kind = MissingKernelError if _lacks_a_kernel(error) else RunError
        raise kind(root_cause(error)) from error
    return Session(session, (constants, values))


def quantize_static(
    model: bytes,
    nodes: Sequence[str],
    op_types: Collection[str],
    ranges: Mapping[str, tuple[float, float]],
) -> bytes:
    import onnx
    from onnxruntime import quantization as tools

    inferred = onnx.shape_inference.infer_shapes(model)
    tools.quant_utils.add_infer_metadata(inferred)
    bounds = {n: tuple(np.array(end, np.float32) for end in ends) for n, ends in ranges.items()}
    quantizer = tools.QDQQuantizer(
        inferred,
        per_channel=True,
        reduce_range=False,
        weight_qType=tools.QuantType.QUInt8,
        activation_qType=tools.QuantType.QUInt8,
        tensors_range=tools.calibrate.TensorsData(tools.CalibrationMethod.MinMax, bounds),
        nodes_to_quantize=list(nodes),
        nodes_to_exclude=[],
        op_types_to_quantize=list(op_types),
        extra_options={},
    )
    return bytes(quantizer.quantize_model().SerializeToString())


@cache
def _runtime_schemas() -> dict[str, list[Any]]:
    schemas: dict[str, list[Any]] = {}
    for each in sorted(runtime_state.get_all_operator_schema(), key=lambda s: -s.since_version):
        schemas.setdefault(f"{each.domain}:{each.name}".lstrip(":"), []).append(each)
    return schemas


@cache
def op_signature(op: str, opset: int) -> OpSignature | None:
    schema = next((s for s in _runtime_schemas().get(op, ()) if s.since_version <= opset), None)
    if schema is None:
        return None
    places = (*schema.inputs, *schema.outputs)
    admitted = {
        p.typeStr: frozenset(ONNX_CODES[CODES_BY_TEXT[t]] for t in p.types if t in CODES_BY_TEXT)
        for p in places
    }

    def variable(place: Any) -> str:
        if place.option.name != "Variadic":
            return str(place.typeStr)
        return str(place.typeStr) + ("*" if place.isHomogeneous else "+")

    inputs, outputs = (tuple(map(variable, s)) or ("-",) for s in (schema.inputs, schema.outputs))
    return OpSignature(schema.min_input, inputs, outputs, admitted)


def _lacks_a_kernel(error: Exception) -> bool:
    return "NOT_IMPLEMENTED" in str(error)


def _to_ort(array: Array) -> Any:
    return exchange.from_host(array, from_array_dtype(array.dtype), None)


def _from_ort(value: Any) -> Array:
    return exchange.to_host(value, ONNX_CODES[value.element_type()])[0].copy()

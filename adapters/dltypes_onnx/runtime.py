"""Run an ONNX file in ONNX Runtime. It can abort, so call this in a worker process."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from dltypes.core.device import CPU, Device
from dltypes.core.dtype_names import ONNX_CODES, from_array_dtype
from dltypes.core.errors import RunError, UsageError, root_cause
from dltypes.protocols import Array, Feeds
from dltypes_onnx import exchange
from dltypes_onnx.sessions import CPU_PROVIDER, CUDA_PROVIDER, frugal_options


def run_file(
    path: Path, feeds: Feeds, is_random: bool = False, device: Device = CPU
) -> list[Array]:
    if is_random:  # A session draws its seeds when it is made.
        onnxruntime.set_seed(0)
        _session.cache_clear()
    return list(run_session(_session(path, device), feeds).values())


def refusal(path: Path) -> str | None:
    try:
        _session.__wrapped__(path, CPU)
    except RunError as error:
        return error.message
    return None


def require(device: Device) -> None:
    if device.kind != "cpu" and (
        device.kind != "cuda" or CUDA_PROVIDER not in onnxruntime.get_available_providers()
    ):
        hint = "install onnxruntime-gpu" if device.kind == "cuda" else "use cpu or cuda"
        raise UsageError(f"this ONNX Runtime cannot run on {device}", hint)


def run_session(session: Any, feeds: Feeds) -> dict[str, Array]:
    # `session.run` takes and returns only NumPy's own dtypes; OrtValues also carry bfloat16.
    try:
        values = {name: _to_ort(np.array(array, order="C")) for name, array in feeds.items()}
        # A graph may list one output twice, and a signature lists it once.
        names = list(dict.fromkeys(output.name for output in session.get_outputs()))
        results = zip(names, session.run_with_ort_values(names, values), strict=True)
        return {name: _from_ort(value) for name, value in results}
    except Exception as error:
        raise RunError(root_cause(error)) from error


@lru_cache(maxsize=1)
def _session(path: Path, device: Device) -> Any:
    provider: Any = CPU_PROVIDER
    if device.kind != "cpu":
        onnxruntime.preload_dlls()  # Or it finds the CUDA that pip installed only after torch has.
        provider = CUDA_PROVIDER, {"device_id": device.number or 0, "use_tf32": 0}
    try:
        session = onnxruntime.InferenceSession(str(path), frugal_options(), providers=[provider])
    except Exception as error:
        cause = root_cause(error).replace(str(path), path.name)
        fix = "change the op that it names"
        if "NOT_IMPLEMENTED" in cause or "bfloat16" in cause:
            fix = "its CPU provider lacks most bfloat16 and some float64 kernels: export in float32"
            if device.kind != "cpu":
                fix = "change the nodes that `dltypes check --target onnxruntime-cuda` lists"
        hint = f"{fix}, or call convert_model with verify=False"
        raise RunError(f"ONNX Runtime cannot load it: {cause}", hint) from error
    if device.kind == "cpu":
        return session
    # It falls back to the CPU by itself where CUDA does not start, and again where a run fails.
    if CUDA_PROVIDER not in session.get_providers():
        raise UsageError(f"ONNX Runtime finds no {device}", "`dltypes doctor` lists the devices")
    session.disable_fallback()
    return session


def _to_ort(array: Array) -> Any:
    return exchange.from_host(array, from_array_dtype(array.dtype), None)


def _from_ort(value: Any) -> Array:
    return exchange.to_host(value, ONNX_CODES[value.element_type()])[0].copy()

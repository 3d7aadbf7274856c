"""Load a graph in ONNX Runtime and run it on made-up inputs. Call this in a worker process."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from dltypes.core.spec import TensorSpec
from dltypes.errors import RunError, excerpt
from dltypes.protocols.runtimes import DryRun
from dltypes_onnx import exchange
from dltypes_onnx.sessions import CPU_PROVIDER, silent_options

MAX_SECONDS = 20

_loaded: dict[str, Any] = {}


def load(
    model: bytes, folder: Path | None, weights: Mapping[str, TensorSpec], as_deployed: bool = False
) -> str | None:
    if as_deployed:
        return _load_at(None, model, folder, weights)
    levels = onnxruntime.GraphOptimizationLevel
    # An optimisation may remove a node that fails, or one that has no kernel.
    for level in (levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL):
        if (refusal := _load_at(level, model, folder, weights)) is None:
            break
    return refusal


def _load_at(
    level: Any, model: bytes, folder: Path | None, weights: Mapping[str, TensorSpec]
) -> str | None:
    """At one level of optimisation, or with None at the runtime's default."""
    options = silent_options(folder)
    options.enable_cpu_mem_arena = False
    if level is not None:
        options.graph_optimization_level = level
    try:
        session = onnxruntime.InferenceSession(model, options, [CPU_PROVIDER])
    except Exception as error:
        return _cause(error)
    _loaded.update(session=session, weights=weights)
    return None


def run(inputs: Mapping[str, TensorSpec]) -> DryRun:
    """Ones suit lengths, masks and divisors; zeros suit every index."""
    session, errors = _loaded["session"], []
    zeros = {name: _filled(spec, 0) for name, spec in _loaded["weights"].items()}
    for fill in (1, 0):
        feeds = zeros | {name: _filled(spec, fill) for name, spec in inputs.items()}
        options = onnxruntime.RunOptions()
        timer = threading.Timer(MAX_SECONDS, setattr, (options, "terminate", True))
        timer.start()
        try:
            values = session.run_with_ort_values(None, feeds, options)
        except Exception as error:
            if options.terminate:
                raise RunError("it takes too long") from error
            errors.append(str(error))
        else:
            pairs = zip(session.get_outputs(), values, strict=True)
            return DryRun(None, {port.name: tuple(x.shape()) for port, x in pairs if x.is_tensor()})
        finally:
            timer.cancel()
    return DryRun(errors[0], {})


def _filled(spec: TensorSpec, fill: int) -> Any:
    if spec.dtype is None or spec.sizes is None or spec.sequence:
        raise RunError(f"cannot make up an input of {spec}")
    dtype = spec.dtype.to("numpy")
    array = np.ones(spec.sizes, dtype) if fill else np.zeros(spec.sizes, dtype)
    return exchange.from_host(array, spec.dtype, None)


def _cause(error: Exception) -> str:
    """Without the status code, and the place in the runtime's own source."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return excerpt(re.sub(r"\S+\.(cc|h):\d+ .*?\)( const)? (?=[A-Z])", "", text), 400)

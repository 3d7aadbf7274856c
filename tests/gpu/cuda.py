"""Which frameworks can use CUDA here, by their own account, and the cases that this leaves out."""

from functools import cache
from importlib.util import find_spec

import pytest

PACKAGES = {"torch": "torch", "jax": "jax", "tensorflow": "tensorflow", "onnx": "onnxruntime"}
NO_DEVICE = "its CUDA build finds no device"


def _torch():
    import torch

    if not torch.backends.cuda.is_built():
        return "not a CUDA build"
    return None if torch.cuda.is_available() else NO_DEVICE


def _jax():
    import jax

    try:
        jax.devices("cuda")
    except RuntimeError:
        return "no CUDA plugin, or that finds no device"
    return None


def _tensorflow():
    import tensorflow as tf

    if not tf.test.is_built_with_cuda():
        return "not a CUDA build"
    return None if tf.config.list_physical_devices("GPU") else NO_DEVICE


def _onnx():
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return "not a CUDA build"
    onnxruntime.preload_dlls()
    try:
        onnxruntime.OrtValue.ortvalue_from_shape_and_type([1], 1, "cuda")
    except Exception:
        return NO_DEVICE
    return None


@cache
def absent():
    """For each framework that cannot, why not."""
    probes = {"torch": _torch, "jax": _jax, "tensorflow": _tensorflow, "onnx": _onnx}
    found = {n: probes[n]() if find_spec(p) else "not installed" for n, p in PACKAGES.items()}
    return {name: reason for name, reason in found.items() if reason}


def lacking(marker, without_cuda):
    """What a case needs and does not have. A bare marker is for torch."""
    frameworks = [name for name in marker.args or ["torch"] if name in without_cuda]
    packages = dict.fromkeys(name for name in marker.kwargs.get("needs", ()) if not find_spec(name))
    return [f"CUDA in {name}" for name in frameworks] + [f"the package {name}" for name in packages]


def on_cuda(*frameworks, values=(), needs=()):
    """A case with these parameters. `needs` has packages, of which any build will do."""
    return pytest.param(*frameworks, *values, marks=pytest.mark.gpu(*frameworks, needs=needs))


def on_both(cases, needs=(), marks=()):
    """Each case of frameworks on CUDA, and its twin: the same body on the CPU, with `marks`."""

    def twin(case):
        mark = pytest.mark.twin(needs=(*(PACKAGES[name] for name in case), *needs))
        return pytest.param(*case, "cpu", marks=[mark, *marks])

    return [p for case in cases for p in (twin(case), on_cuda(*case, values=["cuda"], needs=needs))]


def with_twins(cases, needs=()):
    """Where another suite has the CPU's cases, so that the twins run only with --twins."""
    return on_both(cases, needs, [pytest.mark.repeated])

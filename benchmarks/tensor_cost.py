"""Exchange and checked casts of tensors, against each framework's own call in the same process."""

import timeit
from collections.abc import Callable
from typing import Any

import jax
import ml_dtypes
import numpy as np
import tensorflow as tf
import torch
from onnxruntime import OrtValue

from dltypes import convert

SIZES = (1 << 10, 1 << 30)
CAST_SIZE, CAST_RUNS = 1 << 25, 9
CASTS = [
    ("float32", "float16"),
    ("float32", "bfloat16"),
    ("bfloat16", "float16"),
    ("float16", "float32"),
    ("float64", "float32"),
    ("float64", "float16"),
    ("float64", "bfloat16"),
    ("float32", "float8_e4m3fn"),
    ("int64", "int32"),
    ("float32", "int32"),
]

FRAMEWORKS = ("numpy", "torch", "jax", "tensorflow", "onnx")
# The quickest public call that shares memory. From NumPy and to it, most have one of their own.
FROM_NUMPY = {
    "torch": torch.from_numpy,
    "jax": jax.device_put,
    "onnx": OrtValue.ortvalue_from_numpy,
}
TO_NUMPY = {"torch": torch.Tensor.numpy, "jax": np.asarray, "onnx": OrtValue.numpy}
BY_DLPACK = {
    "numpy": np.from_dlpack,
    "torch": torch.from_dlpack,
    "jax": jax.dlpack.from_dlpack,
    "tensorflow": lambda x: tf.experimental.dlpack.from_dlpack(x.__dlpack__()),
    "onnx": OrtValue.from_dlpack,
}
NATIVE_CASTS = {
    "numpy": lambda x, name: x.astype(getattr(ml_dtypes, name, name)),
    "torch": lambda x, name: x.to(getattr(torch, name)),
    "jax": lambda x, name: x.astype(name),
    "tensorflow": tf.cast,
}


def in_turns(calls: list[Callable[[], Any]], number: int, runs: int) -> list[float]:
    """The seconds of each call, in its quickest round."""
    rounds = [[timeit.timeit(call, number=number) for call in calls] for _ in range(runs)]
    return [min(times) / number for times in zip(*rounds, strict=True)]


def exchanges() -> None:
    print("| from | to | 1 KiB | 1 GiB | native |\n" + "| --- " * 5 + "|")
    for source in FRAMEWORKS:
        small, large = (_zeros(source, size) for size in SIZES)
        for target in (name for name in FRAMEWORKS if name != source):
            native = {"numpy": FROM_NUMPY.get(target)}.get(source)
            native = TO_NUMPY.get(source) if target == "numpy" else native
            print(f"| {source} | {target} | {_exchange(small, large, target, native)} |")


def _exchange(small: Any, large: Any, target: str, native: Any) -> str:
    native = native or BY_DLPACK[target]
    calls = [
        lambda: convert(small, target, copy=False),
        lambda: convert(large, target, copy=False),
        lambda: native(small),
    ]
    times = [1e6 * seconds for seconds in in_turns(calls, 200, 200)]
    return " | ".join(f"{value:.1f}" for value in times)


def _zeros(framework: str, size: int) -> Any:
    x = convert(torch.zeros(size // 4), framework, copy=False)
    return x if framework == "numpy" else convert(x, copy=True)


def casts() -> None:
    print("| cast | " + " | ".join(NATIVE_CASTS) + " |\n" + "| --- " * 5 + "|")
    values = np.random.default_rng(0).standard_normal(CAST_SIZE) * 50
    for source, target in CASTS:
        array = values.round() if "int" in source + target else values
        array = array.astype(getattr(ml_dtypes, source, source))
        ratios = [_cast(convert(array, name), name, target) for name in NATIVE_CASTS]
        print(f"| {source} to {target} | {' | '.join(ratios)} |", flush=True)


def _cast(x: Any, framework: str, target: str) -> str:
    calls = [
        lambda: jax.block_until_ready(convert(x, dtype=target)),
        lambda: jax.block_until_ready(NATIVE_CASTS[framework](x, target)),
    ]
    ours, native = in_turns(calls, 1, CAST_RUNS)
    return f"{ours / native:.2f}x of {1e3 * native:.0f} ms"


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    exchanges()
    print()
    casts()

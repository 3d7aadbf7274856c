"""Exchange between frameworks on a GPU, against a copy through the host in the same run."""

import itertools
import os
import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from dltypes import DLTypesError, convert
from dltypes.protocols import registry

FRAMEWORKS = ("torch", "jax", "tensorflow", "onnx")
SIZES = {"4 KiB": 1 << 12, "4 MiB": 1 << 22, "256 MiB": 1 << 28}
RUNS = 9


def with_device(device: str) -> list[str]:
    found = []
    for name in FRAMEWORKS:
        try:
            convert(np.zeros(1, np.float32), name, device=device)
        except DLTypesError as error:
            print(f"{name} is left out: {error.message}", file=sys.stderr)
        else:
            found.append(name)
    return found


def seconds(x: Any, target: str, device: str, expected: Any) -> list[float]:
    """Through the host, by a copy on the device, and shared: each until its result is ready."""
    wait = registry.adapter(target).exchange().synchronize
    ways: list[Callable[[], Any]] = [
        lambda: convert(convert(x, "numpy"), target, device=device),
        lambda: convert(x, target, copy=True),
        lambda: convert(x, target, copy=False),
    ]
    for way in ways:  # This also fills the allocators' caches, and compiles.
        np.testing.assert_array_equal(convert(way(), "numpy"), expected)
    timers = [timeit.Timer(lambda way=way: wait(way())) for way in ways]
    rounds = [[timer.timeit(1) for timer in timers] for _ in range(RUNS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def exchanges(frameworks: list[str], device: str) -> None:
    print("| from | to | size | through the host | a copy is faster by | sharing is faster by |")
    print("| --- " * 6 + "|")
    for source, target in itertools.permutations(frameworks, 2):
        for label, size in SIZES.items():
            array = np.arange(size // 4, dtype=np.float32)
            x = convert(array, source, device=device, copy=True)
            host, copied, shared = seconds(x, target, device, array)
            figures = f"{1e3 * host:.2f} ms | {host / copied:.1f}x | {host / shared:.1f}x"
            print(f"| {source} | {target} | {label} | {figures} |", flush=True)


if __name__ == "__main__":
    # Each would take most of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if len(present := with_device("cuda")) < 2:
        which = f"only {present[0]} finds one" if present else "none finds one"
        sys.exit(f"nothing was measured: this needs a GPU in two frameworks, and {which}")
    exchanges(present, "cuda")

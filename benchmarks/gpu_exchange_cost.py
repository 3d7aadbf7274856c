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

FRAMEWORKS = ("torch", "jax", "cupy", "tensorflow", "onnx")
SIZES = {"4 KiB": 1 << 12, "4 MiB": 1 << 22, "1 GiB": 1 << 30}
RUNS = 5
MIN_COPY_GAIN, MAX_SHARING_GROWTH = 10, 2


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
        assert np.array_equal(convert(way(), "numpy"), expected)
    timers = [timeit.Timer(lambda way=way: wait(way())) for way in ways]
    rounds = [[timer.timeit(1) for timer in timers] for _ in range(RUNS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def exchanges(frameworks: list[str], device: str) -> list[str]:
    """Print the table, and return the targets that are missed."""
    missed = []
    print("| from | to | size | through the host | a copy is faster by | sharing is faster by |")
    print("| --- " * 6 + "|")
    for source, target in itertools.permutations(frameworks, 2):
        sharing = []
        for label, size in SIZES.items():
            array = np.arange(size // 4, dtype=np.float32)
            x = convert(array, source, device=device, copy=True)
            host, copied, shared = seconds(x, target, device, array)
            figures = f"{1e3 * host:.2f} ms | {host / copied:.1f}x | {host / shared:.1f}x"
            print(f"| {source} | {target} | {label} | {figures} |", flush=True)
            sharing.append(shared)
        if host / copied < MIN_COPY_GAIN:
            missed.append(f"{source} to {target}: a copy is only {host / copied:.1f}x as fast")
        if (growth := sharing[-1] / sharing[0]) > MAX_SHARING_GROWTH:
            missed.append(f"{source} to {target}: sharing grows {growth:.1f}x with the size")
    return missed


if __name__ == "__main__":
    # Each would take most of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if len(present := with_device("cuda")) < 2:
        which = f"only {present[0]} finds one" if present else "none finds one"
        sys.exit(f"nothing was measured: this needs a GPU in two frameworks, and {which}")
    sys.exit("\n".join(exchanges(present, "cuda")) or None)

"""Cast a checkpoint to 16 bits with the command line, which refuses a cast that would overflow."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import dltypes


def convert(folder: Path, *arguments: str) -> None:
    print("$ dltypes convert", *arguments)
    command = [sys.executable, "-m", "dltypes", "convert", *arguments]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    print(f"{finished.stdout}{finished.stderr}exit status {finished.returncode}\n")


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    weights = {
        "fc.weight": random.normal(size=(64, 64)).astype(np.float32),
        "norm.running_var": np.float32([2.5, 90000]),
        "steps": np.int64(1200),
    }
    np.savez(folder / "weights.npz", **weights)

    # 90000 does not fit in float16, so the first command writes nothing.
    to_half = ("weights.npz", "half.safetensors", "--dtype", "float16")
    convert(folder, *to_half)
    convert(folder, *to_half, "--keep", "norm.running_var")

    for name, spec in dltypes.signature(folder / "half.safetensors").parameters.items():
        print(f"{name}: {spec}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

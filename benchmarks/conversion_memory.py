"""The peak memory of `dltypes convert`, above that for a tiny model, per byte of weights.

It is summed over all the command's processes, and so needs Linux's /proc.
"""

import subprocess
import tempfile
from pathlib import Path

from processes import DLTYPES, python, seconds_and_peak

LAYERS, WIDTHS = 24, (8, 1536)
WRITE = """
import sys, torch, dltypes
folder, layers, width = sys.argv[1], *map(int, sys.argv[2:])
parts = ((torch.nn.Linear(width, width), torch.nn.LayerNorm(width)) for _ in range(layers))
model = torch.nn.Sequential(*(part for pair in parts for part in pair)).eval()
dims = ({0: torch.export.Dim("n")},)
program = torch.export.export(model, (torch.ones(2, width),), dynamic_shapes=dims)
torch.export.save(program, f"{folder}/m.pt2")
dltypes.convert_model(f"{folder}/m.pt2", f"{folder}/m.onnx", verify=False)
"""
ROUTES = [
    ("m.onnx", "torch"),
    ("m.onnx", "jax"),
    ("m.onnx", "tensorflow"),
    ("m.pt2", "onnx"),
    ("m.pt2", "tensorflow"),
]


def peak(folder: Path, source: str, to: str) -> int:
    command = [DLTYPES, "convert", folder / source, folder / f"to-{to}", "--to", to, "--force"]
    return seconds_and_peak(command)[1]


def main() -> None:
    with tempfile.TemporaryDirectory() as tiny, tempfile.TemporaryDirectory() as large:
        for folder, width in zip((tiny, large), WIDTHS, strict=True):
            subprocess.run(python(WRITE, folder, LAYERS, width), check=True)
        weights = LAYERS * WIDTHS[1] ** 2 * 4
        print(f"{weights >> 20} MiB of weights")
        for route in ROUTES:
            extra = peak(Path(large), *route) - peak(Path(tiny), *route)
            print(f"{route[0]} to {route[1]}: {extra / weights:.1f}x", flush=True)


if __name__ == "__main__":
    main()

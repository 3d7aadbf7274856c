"""What verification adds to the conversion of a live torch module to an ONNX file."""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

import dltypes
from tests.support import published

MODELS = ("MiniLM", "ResNet-18", "DINOv2-small", "SmolLM2")


def timed(model, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = dltypes.convert_model(model, Path(folder, "model.onnx"), **arguments)
        return time.perf_counter() - start, result


def main():
    warnings.simplefilter("ignore")
    timed(torch.nn.Linear(2, 2).eval(), inputs=["float32[n, 2]"])  # Loads the exporter.
    print("| model | unverified | verified | runs | ratio |")
    print("| --- | --- | --- | --- | --- |")
    for name in sys.argv[1:] or MODELS:
        model, arguments = published.live(name)
        bare, _ = timed(model, **arguments, verify=False)
        whole, result = timed(model, **arguments)
        runs = len(result.report.models[0].comparisons)
        print(f"| {name} | {bare:.1f} s | {whole:.1f} s | {runs} | {whole / bare:.2f}x |")


if __name__ == "__main__":
    main()

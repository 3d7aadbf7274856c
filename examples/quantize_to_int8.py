"""Quantize a small convolutional network to int8, with calibration data and an accuracy budget."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

import dltypes


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 3),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Linear(16 * 6 * 6, 64),
    ).eval()
    # For a real model, calibrate on real inputs.
    images = np.random.default_rng(0).normal(size=(64, 3, 8, 8)).astype(np.float32)

    result = dltypes.convert_model(
        model,
        folder / "int8.onnx",
        inputs={"input": "float32[batch, 3, 8, 8]"},
        dtype="int8",
        data={"input": images},
        min_cosine=0.99,
    )
    measured = result.report.models[0].precision
    print(f"size: {measured.bytes_after / measured.bytes_before:.0%} of the float32 model")
    print(f"worst cosine on the held-out samples: {measured.worst_cosine:.4f}")
    print(f"nodes kept in float32: {len(measured.kept)}")
    ops = {node.op_type for node in onnx.load(folder / "int8.onnx").graph.node}
    print("quantized ops:", *sorted(op for op in ops if "uantize" in op or "Integer" in op))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

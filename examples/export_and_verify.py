"""Export a torch module to ONNX with dynamic axes, and verify the file against the module."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import dltypes


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = torch.nn.Embedding(100, 16)
        self.head = torch.nn.Linear(16, 3)

    def forward(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.head(self.tokens(ids).mean(1))}


def main(folder: Path) -> None:
    torch.manual_seed(0)
    path = folder / "classifier.onnx"

    # The names in the spec are the dynamic axes. A mismatch raises ConversionError.
    result = dltypes.convert_model(
        Classifier().eval(), path, inputs={"ids": "int64[batch, seq]"}, require="seq <= 128"
    )
    for name, spec in {**result.signature.inputs, **result.signature.outputs}.items():
        print(f"{name}: {spec}")
    print("verdict:", result.report.models[0].verdict)

    # The file is plain ONNX, and runs without dltypes.
    session = onnxruntime.InferenceSession(path)
    (logits,) = session.run(None, {"ids": np.zeros((5, 40), np.int64)})
    print("ONNX Runtime returns", dltypes.spec_of(logits))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

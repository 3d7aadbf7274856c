"""Export a small model, convert it, check it, and watch a broken export get caught."""

import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

CONTRACT = """\
version = 1
require = ["1 <= batch <= 32", "seq <= 128"]

[inputs]
ids = "int64[batch, seq]"
mask = "int64[batch, seq]"

[outputs]
logits = "float32[batch, 3]"
"""


class Classifier(torch.nn.Module):
    def __init__(self, max_length: int) -> None:
        super().__init__()
        self.tokens = torch.nn.Embedding(1000, 32)
        self.positions = torch.nn.Embedding(max_length, 32)
        self.head = torch.nn.Linear(32, 3)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = torch.tanh(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return {"logits": self.head(pooled)}


def export(path: Path, max_length: int, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    model = Classifier(max_length).to(dtype).eval()
    examples = (torch.randint(0, 1000, (2, 8)), torch.ones(2, 8, dtype=torch.int64))
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("seq", max=max_length)}
    torch.export.save(torch.export.export(model, examples, dynamic_shapes=(dims, dims)), path)


def trace(path: Path) -> None:
    """The TorchScript exporter writes the example's length into torch's own attention layer."""
    layer = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(32, 4, batch_first=True)).eval()
    axes = {name: {0: "batch", 1: "seq"} for name in "xy"}
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(layer, (torch.ones(2, 6, 32),), path, dynamo=False, **names)


def write_files(folder: Path) -> None:
    export(folder / "model.pt2", 128, torch.float32)
    export(folder / "broken.pt2", 64, torch.float16)
    trace(folder / "frozen.onnx")
    torch.save(Classifier(128).state_dict(), folder / "weights.pt")
    rows = np.random.default_rng(0).integers(0, 1000, (64, 16))
    np.savez(folder / "samples.npz", ids=rows, mask=np.ones_like(rows))
    (folder / "contract.toml").write_text(CONTRACT)


def dltypes(folder: Path, arguments: str, expected_exit: int = 0) -> None:
    print(f"\n$ dltypes {arguments}", flush=True)
    command = [sys.executable, "-m", "dltypes", *shlex.split(arguments)]
    status = subprocess.run(command, cwd=folder, check=False).returncode
    if status != expected_exit:
        sys.exit(f"the demo expected exit status {expected_exit}, and got {status}")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Exporting a small text classifier with torch.export, into {folder}.")
    write_files(folder)
    dltypes(folder, "inspect model.pt2")
    dltypes(folder, "convert model.pt2 demo.onnx --input 'ids=int64[batch, seq]' --force")
    print(f"\nIts callers rely on contract.toml:\n\n{CONTRACT}", end="")
    dltypes(folder, "check demo.onnx --against contract.toml")
    print("\nbroken.pt2 is the same model with a shorter position table, in half precision.")
    dltypes(folder, "check broken.pt2 --against contract.toml", expected_exit=1)
    print("\nfrozen.onnx is a transformer layer that was exported with a dynamic length.")
    dltypes(folder, "check frozen.onnx", expected_exit=1)
    print(f"\nThe examples in the README and the docs run in {folder}.")


if __name__ == "__main__":
    main(Path(__file__).parents[1] / "build" / "demo")

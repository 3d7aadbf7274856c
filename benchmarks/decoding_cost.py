"""Time and peak memory of decoding quantized checkpoints, against torch and gguf-py."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import DLTYPES, comparison, measure, python

# Matrices of 16 Mi codes, in shards of 1 GiB or less.
BLOCK_FP8 = """
import json, sys, torch
from pathlib import Path
from safetensors.torch import save_file
(folder := Path(sys.argv[1])).mkdir()
codes, count = (torch.randn(2048, 8192) * 60).to(torch.float8_e4m3fn), int(sys.argv[2]) // 16
shard_of = {}
for first in range(0, count, 64):
    tensors = {}
    for i in range(first, min(first + 64, count)):
        tensors[f"{i}.weight"] = codes.view(torch.uint8).roll(i).view(codes.dtype)
        tensors[f"{i}.weight_scale_inv"] = (torch.rand(16, 64) + 1) / 4000
    save_file(tensors, folder / (name := f"model-{first}.safetensors"))
    shard_of |= dict.fromkeys(tensors, name)
(folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
(folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
"""
TORCH = """
import sys, torch
from pathlib import Path
from safetensors.torch import load_file, save_file
(target := Path(sys.argv[2])).mkdir()
for file in Path(sys.argv[1]).glob("*.safetensors"):
    stored, plain = load_file(file), {}
    for name in (name for name in stored if name.endswith("weight")):
        scales = stored[f"{name}_scale_inv"]
        blocks = stored[name].float().reshape(len(scales), 128, -1, 128)
        plain[name] = (blocks * scales[:, None, :, None]).reshape(stored[name].shape).bfloat16()
    save_file(plain, target / file.name)
"""
Q4_K = """
import sys, gguf, numpy as np
blocks = np.random.default_rng(0).integers(0, 256, (2048, 32, 144), np.uint8)
blocks[..., :4] = np.array([1e-4, 1e-3], np.float16).view(np.uint8)
writer = gguf.GGUFWriter(sys.argv[1], "llama")
for i in range(32):
    writer.add_tensor(str(i), blocks.reshape(2048, -1), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
"""
GGUF_PY = """
import sys, gguf
from safetensors.numpy import save_file
stored = gguf.GGUFReader(sys.argv[1]).tensors
save_file({x.name: gguf.quants.dequantize(x.data, x.tensor_type) for x in stored}, sys.argv[2])
"""


def main() -> None:
    runs = int(sys.argv[1]) if sys.argv[1:] else 3
    print("| checkpoint | to | `dltypes convert` | peer | speed | memory |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        folder, file = Path(scratch) / "out", Path(scratch) / "out.safetensors"

        def reset() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            file.unlink(missing_ok=True)
            os.sync()

        subprocess.run(python(Q4_K, source := Path(scratch) / "in.gguf"), check=True)
        ours = [DLTYPES, "convert", str(source), str(file), "--dtype", "float32"]
        costs = measure([ours, python(GGUF_PY, source, file)], runs, reset)
        print(f"| Q4_K, 512 Mi weights | float32 | {comparison(*costs)} |", flush=True)
        for mebibytes in (416, 4096):
            source = Path(scratch) / str(mebibytes)
            subprocess.run(python(BLOCK_FP8, source, mebibytes), check=True)
            ours = [DLTYPES, "convert", str(source), str(folder), "--dtype", "bfloat16"]
            costs = measure([ours, python(TORCH, source, folder)], runs, reset)
            print(f"| block FP8, {mebibytes:,} MiB | bfloat16 | {comparison(*costs)} |", flush=True)


if __name__ == "__main__":
    main()

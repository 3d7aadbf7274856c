"""SmolLM2 with a KV cache, by `dltypes convert` and by transformers' own exporter, which neither
proves nor verifies. Memory is what a conversion needs above that for a tiny model."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download
from processes import DLTYPES, python, seconds_and_peak

MODEL, PAST, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128, 200
TINY = """
import sys, transformers
sizes = dict(num_hidden_layers=1, hidden_size=72, intermediate_size=8, vocab_size=128, head_dim=8)
config = transformers.AutoConfig.from_pretrained(sys.argv[1], **sizes)
transformers.AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[2])
"""
BARE = """
import sys, torch, transformers
from transformers.exporters import OnnxConfig, OnnxExporter

class WithCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.config = model, model.config

    def forward(self, input_ids, attention_mask, position_ids, past_key_values):
        cache = transformers.DynamicCache([(p["key"], p["value"]) for p in past_key_values])
        logits = self.model(input_ids, attention_mask, position_ids, cache=cache).logits
        present = [{"key": layer.keys, "value": layer.values} for layer in cache.layers]
        return {"logits": logits, "present": present}

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
config, free, sides = model.config, torch.export.Dim.DYNAMIC, ("key", "value")
lengths = {"input_ids": 3, "attention_mask": 7, "position_ids": 3}
inputs = {name: torch.ones(2, length, dtype=torch.int64) for name, length in lengths.items()}
shapes = {name: {0: free, 1: free} for name in inputs}
shape, layers = (2, config.num_key_value_heads, 4, config.head_dim), range(config.num_hidden_layers)
inputs["past_key_values"] = [{side: torch.randn(shape) for side in sides} for _ in layers]
shapes["past_key_values"] = [{side: {0: free, 2: free} for side in sides} for _ in layers]
exported = OnnxExporter().export(WithCache(model).eval(), inputs, OnnxConfig(dynamic_shapes=shapes))
OnnxExporter.save_program(exported.program, sys.argv[2])
"""


def step_seconds(files: list[Path]) -> list[float]:
    """The median of each, taken in turns, for one new token after a past of 128."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(file, options) for file in files]
    feeds = {"input_ids": [[5]], "attention_mask": [[1] * (PAST + 1)], "position_ids": [[PAST]]}
    feeds = {name: np.array(values) for name, values in feeds.items()}
    for port in sessions[0].get_inputs()[len(feeds) :]:
        feeds[port.name] = np.zeros((1, port.shape[1], PAST, port.shape[3]), np.float32)
    times: list[list[float]] = [[] for _ in files]
    for _ in range(STEPS):
        for session, own in zip(sessions, times, strict=True):
            began = time.perf_counter()
            session.run(None, feeds)
            own.append(time.perf_counter() - began)
    return list(map(statistics.median, times))


def main() -> None:
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    with tempfile.TemporaryDirectory() as name:
        tiny, ours, bare = (Path(name) / file for file in ("tiny", "ours.onnx", "bare.onnx"))
        subprocess.run(python(TINY, source, tiny), check=True)
        commands = {
            "dltypes": lambda model: [DLTYPES, "convert", model, ours, "--force"],
            "transformers' exporter": lambda model: python(BARE, model, bare),
        }
        rows = {}
        for title, command in commands.items():
            _, base = seconds_and_peak(command(tiny))
            seconds, peak = seconds_and_peak(command(source))
            rows[title] = seconds, peak - base, peak
        weights, steps = ours.stat().st_size, step_seconds([ours, bare])
    print(f"{weights >> 20} MiB of float32 weights\n")
    print("| exporter | time | memory, in weights | peak | decoding step |\n|" + " --- |" * 5)
    for (title, (seconds, extra, peak)), step in zip(rows.items(), steps, strict=True):
        memory = f"{extra / weights:.1f}x | {peak >> 20:,} MiB"
        print(f"| {title} | {seconds:.0f} s | {memory} | {step * 1000:.1f} ms |")
    (own, *_), (peers, *_) = rows.values()
    print(f"\ntime {own / peers:.2f}x, decoding step {steps[0] / steps[1]:.2f}x")


if __name__ == "__main__":
    main()

"""How fast converted models run, against the original in torch and against ONNX Runtime."""

import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import tensorflow as tf
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, ResNetConfig, ResNetModel

import dltypes

ROUNDS = 15


def minilm(folder):
    ids = np.random.default_rng(0).integers(1000, 20000, (8, 128))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    original = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    original.pooler = None
    return original, hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs


def resnet18(folder):
    config = ResNetConfig(hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic")
    original, path = ResNetModel(config).eval(), folder / "resnet18.onnx"
    dltypes.convert_model(original, path, inputs={"pixel_values": "float32[batch, 3, 224, 224]"})
    images = np.random.default_rng(0).standard_normal((4, 3, 224, 224), np.float32)
    return original, path, {"pixel_values": images}


def runners(original, path, inputs):
    in_torch, in_jax, in_tensorflow = (
        dltypes.convert_model(path, to=to) for to in ("torch", "jax", "tensorflow")
    )
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    jitted, constants = jax.jit(in_jax.model), list(map(tf.constant, inputs.values()))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    return {
        "original": lambda: original(**tensors),
        "torch": lambda: in_torch.model(*tensors.values()),
        "ONNX Runtime": lambda: session.run(None, inputs),
        "JAX": lambda: jax.block_until_ready(jitted(*inputs.values(), params=in_jax.params)),
        "TensorFlow": lambda: in_tensorflow.model(*constants),
    }


def fastest(calls):
    """They take turns, so that a busy moment slows them all."""
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: min(each) for name, each in times.items()}


def main():
    warnings.simplefilter("ignore")
    for build in (minilm, resnet18):
        with tempfile.TemporaryDirectory() as folder:
            calls = runners(*build(Path(folder)))
            with torch.inference_mode():
                times = fastest(calls)
        print(build.__name__)
        for name, seconds in times.items():
            peer = "original" if name in ("original", "torch") else "ONNX Runtime"
            print(f"  {name:13} {seconds * 1e3:6.1f} ms  {seconds / times[peer]:.2f} of {peer}")


if __name__ == "__main__":
    main()

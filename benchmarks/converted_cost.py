"""How fast converted models run, against the same model written in each framework."""

import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import native_models
import numpy as np
import tensorflow as tf
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, ResNetConfig, ResNetModel

import dltypes

ROUNDS = 25


class Case(NamedTuple):
    original: torch.nn.Module
    native: Callable
    path: Path
    inputs: dict

    @property
    def native_inputs(self):
        """Images have their channels last."""
        return {
            k: np.moveaxis(x, 1, -1).copy() if x.ndim == 4 else x for k, x in self.inputs.items()
        }


def minilm(folder):
    ids = np.random.default_rng(0).integers(1000, 20000, (8, 128))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    original = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    original.pooler = None
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return Case(original, native_models.bert, path, inputs)


def resnet18(folder):
    config = ResNetConfig(hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic")
    original, path = ResNetModel(config).eval(), folder / "resnet18.onnx"
    for layer in original.modules():  # As they start, these would leave the convolutions no bias.
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
    dltypes.convert_model(original, path, inputs={"pixel_values": "float32[batch, 3, 224, 224]"})
    images = np.random.default_rng(0).standard_normal((4, 3, 224, 224), np.float32)
    return Case(original, native_models.resnet, path, {"pixel_values": images})


def by_torch(case, folder):
    model = dltypes.convert_model(case.path, to="torch", verify=False).model
    tensors = {name: torch.from_numpy(array) for name, array in case.inputs.items()}
    return lambda: case.original(**tensors).to_tuple(), lambda: model(*tensors.values())


def by_jax(case, folder):
    result = dltypes.convert_model(case.path, to="jax", verify=False)
    converted, native = jax.jit(result.model), jax.jit(partial(case.native, native_models.Jax()))
    weights = jax.device_put(native_models.weights_of(case.original))
    given, own = jax.device_put((list(case.inputs.values()), list(case.native_inputs.values())))
    return (
        lambda: jax.block_until_ready(native(weights, *own)),
        lambda: jax.block_until_ready(converted(*given, params=result.params)),
    )


def in_tensorflow(case):
    """It has the dynamic dims that the converted model has: the batch, and a text's length."""
    module = tf.Module()
    module.weights = {k: tf.Variable(x) for k, x in native_models.weights_of(case.original).items()}
    specs = [
        tf.TensorSpec([None, None] if x.ndim == 2 else [None, *x.shape[1:]], x.dtype, name)
        for name, x in case.native_inputs.items()
    ]

    def model(*inputs):
        return case.native(native_models.TensorFlow(), module.weights, *inputs)

    return module, tf.function(model, specs, autograph=False).get_concrete_function()


def by_tensorflow(case, folder):
    converted = dltypes.convert_model(case.path, to="tensorflow", verify=False).model
    _, native = in_tensorflow(case)
    given, own = ([*map(tf.constant, xs.values())] for xs in (case.inputs, case.native_inputs))
    return lambda: native(*own), lambda: converted(*given)


def by_tflite(case, folder):
    def runner(content, inputs):
        interpreter = tf.lite.Interpreter(model_content=content, num_threads=os.cpu_count())
        run = interpreter.get_signature_runner()
        return lambda: sorted(run(**inputs).values(), key=np.size, reverse=True)

    dltypes.convert_model(case.path, path := folder / "model.tflite", verify=False)
    module, native = in_tensorflow(case)
    content = tf.lite.TFLiteConverter.from_concrete_functions([native], module).convert()
    return runner(content, case.native_inputs), runner(path.read_bytes(), case.inputs)


def require_equal(native, converted):
    for own, theirs in zip(converted, native, strict=True):
        own, theirs = np.asarray(own), np.asarray(theirs)
        if own.shape != theirs.shape:
            theirs = np.moveaxis(theirs, -1, 1)
        np.testing.assert_allclose(own, theirs, rtol=1e-3, atol=1e-3)


def timed(calls):
    """They take turns, so that a busy moment slows both."""
    times = np.empty((ROUNDS, len(calls)))
    for row in times:
        for place, call in enumerate(calls):
            start = time.perf_counter()
            call()
            row[place] = time.perf_counter() - start
    return times * 1e3


def main():
    warnings.simplefilter("ignore")
    print(
        "| model | framework | native | converted | ratio | median ratio |\n" + "| --- " * 6 + "|"
    )
    targets = {"torch": by_torch, "JAX": by_jax, "TensorFlow": by_tensorflow, "TFLite": by_tflite}
    for title, build in {"MiniLM": minilm, "ResNet-18": resnet18}.items():
        with tempfile.TemporaryDirectory() as folder:
            case = build(Path(folder))
            for framework, pair in targets.items():
                calls = pair(case, Path(folder))
                with torch.inference_mode():
                    require_equal(*(call() for call in calls))
                    times = timed(calls)
                (native, converted), ratios = times.min(0), times[:, 1] / times[:, 0]
                cells = f"{native:.0f} ms | {converted:.0f} ms | {converted / native:.2f}x"
                print(f"| {title} | {framework} | {cells} | {np.median(ratios):.2f}x |", flush=True)


if __name__ == "__main__":
    main()

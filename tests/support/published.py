"""Published models and real sentences, for tests and benchmarks."""

import itertools
import random
import re
from pydoc_data.topics import topics

import numpy as np
import torch
from huggingface_hub import hf_hub_download

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google/flan-t5-small"


def sentences():
    """From Python's own manual, in a fixed order."""
    text = " ".join(" ".join(topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][a-zA-Z ,'-]{30,200}\.", text)
    distinct = sorted(set(found))
    random.Random(0).shuffle(distinct)
    return distinct


def tokens(name, texts):
    from transformers import AutoTokenizer

    return dict(AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="np"))


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def piper():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return hf_hub_download("rhasspy/piper-voices", voice)


class _Encoder(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids, attention_mask).last_hidden_state


def write_t5_encoder(path):
    from transformers import T5EncoderModel

    model = _Encoder(T5EncoderModel.from_pretrained(T5, attn_implementation="eager")).eval()
    inputs = {name: torch.ones(2, 5, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    return _export(model, inputs, {0: "batch", 1: "seq"}, path)


def write_resnet18(path):
    return _export(resnet18(), {"pixel_values": torch.ones(2, 3, 224, 224)}, {0: "batch"}, path)


def resnet18():
    """transformers' ResNet, with the weights that timm published."""
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    net = ResNetForImageClassification(ResNetConfig(**sizes, num_labels=1000))
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    net.load_state_dict({_resnet_key(key): value for key, value in weights.items()})
    return net.eval()


def _resnet_key(key):
    for old, new in (
        (r"^fc", "classifier.1"),
        (r"^conv1", "resnet.embedder.embedder.convolution"),
        (r"^bn1", "resnet.embedder.embedder.normalization"),
        (r"^layer(\d)", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers"),
        (r"conv(\d)", lambda m: f"layer.{int(m[1]) - 1}.convolution"),
        (r"bn(\d)", lambda m: f"layer.{int(m[1]) - 1}.normalization"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
    ):
        key = re.sub(old, new, key)
    return key


def _export(model, inputs, axes, path):
    torch.onnx.export(
        model,
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        dynamic_axes=dict.fromkeys([*inputs, "output"], axes),
        opset_version=17,
        dynamo=False,
    )
    return path


def images(count, seed, size=224):
    """Noise with the falling spectrum of photographs."""
    noise = np.random.default_rng(seed).standard_normal((count, 3, size, size))
    noise += 2 * noise[:, :1]
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(size), np.fft.fftfreq(size)))
    shaped = np.fft.irfft2(np.fft.rfft2(noise) / np.maximum(frequency, 1 / size))
    return (shaped / shaped.std((1, 2, 3), keepdims=True)).astype(np.float32)


class _Step(torch.nn.Module):
    """A decoder that takes and returns its cache as tensors."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, input_ids, attention_mask, past):
        from transformers import DynamicCache

        cache = DynamicCache([(layer["key"], layer["value"]) for layer in past])
        logits = self.net(input_ids, attention_mask=attention_mask, past_key_values=cache).logits
        present = [{"key": layer.keys, "value": layer.values} for layer in cache.layers]
        return {"logits": logits, "present": present}


def live(name):
    """A module, and the arguments that `convert_model` needs for it."""
    from transformers import AutoModel, AutoModelForCausalLM

    pictures = {"inputs": {"pixel_values": "float32[batch, 3, h, w]"}}
    if name == "MiniLM":
        inputs = dict.fromkeys(("input_ids", "attention_mask"), "int64[batch, seq]")
        return _Encoder(AutoModel.from_pretrained(MINILM)).eval(), {"inputs": inputs}
    if name == "ResNet-18":
        return resnet18(), pictures
    if name == "DINOv2-small":
        return AutoModel.from_pretrained("facebook/dinov2-small"), pictures
    net = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    config, inputs = net.config, {"input_ids": "int64[batch, seq]"}
    inputs["attention_mask"] = "int64[batch, past + seq]"
    for layer, part in itertools.product(range(config.num_hidden_layers), ("key", "value")):
        dims = f"batch, {config.num_key_value_heads}, past, {config.head_dim}"
        inputs[f"past.{layer}.{part}"] = f"float32[{dims}]"
    return _Step(net).eval(), {"inputs": inputs, "require": ["past >= 0"]}


def call(model, feeds):
    """One of those modules on flat feeds, with a cache's tensors put back into its layers."""
    arguments, layers = {}, {}
    for name, array in feeds.items():
        if name.startswith("past."):
            _, layer, part = name.split(".")
            layers.setdefault(layer, {})[part] = torch.from_numpy(array)
        else:
            arguments[name] = torch.from_numpy(array)
    return model(**arguments, **({"past": list(layers.values())} if layers else {}))

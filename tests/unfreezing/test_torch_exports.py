"""Real exports at fixed sizes, held to the module at sizes that the exporter never saw."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import dltypes
from tests.support import published

pytestmark = pytest.mark.full
EXPORTS = [(batch, dynamo) for batch in (1, 4) for dynamo in (False, True)]
TOKENS, FEATURES, PICTURES = (
    "int64[batch, seq]",
    "float32[batch, seq, 16]",
    "float32[batch, 3, h, w]",
)


class Calling(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def causal(layer, x):
    return layer(x, src_mask=torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1))


def unet(down, up, x):
    small = down(nn.functional.max_pool2d(x, 2))
    large = nn.functional.interpolate(small, size=x.shape[2:], mode="bilinear")
    return up(torch.cat([x, large], 1)).flatten(2).transpose(1, 2)


def decode(net, ids):
    mask = torch.cat([ids[:, :1] > 0, ids[:, 1:] > 10], 1).long()
    return net(ids, attention_mask=mask, use_cache=False).last_hidden_state


def gpt2():
    from transformers import GPT2Config, GPT2Model

    net = GPT2Model(GPT2Config(n_layer=1, n_head=4, n_embd=16, vocab_size=50, n_positions=1024))
    return Calling(decode, net)


def llama():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 50, "num_hidden_layers": 1}
    net = LlamaModel(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))
    return Calling(decode, net)


SMALL = {
    "encoder": (
        lambda: Calling(causal, nn.TransformerEncoderLayer(16, 4, 8, batch_first=True)),
        FEATURES,
    ),
    "lstm": (
        lambda: Calling(lambda net, x: net(x)[0][:, -1], nn.LSTM(16, 4, batch_first=True)),
        FEATURES,
    ),
    "unet": (
        lambda: Calling(
            unet,
            nn.Conv2d(3, 4, 3, padding=1),
            nn.Sequential(nn.Conv2d(7, 4, 1), nn.GroupNorm(2, 4)),
        ),
        PICTURES,
    ),
    "gpt2": (gpt2, TOKENS),
    # One exporter folds its rotary table, which then limits the length.
    "llama": (llama, "int64[batch, 4]"),
}


def example(spec, batch, length):
    if spec.startswith("int64"):
        return torch.randint(2, 50, (batch, length if "seq" in spec else 4))
    return torch.randn(
        (batch, length, 16) if spec == FEATURES else (batch, 3, length, 3 * length - 8)
    )


def unfrozen(net, inputs, specs, dynamo, folder):
    source, names = folder / "frozen.onnx", list(specs)
    torch.onnx.export(net, inputs, source, input_names=names, dynamo=dynamo, verbose=False)
    result = dltypes.convert_model(source, to="onnx", inputs=specs, unfreeze=True)
    session = onnxruntime.InferenceSession(result.model.SerializeToString())

    def hold_to_torch(*inputs):
        (found,) = session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})
        with torch.no_grad():
            np.testing.assert_allclose(found, net(*inputs).numpy(), atol=1e-4, rtol=1e-4)

    return result, hold_to_torch


@pytest.mark.parametrize(("batch", "dynamo"), EXPORTS)
@pytest.mark.parametrize("name", SMALL)
def test_small_models_whose_batch_length_and_heads_are_alike(name, batch, dynamo, tmp_path):
    torch.manual_seed(0)
    make, spec = SMALL[name]
    _, hold_to_torch = unfrozen(
        make().eval(), (example(spec, batch, 4),), {"x": spec}, dynamo, tmp_path
    )
    hold_to_torch(example(spec, 7, 10))


def sentences(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return torch.randint(1000, 20000, (batch, length)), mask.long()


@pytest.mark.parametrize(("batch", "dynamo"), EXPORTS)
def test_minilm_is_freed_up_to_its_table(batch, dynamo, tmp_path):
    torch.manual_seed(0)
    net, options = published.live("MiniLM")
    result, hold_to_torch = unfrozen(net, sentences(batch, 12), options["inputs"], dynamo, tmp_path)
    assert result.report.models[0].constraints == ("seq <= 512",)
    for sizes in ((7, 12), (7, 1), (7, 33), (2, 512)):
        hold_to_torch(*sentences(*sizes))


@pytest.mark.parametrize(("batch", "dynamo"), EXPORTS)
@pytest.mark.parametrize(("name", "side"), [("ResNet-18", 160), ("ViT", 224)])
def test_published_vision_models(name, side, batch, dynamo, tmp_path):
    from transformers import ViTForImageClassification

    if name == "ViT":
        net = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    else:
        net = published.resnet18()
    specs = {"x": "float32[batch, 3, 224, 224]" if name == "ViT" else PICTURES}
    inputs, net = (
        (torch.from_numpy(published.images(batch, 0)),),
        Calling(lambda net, x: net(x).logits, net),
    )
    _, hold_to_torch = unfrozen(net.eval(), inputs, specs, dynamo, tmp_path)
    hold_to_torch(torch.from_numpy(published.images(7, 1, side)))

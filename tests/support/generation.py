"""Run converted Hugging Face models in ONNX Runtime as their users do, beside the model itself."""

import numpy as np
import onnxruntime
import torch

import dltypes

DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": np.bool_}


class Graph:
    def __init__(self, path):
        self.path = path
        self.session = onnxruntime.InferenceSession(path)
        self.inputs = {port.name: port for port in self.session.get_inputs()}
        self.outputs = [port.name for port in self.session.get_outputs()]

    def __call__(self, feeds):
        own = {
            name: np.asarray(feeds[name], DTYPES[port.type]) for name, port in self.inputs.items()
        }
        return dict(zip(self.outputs, self.session.run(None, own), strict=True))

    def empty_cache(self, batch):
        return {
            name: np.zeros((batch, port.shape[1], 0, port.shape[3]))
            for name, port in self.inputs.items()
            if name.startswith("past_key_values")
        }


def greedy(decoder, tokens, count, mask=None, **constant):
    """The new tokens, and the logits that chose them."""
    tokens = np.asarray(tokens)
    mask = np.ones_like(tokens) if mask is None else np.asarray(mask)
    cache, new, chosen, logits = decoder.empty_cache(len(tokens)), tokens, [], []
    for step in range(count):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -new.shape[1] :]
        feeds = {"input_ids": new, "attention_mask": mask, "position_ids": positions}
        outputs = decoder(feeds | cache | constant | {"use_cache_branch": [step > 0]})
        logits.append(outputs["logits"][:, -1])
        chosen.append(logits[-1].argmax(-1))
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        tokens, mask = np.c_[tokens, chosen[-1]], np.c_[mask, np.ones(len(mask), int)]
        new = tokens[:, -1:] if cache else tokens
    return np.stack(chosen, 1), np.stack(logits, 1)


def greedy_from(folder, inputs, start, count):
    """For an encoder-decoder. `start` has the first tokens of each row."""
    states = Graph(folder / "encoder_model.onnx")(inputs)["last_hidden_state"]
    constant = {"encoder_hidden_states": states}
    if "attention_mask" in inputs:
        constant["encoder_attention_mask"] = inputs["attention_mask"]
    return greedy(Graph(folder / "decoder_model_merged.onnx"), start, count, **constant)


def random_inputs(graph, vocabulary=30, seed=1):
    """At sizes within the file's limits that its conversion has most likely not tried."""
    from dltypes.core.signature import input_domain
    from dltypes.core.sizes import nearest_sizes
    from dltypes.core.spec import with_symbols

    signature, random = dltypes.signature(graph.path), np.random.default_rng(seed)
    wanted = {"batch": 2, "seq": 14, "past": 0, "samples": 3001, "frames": 90, "height": 96}
    wanted = {name: wanted.get(name, 128) for name in signature.symbols}
    sizes, feeds = nearest_sizes(wanted, input_domain(signature)), {}
    for name, spec in signature.inputs.items():
        shape = with_symbols(spec, sizes).sizes
        if spec.dtype.kind == "floating":
            feeds[name] = random.standard_normal(shape, np.float32)
        elif name == "input_ids":
            feeds[name] = random.integers(5, vocabulary, shape)
        else:
            feeds[name] = np.full(shape, int("mask" in name))
    return feeds


def tensors(feeds):
    return {name: torch.from_numpy(np.asarray(array)) for name, array in feeds.items()}


@torch.no_grad()
def worst_error(model, folder, steps=6):
    """Between the model and its files, as a share of each output's largest value.

    A decoder's steps on its cache are held to the model's own run over the whole sequence.
    """
    if (folder / "encoder_model.onnx").exists():
        inputs = random_inputs(Graph(folder / "encoder_model.onnx"))
        start = np.full((2, 1), 7)
        chosen, logits = greedy_from(folder, inputs, start, steps)
        whole = np.c_[start, chosen[:, :-1]]
        pairs = [(logits, model(**tensors(inputs | {"decoder_input_ids": whole})).logits)]
    elif (graph := Graph(folder / "model.onnx")).empty_cache(1):
        prompt = random_inputs(graph)["input_ids"]
        chosen, logits = greedy(graph, prompt, steps)
        whole = np.c_[prompt, chosen[:, :-1]]
        feeds = {"input_ids": whole, "attention_mask": np.ones_like(whole)}
        feeds["position_ids"] = feeds["attention_mask"].cumsum(1) - 1
        feeds = tensors({name: feeds[name] for name in feeds if name in graph.inputs})
        pairs = [(logits, model(**feeds).logits[:, -steps:])]
    else:
        inputs = random_inputs(graph)
        is_pair = model.config.is_encoder_decoder and "last_hidden_state" in graph.outputs
        expected = (model.get_encoder() if is_pair else model)(**tensors(inputs))
        pairs = [(actual, expected[name]) for name, actual in graph(inputs).items()]
    return max(float(np.abs(a - b.numpy()).max() / b.abs().max()) for a, b in pairs)

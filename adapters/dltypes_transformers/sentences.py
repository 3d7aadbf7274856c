"""The modules with which sentence-transformers makes one embedding of a text's tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from dltypes.errors import FileError, UsageError
from dltypes.formats import reading
from dltypes.formats.blob import beside
from dltypes_transformers.loading import read_json

Features = dict[str, torch.Tensor]
EMBEDDING, TOKENS = "sentence_embedding", "token_embeddings"
_PLAIN_ENCODER = "pass --task feature-extraction, and pool its last_hidden_state yourself"


def _weighted_sum(tokens: torch.Tensor, weights: torch.Tensor, power: float = 1) -> torch.Tensor:
    weights = weights.to(tokens.dtype)[..., None]
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _counts(mask: torch.Tensor) -> torch.Tensor:
    """For each token, the number of real ones up to it. Padding has 0."""
    return mask.cumsum(1) * mask


# In the order in which several modes are joined, each with its older flag.
_MODES: dict[str, tuple[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]] = {
    "cls": ("cls_token", lambda x, mask: _weighted_sum(x, _counts(mask) == 1)),
    "max": ("max_tokens", lambda x, mask: x.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", _weighted_sum),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, mask: _weighted_sum(x, mask, 0.5)),
    "weightedmean": ("weightedmean_tokens", lambda x, mask: _weighted_sum(x, _counts(mask))),
    "lasttoken": (
        "lasttoken",
        lambda x, mask: _weighted_sum(x, mask * (_counts(mask) == mask.sum(1, keepdim=True))),
    ),
}


class Pooling(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, config: Mapping[str, Any], folder: Path) -> None:
        super().__init__()
        flagged = [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        self.pools = [_MODES[mode][1] for mode in ([modes] if isinstance(modes, str) else modes)]

    def forward(self, features: Features) -> Features:
        pooled = [pool(features[TOKENS], features["attention_mask"]) for pool in self.pools]
        return features | {EMBEDDING: torch.cat(pooled, -1)}


class Normalize(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, config: Mapping[str, Any], folder: Path) -> None:
        super().__init__()
        self.reads = config.get("module_input_name") or EMBEDDING
        self.writes = config.get("module_output_name") or self.reads

    def forward(self, features: Features) -> Features:
        return features | {self.writes: self.compute(features[self.reads])}

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(x, dim=-1)


class Dense(Normalize):
    def __init__(self, config: Mapping[str, Any], folder: Path) -> None:
        super().__init__(config, folder)
        sizes = config["in_features"], config["out_features"]
        self.linear = torch.nn.Linear(*sizes, bias=config.get("bias", True))
        named = config.get("activation_function", "torch.nn.Tanh")
        # Only torch's own layers, since a config must not be able to import anything.
        layer = getattr(torch.nn, named.rpartition(".")[2], None)
        if not named.startswith("torch.nn.") or not isinstance(layer, type):
            raise UsageError(f"its activation `{named}` is not torch's own", _PLAIN_ENCODER)
        self.activation, self.residual = layer(), None
        if config.get("use_residual"):
            is_square = sizes[0] == sizes[1]
            self.residual = torch.nn.Identity() if is_square else torch.nn.Linear(*sizes, False)
        file = folder / "model.safetensors"
        try:
            self.load_state_dict(
                load_file(file)
                if file.is_file()
                else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
            )
        except Exception as error:
            raise FileError("its weights cannot be loaded", "download them again") from error

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        result = self.activation(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class Truncate(torch.nn.Module):  # type: ignore[misc]
    """The first values of a Matryoshka embedding."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, features: Features) -> Features:
        return features | {EMBEDDING: features[EMBEDDING][..., : self.size]}


_MODULES: dict[str, Any] = {"Pooling": Pooling, "Dense": Dense, "Normalize": Normalize}


def load_modules(folder: Path) -> list[torch.nn.Module]:
    """Those that follow the transformer. There are none in a folder that has no `modules.json`."""
    if not (file := folder / "modules.json").is_file():
        return []
    modules = []
    with reading(file):
        entries = [(entry["type"], entry["path"]) for entry in read_json(file)[1:]]
    for name, path in entries:
        kind = _MODULES.get(name.rpartition(".")[2])
        if kind is None or not name.startswith("sentence_transformers."):
            hint = "pass the live SentenceTransformer to convert_model, or " + _PLAIN_ENCODER
            raise UsageError(f"dltypes does not know its module `{name}`", hint)
        place = beside(folder, path)
        config = read_json(file) if (file := place / "config.json").is_file() else {}
        with reading(place):
            modules.append(kind(config, place).eval())
    if modules and (file := folder / "config_sentence_transformers.json").is_file():
        with reading(file):
            if size := read_json(file).get("truncate_dim"):
                modules.append(Truncate(int(size)))
    return modules

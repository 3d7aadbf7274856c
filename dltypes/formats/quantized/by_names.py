"""Find a checkpoint's quantized weights, which mean nothing apart from their scales.

The schemes cannot be told apart by their names, but each names a scale after its weight or puts it
in the same module. A parameter that is merely called `scale` has no such weight beside it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from dltypes.formats.checkpoint import Weight

# None stands for a tensor in another shard, of which only the name is known.
Tensors: TypeAlias = Mapping[str, Weight | None]

# What follows a weight's name, as in `weight_scale_inv`, `weight.absmax` and `weight._scale`.
_AFTER_WEIGHT = re.compile(
    r"[._/]_?(global_scale|scale[sr]?(_inv|_inverse|_2|_ue8m0)?|zero_points?|zeros|zp|shift"
    r"|(nested_)?(absmax|quant_map)|quant_state\.\w+|g_idx)$"
)
# What the tensor with the codes may add to the weight's name.
_CODES_SUFFIXES = ("", "_packed", "_blocks", ".blocks", "._data", "_qdata", "_quantized", "_q")
_WEIGHT = re.compile(r"_?(weight|kernel)")
# Within a module: the codes, and what it takes to decode them or to feed them.
_CODES = re.compile(r"weight|kernel|embedding|^(w|w_q|codes|qvalue|int_data)$", re.IGNORECASE)
_COMPANION = re.compile(
    r"(?<!logit_)(?<!layer_)scale|zero|a(bs)?max|^(biases|scb|g_idx|codebooks|comfy_quant)$",
    re.IGNORECASE,
)
_SCALES_TREE = re.compile(r"(weight_)?scales")
# ComfyUI reads the weights' dtype from that of this empty tensor.
_MARKER = "scaled_fp8"


def quantized_weights(tensors: Tensors) -> dict[str, list[str]]:
    """For each quantized weight, its scales, zero points and the like."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for search in (_named_after, _in_one_module, _in_parallel_trees):
        for weight, scale in search(tensors):
            found[weight][scale] = None
    if markers := [name for name in tensors if name.endswith(_MARKER)]:
        for scales in found.values():
            scales |= dict.fromkeys(markers)
    return {weight: list(scales) for weight, scales in found.items()}


def _named_after(tensors: Tensors) -> Iterator[tuple[str, str]]:
    for name in tensors:
        if suffix := _AFTER_WEIGHT.search(name):
            stem = name[: suffix.start()]
            # bitsandbytes may store its codes as bfloat16, so this name is proof in any dtype.
            is_weight = _WEIGHT.fullmatch(_split(stem)[1]) is not None
            for codes in (stem + ending for ending in _CODES_SUFFIXES):
                if codes in tensors and (is_weight or _may_scale(tensors[name], tensors[codes])):
                    yield codes, name


def _in_one_module(tensors: Tensors) -> Iterator[tuple[str, str]]:
    weights, companions = defaultdict(list), []
    for name, tensor in tensors.items():
        module, leaf = _split(name)
        if _COMPANION.search(leaf):
            companions.append((module, name))
        elif _CODES.search(leaf) and (tensor is None or len(tensor.shape) > 1):
            weights[module].append(name)
    for module, name in companions:
        for weight in weights[module]:
            if _may_scale(tensors[name], tensors[weight]):
                yield weight, name


def _in_parallel_trees(tensors: Tensors) -> Iterator[tuple[str, str]]:
    """As in `{"weights": {...}, "scales": {...}}`."""
    branches: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name in tensors:
        root, _, rest = name.partition(".")
        if rest:
            branches[rest].append((root, name))
    for branch in branches.values():
        for scale in (name for root, name in branch if _SCALES_TREE.fullmatch(root)):
            for _, weight in branch:
                if weight != scale and _may_scale(tensors[scale], tensors[weight]):
                    yield weight, scale


def _may_scale(scale: Weight | None, codes: Weight | None) -> bool:
    if codes is None:
        return True
    bits = codes.dtype.bits or 0
    if codes.dtype.kind == "integer":
        return bits <= 32
    # In a model that was merely cast to float8, a parameter called `scale` is float8 too.
    is_cast_alike = scale is not None and scale.dtype is codes.dtype
    return codes.dtype.kind == "floating" and bits <= 8 and not is_cast_alike


def _split(name: str) -> tuple[str, str]:
    """The module, and the name within it."""
    start = max(name.rfind("."), name.rfind("/")) + 1
    return name[:start], name[start:]

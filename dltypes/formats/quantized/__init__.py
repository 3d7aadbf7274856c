"""Which of a checkpoint's tensors are quantized, and in which scheme.

The scheme comes from the config or the metadata, since two libraries may use the same names for
other layouts. Only a few small tensors that hold settings or a shape are read.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dltypes.core.finding import Finding
from dltypes.errors import FileError, excerpt, listing
from dltypes.formats import MALFORMED
from dltypes.formats.blob import parse_json
from dltypes.formats.checkpoint import Checkpoint, Weight
from dltypes.formats.quantized import floats, words
from dltypes.formats.quantized.by_names import quantized_weights
from dltypes.formats.quantized.compressed_tensors import compressed_tensors
from dltypes.formats.quantized.config import CONFIG, Config, quantization_of
from dltypes.formats.quantized.packed import Misfit, Packed, checked
from dltypes.formats.quantized.tensors import Found, Settings, Tensors, UnknownScheme

if TYPE_CHECKING:
    from dltypes.formats.gguf import Blocks

COMFY_METADATA = "_quantization_metadata"

_METHODS: dict[str, Callable[[Tensors, Settings], Found]] = {
    "awq": words.awq,
    "bitsandbytes": words.bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": floats.fp8,
    "fp8": floats.fp8,
    "gptq": words.gptq,
    "mlx": words.mlx,
    "modelopt": floats.modelopt,
    "mxfp4": floats.gpt_oss,
}
# The scales of activations and of the KV cache, for which plain weights have no use.
_OF_ACTIVATIONS = re.compile(
    r"[._](activation_scale|scale_input|input_(global_)?scale(_ub)?|(input|output)_zero_point"
    rf"|([kvq]|kv|prob|output)_(scale|zero_point))$|{floats.COMFY_MARKER}$"
)
# What the config beside it is sure to describe. Another file may be an adapter, say.
_MAIN = re.compile(r"(model|(diffusion_)?pytorch_model)\.(safetensors|bin)(\.index\.json)?")
_HINTS = {
    "missing-scale": "download the checkpoint again with all its shards, or quantize it again",
    "bad-scale": "check that the config belongs to these weights, or quantize the model again",
    "scheme-mismatch": "correct the config, or take the one that came with these weights",
}


@dataclass(frozen=True)
class Quantized:
    """`spare` are the tensors that plain weights make needless, and no decoding reads."""

    weights: Sequence[Packed | Blocks] = ()
    spare: Collection[str] = ()
    # Errors, and at most one `unknown-scheme`.
    findings: Sequence[Finding] = ()
    # For each weight of no known scheme, the tensors that seem to be its scales.
    unknown: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # How much of each stored name is left out, where a subtree was taken.
    prefix: int = 0

    def parts(self, weight: Packed | Blocks) -> list[str]:
        """The names of the tensors that hold it, that of its codes first."""
        return [tensor.name[self.prefix :] for tensor in weight.tensors]


def find_quantized(entry: Path, checkpoint: Checkpoint) -> Quantized:
    """`entry` is its file or its index. If that is one shard, its weights are those found."""
    own, config, lacking = {w.name: w for w in checkpoint.weights}, None, f"no {CONFIG} beside it"
    try:
        config = quantization_of(entry.parent)
    except FileError as error:  # It matters only if something is quantized.
        lacking = f"no config that can be read ({error.message})"
    tensors = Tensors({w.name: w for w in checkpoint.other_shards} | own)
    found, misfits, unknown = _described(tensors, config, checkpoint.metadata)
    used = {tensor.name for packed in found for tensor in packed.tensors}
    spare = {name for name in own if found and _is_spare(own[name])} - used
    absent = set(checkpoint.elsewhere) - tensors.by_name.keys()
    rest = {
        name: w for name, w in tensors.by_name.items() if name not in used and name not in spare
    }
    rest |= {alias: rest[name] for alias, name in checkpoint.aliases.items() if name in rest}
    left = quantized_weights({**dict.fromkeys(absent), **rest})
    # Its parts may be in a shard that is not at hand, or it may be no weight of this shard.
    misfits = [each for each in misfits if not (absent and each.code == "missing-scale")]
    findings = [*_grouped(misfits)]
    is_main = _MAIN.fullmatch(entry.name) is not None
    if unknown and (is_main or left or checkpoint.elsewhere or not config):
        hint = "dequantize it with the library that made it"
        findings.append(Finding("unknown-scheme", f"dltypes does not know {unknown}", hint))
    elif left and not findings:
        findings.append(_not_described(left, config, lacking, bool(absent)))
    elif config and is_main and not (found or findings) and _has_weights(config):
        message = f"{config.file} says that its weights are {excerpt(config.method)}, and none is"
        hint = "remove the quantization from the config, or take the weights that came with it"
        findings.append(Finding("scheme-mismatch", message, hint))
    mine = [packed for packed in found if packed.codes.tensor.name in own]
    spare |= (used & own.keys()) - {tensor.name for packed in mine for tensor in packed.tensors}
    return Quantized(mine, spare, findings, left)


def _described(
    tensors: Tensors, config: Config | None, metadata: Mapping[str, str]
) -> tuple[list[Packed], list[Misfit], str | None]:
    """The weights that fit their scheme, those that do not, and what is not known."""
    found: dict[str, Packed] = {}
    misfits, unknown = [], None
    try:
        for describe in _candidates(tensors, config, metadata):
            try:
                packed = checked(describe())
                found.setdefault(packed.name, packed)
            except Misfit as misfit:
                misfits.append(misfit)
    except UnknownScheme as error:
        unknown = str(error)
    except (*MALFORMED, re.error):
        unknown = f"the form of its settings{f' in {config.file}' if config else ''}"
    for name, packed in found.items():
        if name != packed.codes.tensor.name and tensors.get(name):
            misfits.append(
                Misfit("scheme-mismatch", name, f"`{name}` is stored both plain and packed")
            )
    return list(found.values()), misfits, unknown


def _candidates(tensors: Tensors, config: Config | None, metadata: Mapping[str, str]) -> Found:
    """What the file says of itself counts before a config, which may be another file's."""
    layers = parse_json(metadata.get(COMFY_METADATA, "{}"), COMFY_METADATA).get("layers", {})
    if own := [*floats.comfy(tensors, layers)]:
        yield from own
    elif config is None:
        yield from words.bitsandbytes(tensors, {})
        # These have one reading, where their shapes bear their names out.
        yield from filter(_fits, (*floats.plain_fp8(tensors), *floats.gpt_oss(tensors, {})))
    elif config.method in _METHODS:
        yield from _METHODS[config.method](tensors, config.settings)
    else:
        raise UnknownScheme(f"the quantization method `{excerpt(config.method)}` of {config.file}")


def _fits(describe: Callable[[], Packed]) -> bool:
    try:
        return bool(checked(describe()))
    except Misfit:
        return False


def _is_spare(tensor: Weight) -> bool:
    """A parameter may have such a name too, but it is no single number."""
    is_small = math.prod(tensor.shape) <= 1 or "input" in tensor.name or "activation" in tensor.name
    found = _OF_ACTIVATIONS.search(tensor.name)
    return found is not None and (is_small or found[0] == floats.COMFY_MARKER)


def _has_weights(config: Config) -> bool:
    """A config may quantize the KV cache alone."""
    if config.method == "modelopt":
        return bool(config.settings.get("quant_algo"))
    groups = (config.settings.get("config_groups") or {}).values()
    return config.method != "compressed-tensors" or any(group.get("weights") for group in groups)


def _grouped(misfits: Sequence[Misfit]) -> Iterator[Finding]:
    for code, hint in _HINTS.items():
        if alike := [misfit for misfit in misfits if misfit.code == code]:
            first = alike[0].finding(hint)
            more = f" ({len(alike) - 1:,} more weights are alike)" if len(alike) > 1 else ""
            yield replace(first, message=first.message + more)


def _not_described(
    left: Mapping[str, Sequence[str]], config: Config | None, lacking: str, lacks_shards: bool
) -> Finding:
    (weight, scales), others = next(iter(left.items())), len(left) - 1
    message = f"`{weight}` is quantized{f', as are {others:,} more' if others else ''}: "
    message += f"it has its values only together with {listing(scales, 3)}, and "
    if lacks_shards:
        cause, hint = "some of its shards are missing", "put all the shards in one folder"
    elif config:
        cause, hint = f"{config.file} does not describe that", "correct the config"
    else:
        cause = f"{lacking} says in which scheme"
        hint = f"put the checkpoint's {CONFIG} in its folder"
    return Finding("unknown-scheme", message + cause, hint, weight)

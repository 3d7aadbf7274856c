"""Guess what a model takes from its `forward`, its config and its processor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dltypes.errors import UsageError
from dltypes_transformers.tasks import ANY_INPUT, AUDIO, PICTURE, TEXT
from dltypes_transformers.wrappers import takes

_TOKENS = "int64[batch, seq]"
_USUAL_SIDE, _USUAL_RATE, _SECONDS, _FRAMES = 224, 16000, 4, 400
_FEATURE_SIZES = """num_mel_bins feature_projection_input_dim input_feat_per_channel feature_size
    input_dim""".split()


@dataclass(frozen=True)
class Inputs:
    """A spec for each input, with sizes for its symbols."""

    specs: Mapping[str, str]
    # Those of a real call, and those of a small one that is traced. The two differ in every dim.
    usual: Mapping[str, int]
    traced: Mapping[str, int]
    limits: tuple[str, ...] = ()
    # The symbols that some models take only at their usual sizes.
    doubtful: tuple[str, ...] = ()
    # For each input whose values index a table, the number of rows.
    rows: Mapping[str, int] = field(default_factory=dict)

    def plus(self, specs: Mapping[str, str]) -> Inputs:
        return replace(self, specs={**self.specs, **specs})


def setting(config: Any, *names: str) -> Any:
    """The first of these that is set, in the config or in one of its parts."""
    parts = [config, *(getattr(config, key, None) for key in getattr(config, "sub_configs", ()))]
    values = (getattr(part, name, None) for part in parts for name in names)
    return next((value for value in values if value), None)


def candidates(
    model: Any, allowed: tuple[str, ...], processor: Mapping[str, Any]
) -> Iterator[Inputs]:
    """The likeliest first."""
    names = [name for name in allowed if takes(model, name)]
    main = getattr(model, "main_input_name", None)
    if not names and main not in ANY_INPUT:
        message = f"a {type(model).__name__} takes neither text, nor a picture, nor audio"
        raise UsageError(message, "say what it takes with --input NAME=SPEC")
    name = str(main) if main in names or not names else names[0]
    if name in TEXT:
        yield text(model)
    elif name in PICTURE:
        yield _picture(model, processor)
        yield _picture(model, {})
    elif name in AUDIO:
        yield from _audio(model, name, processor)


def text(model: Any) -> Inputs:
    specs, rows = {"input_ids": _TOKENS}, {}
    if takes(model, "attention_mask"):
        specs["attention_mask"] = _TOKENS
    kinds = getattr(model.config, "type_vocab_size", None) or 0
    if takes(model, "token_type_ids") and kinds > 1:
        specs["token_type_ids"], rows["token_type_ids"] = _TOKENS, kinds
    return Inputs(specs, {"batch": 2, "seq": 16}, {"batch": 3, "seq": 10}, rows=rows)


def _picture(model: Any, processor: Mapping[str, Any]) -> Inputs:
    channels = setting(model.config, "num_channels", "in_chans") or 3
    specs = {"pixel_values": f"float32[batch, {channels}, height, width]"}
    if takes(model, "pixel_mask"):
        specs["pixel_mask"] = "int64[batch, height, width]"
    height, width = _picture_size(model.config, processor)
    usual = {"batch": 1, "height": height, "width": width}
    traced = {"batch": 3, "height": 2 * height, "width": 3 * width}
    return Inputs(specs, usual, traced, doubtful=("height", "width"))


def _picture_size(config: Any, processor: Mapping[str, Any]) -> tuple[int, int]:
    crops = processor.get("do_center_crop", True) and processor.get("crop_size")
    size = crops or processor.get("size") or setting(config, "image_size") or _USUAL_SIDE
    if isinstance(size, Mapping):
        side = size.get("shortest_edge") or size.get("longest_edge") or _USUAL_SIDE
        if size.get("shortest_edge") and size.get("longest_edge"):  # It keeps the aspect ratio.
            return side, min(side * 4 // 3, size["longest_edge"])
        return size.get("height") or side, size.get("width") or side
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _audio(model: Any, name: str, processor: Mapping[str, Any]) -> Iterator[Inputs]:
    config = model.config
    # Models that normalize over time were trained with no mask, and do worse with one.
    is_masked = getattr(config, "feat_extract_norm", "layer") == "layer"
    is_masked = processor.get("return_attention_mask", is_masked) and takes(model, "attention_mask")

    def shaped(shape: str, axis: str, length: int) -> Iterator[Inputs]:
        usual, traced = {"batch": 1, axis: length}, {"batch": 3, axis: length * 3 // 4}
        plain = Inputs({name: f"float32[batch, {shape}]"}, usual, traced, doubtful=(axis,))
        if is_masked:
            yield plain.plus({"attention_mask": f"int64[batch, {axis}]"})
        yield plain

    samples = _SECONDS * (processor.get("sampling_rate") or _USUAL_RATE)
    if name == "input_values":
        yield from shaped("samples", "samples", samples)
        yield from shaped("1, samples", "samples", samples)
    sizes = [setting(config, key) or processor.get(key) for key in _FEATURE_SIZES]
    # Whisper's convolutions halve the frames, and its table of positions fits them exactly.
    whole = processor.get("nb_max_frames") or 2 * (setting(config, "max_source_positions") or 0)
    lengths = [getattr(config, "max_length", None), _FRAMES, whole]
    for size in dict.fromkeys(filter(None, sizes)):
        for length in dict.fromkeys(filter(None, lengths)):
            yield from shaped(f"frames, {size}", "frames", length)
            yield from shaped(f"{size}, frames", "frames", length)
    if name == "input_features":
        yield from shaped("samples", "samples", samples)

"""Checkpoints of float8 and float4: transformers' own, ModelOpt's, gpt-oss and ComfyUI's."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from dltypes.errors import excerpt
from dltypes.formats.checkpoint import Weight
from dltypes.formats.quantized.packed import (
    E2M1,
    E4M3,
    HIGH_NIBBLE_FIRST,
    Field,
    Matrices,
    Misfit,
    Packed,
)
from dltypes.formats.quantized.tensors import (
    Found,
    Settings,
    Tensors,
    UnknownScheme,
    float4,
    is_float8,
    require_dtype,
    scaled,
    scales_in,
    size_of,
    stored_json,
)

_MX_BLOCK, _NV_BLOCK = 32, 16
COMFY_MARKER, COMFY_NOTE = "scaled_fp8", ".comfy_quant"


def fp8(tensors: Tensors, settings: Settings) -> Found:
    """A scale multiplies, though it is called `scale_inv`."""
    block = None
    if sizes := settings.get("weight_block_size"):
        rows, columns = (size_of(size, "block size") for size in sizes)
        block = rows, columns

    def described(name: str, codes: Weight) -> Packed:
        own = f"{name.removesuffix('weight')}scale"  # As DeepSeek's own code has it.
        scales = scales_in(tensors.part(name, f"{name}_scale_inv", f"{name}_scale", own))
        if not is_float8(codes):
            return float4(name, "mxfp4", codes, scales, _MX_BLOCK)
        return scaled(name, "fp8", codes, scales, block if scales.tensor.shape else None)

    has_float4 = "fp4" in (settings.get("expert_dtype"), settings.get("store_dtype"))
    for name, tensor in tensors.by_name.items():
        is_pairs = has_float4 and tensor.dtype.name in ("int8", "float4_e2m1fn_x2")
        if (is_float8(tensor) or is_pairs) and len(tensor.shape) > 1:
            yield partial(described, name, tensor)


def plain_fp8(tensors: Tensors) -> Found:
    """Every library reads a float `weight_scale` for the tensor, or for each row, in one way."""
    for stem, scales in tensors.ending("weight_scale"):
        codes = tensors.get(name := f"{stem}weight")
        is_wide = scales.dtype.kind == "floating" and (scales.dtype.bits or 0) > 8
        others = ("weight_zero_point", "weight_scale_2", "weight_global_scale", "pre_quant_scale")
        if codes and is_float8(codes) and is_wide and len(codes.shape) > 1:
            is_plain = math.prod(scales.shape) == 1 or scales.shape == (codes.shape[0], 1)
            if is_plain and not tensors.get(*(stem + other for other in others)):
                yield partial(scaled, name, "fp8", codes, Field.of(scales), None)


def gpt_oss(tensors: Tensors, settings: Settings) -> Found:
    """Each expert's matrix is stored transposed, with an axis for the bytes of a block."""

    def described(name: str, codes: Weight) -> Packed:
        scales = scales_in(tensors.part(name, f"{name}_scales"))
        require_dtype(name, codes, "uint8")
        if len(codes.shape) != 4 or codes.shape[3] != _MX_BLOCK // 2:
            message = f"`{codes.name}` is {list(codes.shape)}, and not [experts, rows, blocks, 16]"
            raise Misfit("scheme-mismatch", name, message)
        shape = codes.shape[0], codes.shape[2] * _MX_BLOCK, codes.shape[1]
        packed = Field(codes, E2M1, is_transposed=True, packed_axis=0, is_flat=True)
        grid = replace(scales, is_transposed=True)
        return Packed(name, "mxfp4", E2M1, shape, Matrices(*shape), (_MX_BLOCK, 1), packed, grid)

    for stem, codes in tensors.ending("_proj_blocks"):
        yield partial(described, f"{stem}_proj", codes)


def modelopt(tensors: Tensors, settings: Settings) -> Found:
    layers = settings.get("quantized_layers") or {}
    if next(tensors.ending("pre_quant_scale"), None):
        raise UnknownScheme("ModelOpt weights with a `pre_quant_scale`")

    def described(name: str, codes: Weight) -> Packed:
        own = layers.get(name.removesuffix(".weight"), settings)
        algorithm, stored = own.get("quant_algo"), tensors.part(name, f"{name}_scale")
        if algorithm in ("NVFP4", "W4A16_NVFP4"):
            group = size_of(own.get("group_size") or _group_size(own), "group size")
            packed = float4(name, "nvfp4", codes, scales_in(stored, E4M3), group)
            return replace(packed, global_scale=tensors.part(name, f"{name}_scale_2"))
        blocks = {"FP8": None, "FP8_PER_CHANNEL_PER_TOKEN": None, "MXFP8": (1, _MX_BLOCK)}
        if algorithm not in (blocks := {**blocks, "FP8_PB_WO": (128, 128)}):
            raise UnknownScheme(f"ModelOpt's {excerpt(str(algorithm))}")
        require_dtype(name, codes, "float8_e4m3fn")
        scheme = "mxfp8" if algorithm == "MXFP8" else "fp8"
        return scaled(name, scheme, codes, scales_in(stored), blocks[algorithm])

    for name, tensor in tensors.by_name.items():
        is_narrow = (tensor.dtype.bits or 0) <= 8 and len(tensor.shape) > 1
        if (is_narrow and name.endswith("weight")) or tensors.get(f"{name}_scale"):
            yield partial(described, name, tensor)


def _group_size(settings: Settings) -> object:
    groups = (settings.get("config_groups") or {}).values()
    return next((group["weights"].get("group_size") for group in groups), None) or _NV_BLOCK


def comfy(tensors: Tensors, layers: Settings) -> Found:
    """Its NVFP4 has ModelOpt's names, with the nibbles swapped and the scales in tiles."""

    def described(module: str, settings: Settings | None, note: Weight | None) -> Packed:
        name, settings = f"{module}.weight", stored_json(note) if note else settings or {}
        codes, format = tensors.part(name, name), settings.get("format")
        extra = {key for key, value in settings.items() if value}
        if unknown := extra - {"format", "full_precision_matrix_mult"}:
            raise UnknownScheme(f"ComfyUI's `{excerpt(min(unknown))}`")
        stored = tensors.part(name, f"{name}_scale")
        if format in ("float8_e4m3fn", "float8_e5m2"):
            require_dtype(name, codes, str(format))
            packed = scaled(name, "fp8", codes, Field.of(stored), None)
        elif format == "mxfp8":
            require_dtype(name, codes, "float8_e4m3fn")
            packed = scaled(name, "mxfp8", codes, scales_in(stored, is_tiled=True), (1, _MX_BLOCK))
        elif format == "nvfp4":
            packed = float4(name, "nvfp4", codes, scales_in(stored, E4M3, is_tiled=True), _NV_BLOCK)
            swapped = replace(packed.codes, lanes=HIGH_NIBBLE_FIRST)
            packed = replace(
                packed, codes=swapped, global_scale=tensors.part(name, f"{name}_scale_2")
            )
        else:
            raise UnknownScheme(f"ComfyUI's format {excerpt(str(format))}")
        return replace(packed, notes=(note,) if note else ())

    def legacy(module: str, scales: Weight) -> Packed:
        codes = tensors.part(name := f"{module}.weight", name)
        if len(codes.shape) < 2 or codes.dtype.kind != "floating":
            require_dtype(name, codes, "float8_e4m3fn")
        return scaled(name, "fp8", codes, Field.of(scales), None)

    notes = dict(tensors.ending(COMFY_NOTE))
    for module in {**layers, **notes}:
        yield partial(described, module, layers.get(module), notes.get(module))
    if next(tensors.ending(COMFY_MARKER), None):
        for module, scales in tensors.ending(".scale_weight"):
            yield partial(legacy, module, scales)

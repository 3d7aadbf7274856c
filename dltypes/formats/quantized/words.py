"""Checkpoints that pack small codes into words: AWQ, GPTQ, MLX and bitsandbytes."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from dltypes.core.dtype import DTYPES
from dltypes.errors import excerpt
from dltypes.formats.blob import stored_shape
from dltypes.formats.checkpoint import Weight
from dltypes.formats.quantized.packed import (
    E2M1,
    E4M3,
    E8M0,
    HIGH_NIBBLE_FIRST,
    Field,
    Matrices,
    Misfit,
    Nested,
    Packed,
)
from dltypes.formats.quantized.tensors import (
    Found,
    Settings,
    Tensors,
    UnknownScheme,
    integers,
    matrices_of,
    require_dtype,
    scales_in,
    size_of,
    stored_json,
)

BITSANDBYTES_NOTE = ".quant_state.bitsandbytes__"
_WORD = 32
# A word has the even columns in its low half.
_AWQ_LANES = (0, 4, 1, 5, 2, 6, 3, 7)
# mode: its codes, its scales, and its usual group size
_MLX_FLOATS = {"mxfp4": (E2M1, E8M0, 32), "mxfp8": (E4M3, E8M0, 32), "nvfp4": (E2M1, E4M3, 16)}


def _group(settings: Settings, columns: int) -> int:
    size = settings.get("group_size", settings.get("q_group_size", 128))
    return columns if size == -1 else size_of(size, "group size")


def awq(tensors: Tensors, settings: Settings) -> Found:
    """Its tensors are transposed, and packed along the outputs."""
    version = str(settings.get("format") or settings.get("version") or "gemm").lower()
    bits, backend = settings.get("bits", settings.get("w_bit", 4)), settings.get("backend")
    if (
        version != "gemm"
        or bits != 4
        or not settings.get("zero_point", True)
        or backend == "llm-awq"
    ):
        raise UnknownScheme(f"AWQ's {excerpt(version)} layout with these settings")

    def described(module: str, codes: Weight) -> Packed:
        require_dtype(name := f"{module}weight", codes, "int32")
        scales, zeros = (tensors.part(name, module + part) for part in ("scales", "qzeros"))
        shape = codes.shape[1] * len(_AWQ_LANES), codes.shape[0]
        packed = Field(codes, integers(4), is_transposed=True, packed_axis=0, lanes=_AWQ_LANES)
        return Packed(
            *(name, "awq", packed.dtype, shape, Matrices(1, *shape)),
            block=(1, _group(settings, shape[1])),
            codes=packed,
            scales=Field(scales, scales.dtype, is_transposed=True),
            zeros=replace(packed, tensor=zeros),
        )

    for module, codes in tensors.ending("qweight"):
        yield partial(described, module, codes)


def gptq(tensors: Tensors, settings: Settings) -> Found:
    """Its tensors are transposed. The first format stores each zero point less 1."""
    format = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if format not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise UnknownScheme(f"GPTQ's {excerpt(str(format))} layout")
    if special := next((key for key in ("rotation", "adapter") if settings.get(key)), None):
        raise UnknownScheme(f"GPTQ weights with a `{special}`")

    def described(module: str, codes: Weight) -> Packed:
        require_dtype(name := f"{module}weight", codes, "int32")
        scales, zeros = (tensors.part(name, module + part) for part in ("scales", "qzeros"))
        groups = tensors.get(f"{module}g_idx")
        if settings.get("desc_act"):
            groups = tensors.part(name, f"{module}g_idx")
        bits, own = settings.get("bits", 4), settings
        if settings.get("dynamic") and groups and scales.shape:  # Some layers have other settings.
            columns = math.prod(groups.shape)
            bits = codes.shape[0] * _WORD // max(columns, 1)
            own = {"group_size": -(-columns // max(scales.shape[0], 1))}
        packed = Field(codes, integers(bits), is_transposed=True)
        columns = math.prod(groups.shape) if groups else codes.shape[0] * _WORD // bits
        shape, is_first = (codes.shape[1], columns), format == "gptq"
        return Packed(
            *(name, "gptq", packed.dtype, shape, Matrices(1, *shape)),
            block=(1, _group(own, columns)),
            codes=packed,
            scales=Field(scales, scales.dtype, is_transposed=True),
            zeros=replace(packed, tensor=zeros, packed_axis=0, bias=int(is_first), wraps=is_first),
            groups=groups,
        )

    for module, codes in tensors.ending("qweight"):
        yield partial(described, module, codes)


def mlx(tensors: Tensors, settings: Settings) -> Found:
    """Its `biases` are float offsets. A layer with other settings has them under its own path."""

    def described(module: str, codes: Weight) -> Packed:
        name, own = f"{module}.weight", settings.get(module)
        own = own if isinstance(own, dict) else settings
        require_dtype(name, codes, "uint32")
        mode, stored = own.get("mode", "affine"), tensors.part(name, f"{module}.scales")
        offsets = None
        if mode == "affine":
            dtype, scales, usual = integers(own.get("bits", 4)), Field.of(stored), 64
            offsets = Field.of(tensors.part(name, f"{module}.biases"))
        elif mode in _MLX_FLOATS:
            dtype, scale_dtype, usual = _MLX_FLOATS[mode]
            scales = scales_in(stored, scale_dtype)
        else:
            raise UnknownScheme(f"MLX's mode {excerpt(str(mode))}")
        shape = (*codes.shape[:-1], codes.shape[-1] * _WORD // (dtype.bits or 1))
        return Packed(
            *(name, "mlx" if offsets else mode, dtype, shape, matrices_of(shape)),
            block=(1, size_of(own.get("group_size", usual), "group size")),
            codes=Field(codes, dtype),
            scales=scales,
            offsets=offsets,
        )

    for module, codes in tensors.ending(".weight"):
        if codes.dtype.name == "uint32" or tensors.get(f"{module}.scales"):
            yield partial(described, module, codes)


def bitsandbytes(tensors: Tensors, settings: Settings) -> Found:
    """Blocks run through the flattened tensor, whose shape is in a note beside it."""

    def described(name: str, note: Weight | None) -> Packed:
        note = note or tensors.part(name, f"{name}{BITSANDBYTES_NOTE}nf4")
        state = stored_json(note)
        codes, scales, codebook = (
            tensors.part(name, name + p) for p in ("", ".absmax", ".quant_map")
        )
        kind, stated = state["quant_type"], settings.get("bnb_4bit_quant_type")
        if kind not in ("nf4", "fp4"):
            raise UnknownScheme(f"bitsandbytes' {excerpt(str(kind))}")
        if stated not in (None, kind):
            raise Misfit(
                "scheme-mismatch", name, f"`{name}` is {kind}, and not {excerpt(str(stated))}"
            )
        shape, block = (
            stored_shape(state["shape"], f"`{name}`"),
            size_of(state["blocksize"], "block size"),
        )
        nested = None
        if "nested_blocksize" in state:
            parts = (tensors.part(name, f"{name}.nested_{p}") for p in ("quant_map", "absmax"))
            size = size_of(state["nested_blocksize"], "block size")
            nested = Nested(next(parts), next(parts), size, float(state["nested_offset"]))
            if scales.dtype.name != "uint8":
                raise Misfit("bad-scale", name, f"`{scales.name}` is {scales.dtype}, and not uint8")
        count = math.prod(shape)
        return Packed(
            *(name, kind, DTYPES["uint4"], shape, Matrices(1, -(-count // block), block)),
            block=(1, block),
            codes=Field(codes, DTYPES["uint4"], lanes=HIGH_NIBBLE_FIRST, is_flat=True),
            scales=Field.of(scales),
            codebook=codebook,
            nested=nested,
            notes=(note,),
            is_flattened=True,
        )

    if settings.get("load_in_8bit"):
        raise UnknownScheme("bitsandbytes' 8-bit weights")
    # Where a config vouches for the scheme, a codebook shows a weight whose note is lost.
    named = (name for name, _ in tensors.ending(".quant_map") if settings)
    weights: dict[str, Weight | None] = dict.fromkeys(named)
    for name, tensor in tensors.by_name.items():
        if BITSANDBYTES_NOTE in name:
            weights[name.partition(BITSANDBYTES_NOTE)[0]] = tensor
    for name, note in weights.items():
        yield partial(described, name, note)

"""The formats of the compressed-tensors library, which vLLM's tools write."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dltypes.errors import excerpt
from dltypes.formats.blob import Blob, stored_shape
from dltypes.formats.checkpoint import Weight
from dltypes.formats.quantized.packed import E4M3, E8M0, Field, Misfit, Packed, checked
from dltypes.formats.quantized.tensors import (
    Found,
    Settings,
    Tensors,
    UnknownScheme,
    float4,
    integers,
    is_float8,
    matrices_of,
    require_dtype,
    scaled,
    scales_in,
    size_of,
)

_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
_FLOAT4 = {"nvfp4-pack-quantized": ("nvfp4", E4M3), "mxfp4-pack-quantized": ("mxfp4", E8M0)}


def compressed_tensors(tensors: Tensors, settings: Settings) -> Found:
    if settings.get("transform_config"):
        raise UnknownScheme("compressed-tensors weights with transforms")
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnknownScheme(f"compressed-tensors' {excerpt(str(sparse))}")
    groups = [
        {**group, "format": group.get("format") or settings.get("format")}
        for group in (settings.get("config_groups") or {}).values()
        if group.get("weights")
    ]
    for group in groups:
        if group["format"] not in (*_UNPACKED, *_FLOAT4, "pack-quantized"):
            raise UnknownScheme(f"compressed-tensors' format {excerpt(str(group['format']))}")
    for name, tensor in tensors.by_name.items():
        is_narrow = (is_float8(tensor) or tensor.dtype.name == "int8") and len(tensor.shape) > 1
        is_codes = name.endswith("weight") and (is_narrow or tensors.get(f"{name}_scale"))
        if groups and (is_codes or name.endswith("weight_packed")):
            yield partial(_in_its_group, tensors, groups, name.removesuffix("_packed"), tensor)


def _in_its_group(tensors: Tensors, groups: Sequence[Settings], name: str, codes: Weight) -> Packed:
    """A group may target a class, which the file does not store. So the tensors decide first."""
    fitting, misfits = [], []
    for group in groups:
        try:
            fitting.append((group, checked(_described(tensors, group, name, codes))))
        except Misfit as misfit:
            misfits.append(misfit)
    if not fitting:
        raise min(misfits, key=lambda misfit: misfit.code == "scheme-mismatch")
    if any(packed != fitting[0][1] for _, packed in fitting):
        fitting.sort(key=lambda pair: -_closeness(pair[0], name.removesuffix(".weight")))
    return fitting[0][1]


def _closeness(group: Settings, module: str) -> int:
    """As the library ranks targets: a name, then a pattern, then a class."""
    targets = [str(target) for target in group.get("targets") or ()]
    patterns = (target.removeprefix("re:") for target in targets if target.startswith("re:"))
    if module in targets:
        return 3
    if any(re.match(pattern, module) for pattern in patterns):
        return 2
    return any(target.isidentifier() for target in targets)


def _described(tensors: Tensors, group: Settings, name: str, codes: Weight) -> Packed:
    arguments, format = group["weights"], group["format"]
    stored = tensors.part(name, f"{name}_scale")
    zeros = tensors.get(f"{name}_zero_point")
    if not arguments.get("symmetric", True):
        zeros = tensors.part(name, f"{name}_zero_point")
    if (format in _UNPACKED) != (codes.name == name):
        raise Misfit("scheme-mismatch", name, f"`{codes.name}` is no tensor of the format {format}")
    if format in _FLOAT4:
        scheme, scale_dtype = _FLOAT4[format]
        size = size_of(arguments.get("group_size"), "group size")
        packed = float4(name, scheme, codes, scales_in(stored, scale_dtype), size)
        whole = tensors.part(name, f"{name}_global_scale") if scheme == "nvfp4" else None
        packed = replace(packed, global_scale=whole, divides=True)
    elif format in _UNPACKED:
        is_float = arguments.get("type") == "float"
        require_dtype(name, codes, *(("float8_e4m3fn", "float8_e5m2") if is_float else ("int8",)))
        scheme = "mxfp8" if format == "mxfp8-quantized" else "fp8" if is_float else "int8"
        packed = scaled(name, scheme, codes, scales_in(stored), _block(arguments, codes.shape))
        packed = replace(packed, zeros=Field.of(zeros) if zeros else None)
    else:
        packed = _in_words(tensors, arguments, name, codes, Field.of(stored), zeros)
    return replace(packed, groups=tensors.get(f"{name}_g_idx"))


def _block(arguments: Settings, shape: tuple[int, ...]) -> tuple[int, int] | None:
    strategy = arguments.get("strategy") or ("group" if arguments.get("group_size") else "tensor")
    if strategy == "block":
        sizes = arguments["block_structure"]
        sizes = map(int, sizes.split("x")) if isinstance(sizes, str) else sizes
        rows, columns = (size_of(size, "block size") for size in sizes)
        return rows, columns
    if strategy == "channel" or arguments.get("group_size") == -1:
        return 1, shape[-1]
    if strategy == "group":
        return 1, size_of(arguments.get("group_size"), "group size")
    if strategy != "tensor":
        raise UnknownScheme(f"compressed-tensors' strategy {excerpt(str(strategy))}")
    return None


def _as_written(dense: Field, columns: int) -> Field:
    """Older releases of the library start a new word for a number that does not fit in the last.

    Nothing says so but the length of a row, which differs for every multiple of 32 columns.
    """
    padded = replace(dense, pads_words=True)
    words = padded.stored_shape(1, columns)[1]
    if padded.filled_bits == dense.filled_bits or dense.tensor.shape[-1] != words:
        return dense
    if dense.stored_shape(1, columns)[1] == words:
        rows = f"rows of {columns} numbers of {dense.dtype.bits} bits"
        raise UnknownScheme(f"compressed-tensors' {rows}, which its releases pack in two ways")
    return padded


def _in_words(
    tensors: Tensors,
    arguments: Settings,
    name: str,
    codes: Weight,
    scales: Field,
    zeros: Weight | None,
) -> Packed:
    """Signed integers, stored with half their range added. Zero points are packed downward."""
    require_dtype(name, codes, "int32")
    note, bits = tensors.part(name, f"{name}_shape"), arguments.get("num_bits", 8)
    if note.dtype.name not in ("int32", "int64") or not 2 <= math.prod(note.shape) <= len(
        codes.shape
    ):
        raise Misfit("scheme-mismatch", name, f"`{note.name}` is no shape of `{codes.name}`")
    layout = f"{math.prod(note.shape)}{'i' if note.dtype.bits == 32 else 'q'}"
    shape = stored_shape(Blob.of(note.read(0, note.nbytes)).unpack(layout, 0), f"`{name}`")
    packed = _as_written(Field(codes, integers(bits), bias=-(1 << bits - 1)), shape[-1])
    zero_points = Field.of(zeros) if zeros else None
    if zeros and zeros.dtype.name == "int32":
        zero_points = replace(packed, tensor=zeros, packed_axis=0)
    return Packed(
        *(name, f"int{bits}", integers(bits, is_signed=True), shape, matrices_of(shape)),
        block=_block(arguments, shape) or (shape[-2], shape[-1]),
        codes=packed,
        scales=scales,
        zeros=zero_points,
        notes=(note,),
    )

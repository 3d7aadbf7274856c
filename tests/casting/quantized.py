"""Quantized layers as their own libraries write them, each with that library's values for it.

`LAYERS` has a function that makes each.
"""

import json
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support.releases import at_least

F8 = torch.float8_e4m3fn
LAYERS = {}


class Layer(NamedTuple):
    tensors: dict
    config: dict | None
    weight: torch.Tensor
    name: str = "l.weight"
    metadata: dict | None = None

    def save(self, folder, tensors=None):
        folder.mkdir(exist_ok=True)
        stored = {name: x.contiguous() for name, x in (tensors or self.tensors).items()}
        save_file(stored | {"l.bias": torch.ones(3)}, folder / "model.safetensors", self.metadata)
        if self.config is not None:
            (folder / "config.json").write_text(json.dumps(self.config))
        return folder


def layer(name, *variants):
    def register(make):
        for variant in variants or [()]:
            variant = variant if isinstance(variant, tuple) else (variant,)
            LAYERS[" ".join(map(str, (name, *variant)))] = partial(make, *variant)
        return make

    return register


def quantized_as(**settings):
    return {"quantization_config": settings}


def prefixed(tensors):
    return {f"l.{name}": x.data for name, x in tensors.items()}


def random_codes(*shape, dtype=F8):
    return (torch.randn(shape) * 40).to(dtype)


def by_compressed_tensors(codes, scales, **arguments):
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    settings = QuantizationArgs(num_bits=8, type="float", **arguments)
    return dequantize(codes, scales.float(), args=settings, dtype=torch.float32)


@layer("block fp8", "float32", "bfloat16", "float8_e8m0fnu", "uint8")
def block_fp8(scale_dtype, shape=(192, 300)):
    """Its last blocks are partial."""
    codes, scales = random_codes(*shape), torch.rand([-(-size // 128) for size in shape]) + 0.1
    stored = scales.to(getattr(torch, scale_dtype.replace("uint8", "float8_e8m0fnu")))
    weight = by_compressed_tensors(codes, stored, strategy="block", block_structure=[128, 128])
    stored = stored.view(getattr(torch, scale_dtype))
    tensors = {"weight": codes, "weight_scale_inv": stored, "activation_scale": torch.ones(())}
    config = quantized_as(quant_method="fp8", fmt="e4m3", weight_block_size=[128, 128])
    return Layer(prefixed(tensors), config, weight)


@layer("fp8 experts")
def fp8_experts():
    parts = [block_fp8("float32", (130, 140)) for _ in range(3)]
    tensors = {
        f"l.up_proj{suffix}": torch.stack([each.tensors[f"l.weight{suffix}"] for each in parts])
        for suffix in ("", "_scale_inv")
    }
    return Layer(
        tensors, parts[0].config, torch.stack([each.weight for each in parts]), "l.up_proj"
    )


@layer(
    "fp8", *((method, scales) for method in ("fbgemm_fp8", "modelopt", None) for scales in (1, 40))
)
def channel_fp8(method, count):
    codes, scales = random_codes(40, 24), torch.rand((count, 1) if count > 1 else ()) + 0.1
    weight = by_compressed_tensors(codes, scales, strategy="channel" if count > 1 else "tensor")
    config = method and quantized_as(quant_method=method, quant_algo="FP8")
    return Layer(prefixed({"weight": codes, "weight_scale": scales}), config, weight)


COMPRESSED = {
    "fp8 channel": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "fp8 block": (
        "float-quantized",
        {"type": "float", "strategy": "block", "block_structure": [16, 48]},
    ),
    "int8 tensor": ("int-quantized", {"strategy": "tensor"}),
    "int8 asymmetric": ("int-quantized", {"strategy": "channel", "symmetric": False}),
    "int4 channel": ("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    **{
        f"int{bits} group": (
            "pack-quantized",
            {"num_bits": bits, "group_size": 32, "symmetric": bits == 8},
        )
        for bits in range(2, 9)
    },
    "nvfp4": ("nvfp4-pack-quantized", "NVFP4A16"),
    "mxfp4": ("mxfp4-pack-quantized", "MXFP4A16"),
    "mxfp8": ("mxfp8-quantized", "MXFP8A16"),
}


@layer("compressed-tensors", *COMPRESSED)
def compressed(kind, shape=(44, 160)):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import BaseCompressor

    format, arguments = COMPRESSED[kind]
    if isinstance(arguments, str):
        scheme = q.preset_name_to_scheme(arguments, ["Linear"])
    else:
        scheme = q.QuantizationScheme(targets=["Linear"], weights=q.QuantizationArgs(**arguments))
    q.initialize_module_for_quantization(
        linear := torch.nn.Linear(*shape[::-1], bias=False), scheme
    )
    state = {name: x.data for name, x in linear.state_dict().items()}
    state["weight"] = torch.randn(shape)
    scales = (torch.rand(state["weight_scale"].shape) + 0.5) * 4 / 2**scheme.weights.num_bits
    state["weight_scale"] = scales.log2().round().exp2() if "mx" in kind else scales
    if "weight_zero_point" in state:
        zeros = torch.randint(-2, 2, scales.shape) * (not scheme.weights.symmetric)
        state["weight_zero_point"] = zeros.to(state["weight_zero_point"].dtype)
    if kind == "nvfp4":
        state |= {
            "weight_global_scale": torch.tensor([93.7]),
            "weight_scale": (scales * 93).to(F8).float(),
        }
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    weight = compressor.decompress(stored, scheme)["weight"].float()
    if kind == "nvfp4":  # It would compute in bfloat16.
        weight = nvfp4_values(
            stored["weight_packed"], stored["weight_scale"].float() / state["weight_global_scale"]
        )
    groups = {"group_0": json.loads(scheme.model_dump_json()) | {"format": format}}
    config = quantized_as(quant_method="compressed-tensors", format=format, config_groups=groups)
    return Layer(prefixed(stored), config, weight)


def nvfp4_values(packed, scales):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1]).float()
    return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)


@layer("modelopt nvfp4")
def modelopt():
    packed, scales = (
        torch.randint(256, (20, 24), dtype=torch.uint8),
        (torch.rand(20, 3) * 99 + 1).to(F8),
    )
    whole = torch.tensor(0.0123)
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": whole}
    tensors |= {"input_scale": torch.ones(()), "k_scale": torch.ones(())}
    config = quantized_as(quant_method="modelopt", quant_algo="NVFP4")
    return Layer(prefixed(tensors), config, nvfp4_values(packed, scales.float() * whole))


@layer("fp8 with float4 experts")
def float4_experts():
    packed, scales = (
        torch.randint(256, (20, 32), dtype=torch.uint8),
        torch.rand(20, 2).to(torch.float8_e8m0fnu),
    )
    config = quantized_as(quant_method="fp8", weight_block_size=[128, 128], expert_dtype="fp4")
    tensors = {"weight": packed.view(torch.int8), "scale": scales}
    return Layer(prefixed(tensors), config, nvfp4_values(packed, scales.float()))


@layer("gpt-oss", "mxfp4", None)
def gpt_oss(method):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 10, 4, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, (3, 10, 4), dtype=torch.uint8)
    weight = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    return Layer(
        prefixed(tensors), method and quantized_as(quant_method=method), weight, "l.down_proj"
    )


def in_words(codes, bits):
    """Each row as one Python integer, cut into words."""
    rows = (sum(int(code) << bits * i for i, code in enumerate(row)) for row in codes)
    data = b"".join(row.to_bytes(-(-codes.shape[1] * bits // 32) * 4, "little") for row in rows)
    return torch.from_numpy(np.frombuffer(data, "<i4").reshape(len(codes), -1).copy())


def unpack_awq(*words):
    if not at_least("compressed_tensors", "0.21"):  # It has no reader of AWQ.
        shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
        return [(x[..., None] >> shifts).flatten(1) for x in words]
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter as Oracle

    return Oracle.reverse_awq_order(*Oracle.unpack_awq(*words, 4), 4)


@layer("awq")
def awq():
    codes, zeros = (torch.randint(-(2**31), 2**31, (n, 9), dtype=torch.int32) for n in (96, 3))
    scales = (torch.rand(3, 72) + 0.1).half()
    q, z = ((x & 15).float() for x in unpack_awq(codes, zeros))
    weight = ((q - z.repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)).T
    config = quantized_as(
        quant_method="awq", bits=4, group_size=32, zero_point=True, version="gemm"
    )
    return Layer(prefixed({"qweight": codes, "qzeros": zeros, "scales": scales}), config, weight)


@layer("gptq", *((bits, "gptq", 64) for bits in (2, 3, 4, 8)), (4, "gptq_v2", 64), (4, "gptq", -1))
def gptq(bits, format, group, least_zero=1):
    """Its columns are reordered, and its last group is partial."""
    count = 1 if group < 0 else 3
    codes, zeros = (
        torch.randint(2**bits, (64, 160)),
        torch.randint(least_zero, 2**bits, (count, 64)),
    )
    scales = (torch.rand(count, 64) + 0.1).half()
    groups = (torch.randperm(160) // (160 if group < 0 else group)).int()
    weight = (codes - zeros[groups].T) * scales[groups].T.float()
    stored = in_words((zeros - int(format == "gptq")) % 2**bits, bits)
    tensors = {
        "qweight": in_words(codes, bits).T,
        "qzeros": stored,
        "scales": scales,
        "g_idx": groups,
    }
    settings = {"bits": bits, "group_size": group, "desc_act": True, "checkpoint_format": format}
    return Layer(prefixed(tensors), quantized_as(quant_method="gptq", **settings), weight)


@layer("bitsandbytes", ("nf4", False, "uint8"), ("nf4", True, "uint8"), ("fp4", True, "bfloat16"))
def bitsandbytes(kind, is_nested, storage):
    """Its last block is partial, and so is the last block of its scales."""
    from bitsandbytes import functional

    settings = {"quant_type": kind, "compress_statistics": is_nested, "blocksize": 64}
    packed, state = functional.quantize_4bit(torch.randn(131, 132), **settings)
    weight = functional.dequantize_4bit(packed, state)
    tensors = {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    tensors["weight"] = packed.reshape(-1).view(getattr(torch, storage))[:, None]
    config = quantized_as(quant_method="bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type=kind)
    return Layer(prefixed(tensors), config, weight)


@layer(
    "mlx",
    *(("affine", bits, 32) for bits in (2, 3, 4, 5, 6, 8)),
    ("mxfp4", 4, 32),
    ("mxfp8", 8, 32),
    ("nvfp4", 4, 16),
)
def mlx(mode, bits, group):
    """Its settings are those of one layer, among others that differ."""
    import mlx.core as mx

    settings = {"group_size": group, "bits": bits, "mode": mode}
    parts = mx.quantize(mx.array(torch.randn(2, 6, 128).numpy()).astype(mx.float16), **settings)
    wide = (x.astype(mx.float32) if x.dtype == mx.float16 else x for x in parts)
    weight = torch.from_numpy(np.array(mx.dequantize(*wide, **settings, dtype=mx.float32)))
    tensors = dict(
        zip(
            ("weight", "scales", "biases"),
            (torch.from_numpy(np.array(x)) for x in parts),
            strict=False,
        )
    )
    stated = {"group_size": 64, "bits": 4, "l": settings}
    return Layer(prefixed(tensors), {"quantization": stated, "quantization_config": stated}, weight)


@layer("comfyui", "legacy", "float8_e4m3fn", "nvfp4", "mxfp8")
def comfy(format):
    import comfy_kitchen as kitchen

    x, scale, metadata = torch.randn(160, 96), torch.tensor(0.003), None
    with kitchen.use_backend("eager"):
        if format == "nvfp4":
            codes, scales = kitchen.quantize_nvfp4(x, scale)
            weight = kitchen.dequantize_nvfp4(codes, scale, scales, torch.float32)
            tensors = {"weight_scale": scales, "weight_scale_2": scale}
        elif format == "mxfp8":
            codes, scales = kitchen.quantize_mxfp8(x)
            weight = kitchen.dequantize_mxfp8(codes, scales, torch.float32)
            tensors = {"weight_scale": scales.view(torch.uint8)}
        else:
            codes = kitchen.quantize_per_tensor_fp8(x, scale)
            weight = kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)
            tensors = {"weight_scale": scale, "input_scale": scale.clone()}
    if format == "legacy":
        tensors = {"scale_weight": scale, "scaled_fp8": torch.zeros(0, dtype=F8)}
    elif format == "nvfp4":
        tensors["comfy_quant"] = torch.tensor([*json.dumps({"format": format}).encode()]).byte()
    else:
        metadata = {"_quantization_metadata": json.dumps({"layers": {"l": {"format": format}}})}
    return Layer(prefixed({"weight": codes, **tensors}), None, weight, metadata=metadata)

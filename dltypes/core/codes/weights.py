"""What is wrong with a quantized checkpoint."""

from dltypes.core.codes.code import Code

CODES = {
    "missing-scale": Code(
        "error",
        "A quantized weight lacks a tensor that its scheme needs, such as its scales.",
        "Download the checkpoint again with all its shards, or quantize the model again.",
    ),
    "bad-scale": Code(
        "error",
        "A quantized weight's scales have the wrong shape, are not finite, or are 0 where it has "
        "values.",
        "Check that the config belongs to these weights, or quantize the model again.",
    ),
    "scheme-mismatch": Code(
        "error",
        "A checkpoint's config describes a quantization that its tensors do not have.",
        "Correct the config, or remove its `quantization_config` if the weights are plain.",
    ),
    "unknown-scheme": Code(
        "note",
        "Some weights are quantized in a way that dltypes cannot tell or does not know.",
        "Put the checkpoint's `config.json` and its other shards beside it.",
    ),
    "dequantized": Code(
        "note",
        "A quantized Hugging Face checkpoint was decoded, so its graph has float32 weights and "
        "does not round its activations.",
        "For a smaller file, pass `--dtype`.",
    ),
    "ambiguous-zero-point": Code(
        "warning",
        "A GPTQ checkpoint has a zero point that its own libraries read in two ways.",
        "Compare the result with the model's float weights, or use a `gptq_v2` checkpoint.",
    ),
}

"""Small whole models in ONNX Runtime's own ops."""

import numpy as np
from onnx import parser

from tests.support.releases import tensor_proto

WIDTH, HEADS, SHARED, HEAD, INNER, WORDS = 64, 4, 2, 16, 80, 50
_SKIP_NORM = "com.microsoft.SkipSimplifiedLayerNormalization"
_LAYER = """
    {into}
    q{n} = {q}(h{n}) k{n} = {k}(h{n}) v{n} = {v}(h{n})
    a{n}, present_key{n}, present_value{n} = com.microsoft.GroupQueryAttention
        <num_heads=4, kv_num_heads=2, do_rotary=1>
        (q{n}, k{n}, v{n}, key{n}, value{n}, lasts, total, cos, sin)
    o{n} = {o}(a{n})
    m{n}, , , r{n} = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(s{n}, o{n}, scale)
    g{n} = {gate}(m{n}) u{n} = {up}(m{n}) z{n} = com.microsoft.QuickGelu<alpha=1.0>(g{n})
    p{n} = Mul(z{n}, u{n}) d{n} = {down}(p{n})
"""


def _float_decoder(layers):
    """Laid out as ONNX Runtime GenAI's model builder does it."""
    random, weights = np.random.default_rng(0), {}

    def layer(n):
        into = f"h{n}, , , s{n} = {_SKIP_NORM}(r{n - 1}, d{n - 1}, scale)"
        first = "s0 = Gather(words, input_ids) h0 = SimplifiedLayerNormalization(s0, scale)"
        text = _LAYER.replace("{into}", into if n else first).replace("{n}", str(n))
        shapes = {"q": (WIDTH, WIDTH), "k": (WIDTH, SHARED * HEAD), "v": (WIDTH, SHARED * HEAD)}
        shapes |= {"o": (WIDTH, WIDTH), "gate": (WIDTH, INNER), "up": (WIDTH, INNER)}
        for name, shape in (shapes | {"down": (INNER, WIDTH)}).items():
            weights[f"w_{name}{n}"] = random.standard_normal(shape) / 8
            before, after = text.split(f"{{{name}}}(")
            text = f"{before}MatMul({after.replace(')', f', w_{name}{n})', 1)}"
        return text

    def caches(prefix, length):
        names = (f"{prefix}{kind}{n}" for n in range(layers) for kind in ("key", "value"))
        return ", ".join(f"float[batch, {SHARED}, {length}, {HEAD}] {name}" for name in names)

    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        decoder (int64[batch, seq] input_ids, int64[batch, total_seq] attention_mask,
            {caches("", "past")})
        => (float[batch, seq, {WORDS}] logits, {caches("present_", "?")})
        <int64[1] axes = {{1}}, int64 one = {{1}}> {{
        counts = ReduceSum(attention_mask, axes) ends = Sub(counts, one) lasts = Cast<to=6>(ends)
        shape = Shape(attention_mask) size = Gather(shape, one) total = Cast<to=6>(size)
        {" ".join(map(layer, range(layers)))}
        last = {_SKIP_NORM}(r{layers - 1}, d{layers - 1}, scale)
        logits = MatMul(last, head) }}""")
    angles = np.arange(256)[:, None] * 100.0 ** -np.linspace(0, 1, HEAD // 2)
    weights |= {
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "scale": random.uniform(0.5, 1, WIDTH),
    }
    weights |= {"words": random.standard_normal((WORDS, WIDTH))}
    weights |= {"head": random.standard_normal((WIDTH, WORDS)) / 8}
    for name, array in weights.items():
        model.graph.initializer.append(tensor_proto(array.astype(np.float32), name))
    for node in model.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    return model


def decoder(bits, symmetric, layers=2, accuracy_level=None):
    """Quantized by ONNX Runtime's own tool. The down projections end in a partial block."""
    from onnxruntime.quantization import matmul_nbits_quantizer as tool

    ops = ("MatMul", "Gather") if bits == 4 else ("MatMul",)
    settings = tool.DefaultWeightOnlyQuantConfig(
        32, symmetric, accuracy_level, op_types_to_quantize=ops, bits=bits
    )
    quantizer = tool.MatMulNBitsQuantizer(_float_decoder(layers), bits, algo_config=settings)
    quantizer.process()
    return quantizer.model.model


def decoder_inputs(batch, seq, past, layers=2):
    """The last row is a token shorter, where there are several."""
    random = np.random.default_rng(seq)
    mask = np.ones((batch, past + seq), np.int64)
    mask[1:, -1] = 0
    caches = {
        f"{kind}{n}": random.standard_normal((batch, SHARED, past, HEAD), np.float32)
        for n in range(layers)
        for kind in ("key", "value")
    }
    return {"input_ids": random.integers(0, WORDS, (batch, seq)), "attention_mask": mask, **caches}


def optimized(kind, folder):
    """A tiny BERT or GPT-2, exported by tracing and fused by ONNX Runtime's optimizer."""
    import torch
    import transformers
    from onnxruntime.transformers.optimizer import optimize_model

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=WORDS, hidden_size=32, num_hidden_layers=2, num_attention_heads=4
    )
    config.update({"intermediate_size": 48, "initializer_range": 0.2, "use_cache": False})
    inner = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, input_ids, attention_mask):
            return self.inner(input_ids=input_ids, attention_mask=attention_mask)[0]

    names, path = ["input_ids", "attention_mask"], str(folder / f"{kind}.onnx")
    example = torch.ones(2, 5, dtype=torch.int64), torch.ones(2, 5, dtype=torch.int64)
    axes = {name: {0: "batch", 1: "seq"} for name in (*names, "hidden")}
    torch.onnx.export(
        Wrapper().eval(), example, path, input_names=names, output_names=["hidden"],
        dynamic_axes=axes, opset_version=17, dynamo=False,
    )  # fmt: skip
    return optimize_model(path, kind, num_heads=4, hidden_size=32, opt_level=0).model

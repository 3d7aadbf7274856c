"""Conversions to int4, judged in ONNX Runtime on inputs that they never saw."""

import json
from collections import Counter

import numpy as np
import pytest

from dltypes import check, convert_model
from dltypes.errors import UsageError
from dltypes.precision.int4.matrices import Setting
from dltypes.precision.int4.rounding import GPTQ, K_QUANT, NEAREST, rounded, values_of
from tests.precision.nets import conv_net, model_of, narrowed, normal, ran, worst_cosine
from tests.support.releases import since

pytestmark = since("onnxruntime", "1.23", "int4")


def ops_of(model):
    return Counter(node.op_type for node in model.graph.node)


def settings_of(model):
    nodes = (node for node in model.graph.node if node.op_type == "MatMulNBits")
    return {node.name: {a.name: a.i for a in node.attribute} for node in nodes}


def language_model(head="t = Transpose(table)  logits = MatMul(h, t)", **more):
    """Its table is its head too."""
    return model_of(
        f"""g (int64[n, s] input_ids) => (float[n, s, 200] logits) {{
            x = Gather(table, input_ids)  a = MatMul(x, w1)  b = Relu(a)  c = MatMul(b, w2)
            h = Add(x, c)  {head} }}""",
        table=TABLE,
        w1=(128, 512),
        w2=(512, 128),
        **more,
    )


TABLE = normal(200, 128) / 5
TEXT, UNSEEN_TEXT = (
    {"input_ids": np.random.default_rng(n).zipf(1.3, (32, 24)) % 200} for n in (1, 2)
)


def divergence(source, model, feeds):
    p, q = (ran(each, feeds)[0].astype(np.float64) for each in (source, model))
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (p, q))
    return (np.exp(p) * (p - q)).sum(-1).mean()


@pytest.mark.parametrize(
    "source",
    [language_model(), language_model("logits = MatMul(h, copy)", copy=TABLE.T.copy())],
    ids=["transposed", "copied"],
)
def test_a_tied_table_is_stored_once(source, tmp_path):
    result, measured = narrowed(source, TEXT, tmp_path, "int4")
    assert (ops_of(result)["MatMulNBits"], ops_of(result)["GatherBlockQuantized"]) == (3, 1)
    assert 8 * result.ByteSize() / (TABLE.size + 2 * 128 * 512) < 6
    ours = divergence(source, result, UNSEEN_TEXT)
    assert ours < 0.01
    assert measured.precision.kl_divergence == pytest.approx(ours, rel=0.5)
    assert check(result).models[0].verdict == "proved"


X, UNSEEN = ({"x": normal(128, 128, seed=seed)} for seed in (1, 2))


def test_the_bits_go_to_the_product_that_matters_most(tmp_path):
    source = model_of(
        """g (float[n, 128] x) => (float[n, 128] y) {
            a = MatMul(x, w1)  b = MatMul(x, w2)  c = MatMul(x, w3)  d = MatMul(x, w4)
            small = Sum(a, b, d)  faint = Mul(small, share)  y = Add(c, faint) }""",
        **dict.fromkeys(("w1", "w2", "w3", "w4"), (128, 128)),
        share=0.02,
    )
    result, _ = narrowed(source, X, tmp_path, "int4")
    bits = {name: own["bits"] for name, own in settings_of(result).items()}
    assert bits == {"MatMul_a": 4, "MatMul_b": 4, "MatMul_c": 8, "MatMul_d": 4}
    assert worst_cosine(ran(source, UNSEEN), ran(result, UNSEEN)) > 0.9999


@pytest.mark.parametrize(("rows", "transposed"), [(40, 0), (100, 1), (136, 1)])
def test_a_gemm_with_a_partial_block_keeps_its_factors(rows, transposed, tmp_path):
    source = model_of(
        f"""g (float[n, {rows}] x) => (float[n, 75] y) {{
            y = Gemm<transB = {transposed}, alpha = 0.5, beta = 2.0>(x, w, b) }}""",
        w=normal(*((75, rows) if transposed else (rows, 75))) / 6,
        b=normal(75) / 4,
    )
    seen, unseen = ({"x": normal(64, rows, seed=seed)} for seed in (1, 2))
    result, _ = narrowed(source, seen, tmp_path, "int4")
    assert ops_of(result)["MatMulNBits"] == 1
    want, have = ran(source, unseen)[0], ran(result, unseen)[0]
    assert np.linalg.norm(want - have) < 0.12 * np.linalg.norm(want)


@pytest.mark.parametrize("method", [NEAREST, K_QUANT, GPTQ])
@pytest.mark.parametrize("block", [16, 32, 128])
def test_each_method_stays_near_odd_blocks(method, block):
    matrix = normal(256, 8)
    matrix[:, 0], matrix[:, 1], matrix[:, 2] = 0, 0.5, -np.abs(matrix[:, 2]) - 3
    inputs = normal(512, 256, seed=2)
    inputs[:, 7] = 0
    blocks = rounded(matrix, Setting(4, block, method), inputs.T @ inputs)
    assert max(blocks.codes.max(), blocks.zeros.max()) <= 15
    errors = np.linalg.norm(values_of(blocks, 256) - matrix, axis=0)
    assert (errors <= 0.15 * np.linalg.norm(matrix, axis=0))[[0, 3, 4, 5, 6, 7]].all()
    if method != K_QUANT:
        assert (errors <= 0.15 * np.linalg.norm(matrix, axis=0)).all()


def test_a_kept_node_stays_and_a_model_without_matrices_is_refused(tmp_path):
    result, measured = narrowed(language_model(), TEXT, tmp_path, "int4", keep=["w1"])
    assert ([k.name for k in measured.precision.kept], ops_of(result)["MatMul"]) == (
        ["MatMul_a"],
        1,
    )
    result, measured = narrowed(conv_net(), {"x": normal(8, 3, 12, 12)}, tmp_path, "int4")
    assert result is None
    assert "no matrix product" in measured.findings[0].message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "onnx"}, "needs real inputs"),
        ({"to": "jax", "data": TEXT}, "ONNX Runtime's own ops"),
        ({"to": "onnx", "data": TEXT, "target": "tensorrt"}, "ONNX Runtime's own ops"),
        ({"to": "onnx", "data": TEXT, "cast_io": True}, "takes and returns floats"),
    ],
)
def test_what_int4_cannot_do_is_refused_at_once(options, message):
    with pytest.raises(UsageError, match=message):
        convert_model(language_model(), dtype="int4", **options)


def test_a_decoder_with_a_cache_is_judged_by_its_logits_and_timed_on_a_step(tmp_path):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=200, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    config.initializer_range = 0.1
    source = LlamaForCausalLM(config).eval()
    result = convert_model(source, tmp_path / "m.onnx", dtype="int4", data=TEXT)
    measured = json.loads(json.dumps(result.report.to_dict()))["models"][0]["precision"]
    assert measured["latency"]["measured_on"] == "a decoding step"
    assert measured["worst_cosine"] is None
    assert 0 < measured["kl_divergence"] < measured["budget"]["max_kl_divergence"]
    assert sum(measured["settings"].values()) == 9
    assert "past_key_values.0.key" in result.signature.inputs

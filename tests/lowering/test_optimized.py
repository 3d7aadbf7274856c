"""Whole models in ONNX Runtime's own ops convert with dynamic dims, and match the runtime."""

import warnings
from collections import Counter
from functools import cache

import jax
import numpy as np
import pytest

import dltypes
from tests.lowering import optimized
from tests.lowering.graphs import model_of
from tests.support import published
from tests.support.graphs import parsed
from tests.support.proofs import session_of
from tests.support.releases import since

TARGETS = ["torch", *(pytest.param(to, marks=pytest.mark.full) for to in ("jax", "tensorflow"))]
decoder = cache(optimized.decoder)


def assert_converts(model, to, calls, **options):
    result = dltypes.convert_model(model, to=to, **options)
    assert {"eager-only", "graph-unchecked"}.isdisjoint(f.code for f in result.report.findings)
    session, function = session_of(model), jax.jit(result.model) if to == "jax" else result.model
    for feeds in calls:
        inputs = list(feeds.values())
        outputs = function(*(inputs if to == "jax" else dltypes.convert(inputs, to, copy=True)))
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        for actual, wanted in zip(outputs, session.run(None, feeds), strict=True):
            actual = actual.detach() if to == "torch" else actual
            np.testing.assert_allclose(np.asarray(actual), wanted, 1e-4, 1e-4, strict=True)


def fused_ops(model):
    return Counter(node.op_type for node in model.graph.node if node.domain)


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize(
    ("bits", "symmetric"),
    [
        (4, False),
        *(pytest.param(*p, marks=pytest.mark.full) for p in [(4, True), (8, False), (8, True)]),
    ],
)
@since("onnxruntime", "1.32", "its own ops as they are now")
def test_a_quantized_decoder_takes_a_prompt_and_steps_from_its_cache(
    bits, symmetric, to, sample_size
):
    layers = sample_size(1, 2)
    model = decoder(bits, symmetric, layers)
    assert fused_ops(model)["MatMulNBits"] == 7 * layers + 1
    calls = [optimized.decoder_inputs(*s, layers) for s in [(3, 6, 0), (3, 1, 6), (1, 4, 9)]]
    assert_converts(model, to, calls, require=["past >= 0"], verify=sample_size(False, True))


def test_a_quantized_decoder_is_proved():
    (model,) = dltypes.check(decoder(4, False, 1)).models
    assert model.verdict == "proved"
    assert "total_seq == past + seq or past >= total_seq" in model.constraints


def tokens(batch, seq):
    mask = np.ones((batch, seq), np.int64)
    mask[1:, -1] = 0
    ids = np.random.default_rng(seq).integers(0, optimized.WORDS, (batch, seq))
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.full
@pytest.mark.parametrize("to", ["torch", "jax", "tensorflow"])
@pytest.mark.parametrize(("kind", "op"), [("bert", "Attention"), ("gpt2", "FastGelu")])
def test_a_model_that_the_optimizer_has_fused(kind, op, to, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        model = optimized.optimized(kind, tmp_path)
    assert fused_ops(model)[op] == 2
    assert_converts(model, to, [tokens(1, 2), tokens(3, 17)])


@pytest.mark.full
@pytest.mark.parametrize("to", ["torch", "jax", "tensorflow"])
def test_minilm_once_the_optimizer_has_fused_it(to):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(published.minilm(), "bert", 12, 384, opt_level=0).model
    assert fused_ops(model)["Attention"] == 6
    feeds = tokens(3, 17)
    assert_converts(model, to, [feeds | {"token_type_ids": feeds["attention_mask"] * 0}])


@pytest.mark.parametrize("to", TARGETS)
def test_fused_attention_continues_from_its_past(to):
    """As the optimizer writes a GPT-2 layer, and then a rotary layer."""
    body = """a, present = com.microsoft.Attention<num_heads=2, unidirectional=1>
        (x, W(8, 24), W(24), mask, past)
        h = com.microsoft.SkipLayerNormalization(x, a, W(8), W(8))
        first = Shape<start=3, end=4>(past)
        r = com.microsoft.RotaryEmbedding(h, first, W(64, 2), W(64, 2))
        y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(r, r, h, W(24))"""
    inputs = "float[b, n, 8] x, int32[b, t] mask, float[2, b, 2, p, 4] past"
    model = parsed(inputs, body, "float[b, n, 8] y, float[2, b, 2, t, 4] present")
    random = np.random.default_rng(0)
    calls = [
        {
            "x": random.standard_normal((b, n, 8), np.float32),
            "mask": np.int32(np.arange(n + p) != np.arange(b)[:, None] + 1),
            "past": random.standard_normal((2, b, 2, p, 4), np.float32),
        }
        for b, n, p in [(1, 1, 4), (3, 5, 2)]
    ]
    assert_converts(model, to, calls, require=["t == n + p"], verify=False)


def test_jax_joins_dims_that_only_a_limit_makes_equal():
    model = model_of("""g (float[n] x, float[p] past, float[t] mask) => (float[?] y)
        { joined = Concat<axis=0>(past, x) y = Add(joined, mask) }""")
    feeds = {name: np.arange(n, dtype="f4") for name, n in (("x", 2), ("past", 3), ("mask", 5))}
    assert_converts(model, "jax", [feeds], require=["t == n + p"], verify=False)
    findings = dltypes.convert_model(model, to="jax", verify=False).report.findings
    (message,) = (f.message for f in findings if f.code == "eager-only")
    assert "state that with --require" in message

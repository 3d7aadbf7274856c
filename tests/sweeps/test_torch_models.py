"""Faults of torch's exporter that its samples of single ops do not reach: those of the optimizer,
of free sizes and of random ops. Each module returns many results, since an export takes seconds."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

from dltypes import convert_model
from tests.support.models import module
from tests.sweeps import edges


def converted(results, inputs, **options):
    model = module(lambda self, x: results(x))
    proto = convert_model(model, to="onnx", inputs=[inputs], verify=False, **options).model
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    names = [port.name for port in session.get_outputs()]
    return proto, lambda x: dict(zip(names, session.run(None, {"x": x}), strict=True))


def faults(results, run, x):
    expected, actual = results(torch.tensor(x)), run(x)
    found = {name: edges.fault(np.asarray(expected[name]), actual[name]) for name in expected}
    return {name: fault for name, fault in found.items() if fault}


def test_the_optimizer_changes_no_result():
    def results(x):
        rows = torch.arange(3)
        return {
            "epsilon": x / (x.norm(dim=-1, keepdim=True) + 1e-8),
            "nearly_one": (x * 1.000004 - x) * 1e6,
            "two_clamps": x.clamp(0, 1).clamp(2, 3),
            "clamp_then_relu": x.clamp(-2, -1).relu(),
            "added_to_every_row": x.index_put((rows,), x, accumulate=True),
        }

    x = np.float32([[0, 0], [1, -2], [0.5, 4]])
    assert faults(results, converted(results, "f32[3, 2]")[1], x) == {}


def test_a_query_with_no_keys_gives_zero():
    def results(x):
        allowed = (x[:, :1, None, :, 0] > 0) & torch.ones(4, 4, dtype=torch.bool).tril()
        bias, attend = torch.where(allowed, 0.0, -math.inf), functional.scaled_dot_product_attention
        return {
            "bools": attend(x, x, x, allowed),
            "bias": attend(x, x, x, bias),
            "grouped": attend(x, x[:, :1], x[:, :1], allowed, enable_gqa=True),
            "one_head": attend(x[:, 0], x[:, 0], x[:, 0], allowed[:, 0], scale=-0.5),
        }

    x = np.random.default_rng(0).uniform(0.1, 1, (2, 2, 4, 8)).astype("f4")
    x[0, :, :2, 0] = -1  # Padded on the left.
    run = converted(results, "f32[b, 2, 4, 8]")[1]
    assert faults(results, run, x) == {}
    assert not run(x)["bools"][0, :, :2].any()


@pytest.fixture(scope="module")
def with_free_sizes():
    def results(x):
        n, picture = x.shape[-1], x[..., None].expand(-1, -1, -1, 2)
        return {
            "rounded_up": torch.ones(-(-n // 4)),
            "share": torch.ones(torch.sym_int(n * 0.29) + 1),
            "adaptive_mean": functional.adaptive_avg_pool1d(x, 3),
            "adaptive_max": functional.adaptive_max_pool2d(picture, (3, 1)),
            "nearest_to": functional.interpolate(x, 82),
            "nearest_by": functional.interpolate(x, scale_factor=1.1),
            "picture_by": functional.interpolate(picture, scale_factor=1.1),
            "tripled": functional.interpolate(x, scale_factor=3),
            "linear_by": functional.interpolate(x, scale_factor=2.3, mode="linear"),
            "not_squeezed": x.squeeze(1).squeeze(0),
            "running": x.logcumsumexp(-1),
        }

    return results, converted(results, "f32[1, 2, n]")[1]


def test_free_sizes_are_right_at_every_size(with_free_sizes):
    for n in range(1, 121):
        x = np.random.default_rng(n).uniform(1, 2, (1, 2, n)).astype("f4")
        assert faults(*with_free_sizes, x) == {}, n


def test_random_ops_draw_as_torchs_do():
    def results(x):
        weights = torch.tensor([8.0, 1, 1]).expand(x.shape[0], 3)
        drawn, ones = torch.multinomial(weights, 2), torch.ones_like(x)[:, None, None, None]
        return {
            "bernoulli": torch.bernoulli(x),
            "dropout": functional.dropout(x, 0.25, training=True),
            "attention": functional.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.25),
            "first_drawn": drawn[:, 0].float(),
            "repeats": (drawn[:, 0] == drawn[:, 1]).float(),
            "normal": torch.normal(x, x * 3),
            "exponential": torch.empty_like(x).exponential_(2),
            "whole": torch.randint_like(x, 2, 5),
        }

    x = np.full(40_000, 0.2, np.float32)
    torch.manual_seed(0)
    expected, actual = results(torch.tensor(x)), converted(results, "f32[40000]")[1](x)
    for name, want in expected.items():
        moments = [actual[name].mean(), actual[name].std()]
        np.testing.assert_allclose(moments, [want.mean(), want.std()], atol=0.04, err_msg=name)


def test_an_activation_inside_a_net_keeps_its_own_kernel():
    first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    net = torch.nn.Sequential(first, torch.nn.SiLU(), second, torch.nn.Sigmoid()).eval()
    proto = convert_model(net, to="onnx", inputs=["f32[n, 4]"], verify=False).model
    assert [node.op_type for node in proto.graph.node][:4] == ["Gemm", "Sigmoid", "Mul", "Gemm"]
    x = np.full((1, 4), 300, np.float32)
    (tail,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"input": x})
    np.testing.assert_allclose(tail, net(torch.tensor(x)).detach(), rtol=1e-3, atol=1e-37)

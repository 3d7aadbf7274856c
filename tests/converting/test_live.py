"""`convert_model` on live modules. Results are run in ONNX Runtime at sizes of the test's own."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.export import Dim

from dltypes import ConversionError, DLTypesError, convert_model
from tests.support.models import encoder, encoder_program, module, texts
from tests.support.releases import at_least
from tests.support.reports import codes

TOKENS = dict.fromkeys(["ids", "mask"], "int64[batch, seq]")


def assert_matches(conversion, model, **inputs):
    onnx.checker.check_model(conversion.model, full_check=True)
    session = onnxruntime.InferenceSession(conversion.model.SerializeToString())
    actual = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(model(**inputs))
    for want, have in zip(expected, actual, strict=True):
        np.testing.assert_allclose(have, want, atol=1e-5, rtol=1e-5, strict=True)


def refusal(*args, **kwargs):
    with pytest.raises(ConversionError) as caught:
        convert_model(*args, **kwargs)
    return caught.value.report.errors[0]


def test_a_module_keeps_its_names_dtypes_and_dims():
    conversion = convert_model(encoder(), to="onnx", inputs=TOKENS)
    assert texts(conversion.signature.inputs) == TOKENS
    assert texts(conversion.signature.outputs) == {
        "logits": "float32[batch, seq, 50]",
        "pooled": "float32[batch, 8]",
    }
    assert conversion.signature.to_dict()["assumed"] == ["seq <= 64"]
    assert (codes(conversion.report), conversion.report.models[0].verdict) == (
        ["lost-limit"],
        "tested",
    )
    inner = {
        d.dim_param for v in conversion.model.graph.value_info for d in v.type.tensor_type.shape.dim
    }
    assert inner == {"", "batch", "seq"}
    assert_matches(
        conversion, encoder(), ids=torch.randint(0, 50, (9, 33)), mask=torch.ones(9, 33).long()
    )


def test_an_exported_program_converts(tmp_path):
    conversion = convert_model(encoder_program(), tmp_path / "m.onnx", inputs={"ids": "any[b, n]"})
    assert onnx.load(tmp_path / "m.onnx") == conversion.model
    assert str(conversion.signature.inputs["mask"]) == "int64[b, n]"


def test_a_convolutional_net_converts_with_dynamic_height_and_width():
    layers = [
        torch.nn.Conv2d(3, 4, 3, 2),
        torch.nn.BatchNorm2d(4),
        torch.nn.MaxPool2d(2),
        torch.nn.Upsample(scale_factor=2),
    ]
    net = torch.nn.Sequential(*layers).eval()
    conversion = convert_model(net, to="onnx", inputs=["float32[batch, 3, h, w]"])
    assert codes(conversion.report) == ["lost-limit"]
    assert_matches(conversion, net, input=torch.randn(1, 3, 37, 50))


def test_example_tensors_and_dynamic_shapes_work_as_in_torch():
    model = module(lambda self, x, y, flag=False: torch.cat([x, y]).sum(1, keepdim=flag))
    x = torch.randn(3, 4)
    marks = {"x": {0: Dim("past")}, "y": {0: Dim("seq")}, "flag": None}
    conversion = convert_model(
        model, to="onnx", inputs={"x": x, "y": x, "flag": False}, dynamic_shapes=marks
    )
    assert texts(conversion.signature.outputs) == {"output_0": "float32[past + seq]"}
    assert codes(conversion.report) == ["fixed-argument"]
    assert_matches(conversion, model, x=torch.randn(1, 4), y=torch.randn(6, 4))


def test_every_output_gets_a_value_and_a_name_of_its_own():
    def forward(self, x, more):
        y = x + more["terms"][0]
        return {
            "x": x,
            "add": y * 2,
            "y": y,
            "same": y,
            "none": None,
            "weight": self.w,
            "n": x.shape[0],
        }

    model = module(forward, w=torch.nn.Parameter(torch.ones(2)))
    conversion = convert_model(model, to="onnx", inputs={"x": "f32[n]", "more.terms.0": "f32[n]"})
    assert list(conversion.signature.inputs) == ["x", "more.terms.0"]
    assert list(conversion.signature.outputs) == ["x_out", "add", "y", "same", "weight", "n"]
    assert codes(conversion.report) == ["renamed-output"]
    onnx.checker.check_model(conversion.model, full_check=True)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float64", "uint8", "bool"])
def test_a_dtype_is_kept_and_verified(name):
    conversion = convert_model(module(lambda self, x: x.T), to="onnx", inputs=[f"{name}[a, b]"])
    assert texts(conversion.signature.outputs) == {"output_0": f"{name}[b, a]"}


def test_a_dtype_that_the_exporter_would_change_is_refused():
    error = refusal(module(lambda self, x: torch.fft.fft(x)), to="onnx", inputs=["f32[n, 8]"])
    assert (error.code, "complex64 into float32" in error.message) == ("export-failed", True)


def test_the_module_and_torchs_state_are_left_as_they_were():
    net = torch.nn.Sequential(
        torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.ReLU(inplace=True)
    )
    net[2].eval()
    state, seed = {k: v.clone() for k, v in net.state_dict().items()}, torch.get_rng_state()
    conversion = convert_model(net, to="onnx", inputs=["f32[n, 4]"])
    assert codes(conversion.report) == ["eval-mode"]
    assert [part.training for part in net.modules()] == [True, True, True, False]
    torch.testing.assert_close(net.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), seed)


def test_a_model_that_keeps_state_is_refused():
    model = module(lambda self, x: x + self.calls.add_(1), calls=torch.nn.Buffer(torch.zeros(1)))
    assert refusal(model, to="onnx", inputs=["f32[n]"]).code == "lost-state"
    assert model.calls == 0


def test_a_random_output_is_reported_as_not_compared():
    noisy = module(lambda self, x: x + torch.rand_like(x)).eval()
    report = convert_model(noisy, to="onnx", inputs=["f32[n]"]).report
    assert [finding.code for finding in report.findings] == ["random-output"]
    assert report.models[0].verdict == "unchecked"


def test_an_op_that_onnx_lacks_is_named():
    error = refusal(
        module(lambda self, x: torch.linalg.matrix_exp(x)), to="onnx", inputs=["f32[3, 3]"]
    )
    assert (error.code, "matrix_exp" in error.message) == ("export-failed", True)


def differs_at_one(self, x):
    # Tracing takes every size to be 2 or more, and so never sees this branch.
    return x * 2 if x.shape[0] == 1 else x


def test_a_mismatch_at_size_one_writes_nothing_and_keeps_the_old_file(write):
    old = write("m.onnx", b"old")
    error = refusal(module(differs_at_one), old, inputs=["f32[n]"], force=True)
    assert (error.code, error.where, error.witness) == ("output-mismatch", "output_0", {"n": 1})
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"old", [old])


def test_require_rules_out_sizes_and_the_file_records_it():
    conversion = convert_model(
        module(differs_at_one), to="onnx", inputs=["f32[n]"], require="n >= 2"
    )
    assert conversion.signature.to_dict()["assumed"] == ["n >= 2"]


def test_without_verification_the_report_says_so():
    report = convert_model(
        module(differs_at_one), to="onnx", inputs=["f32[n]"], verify=False
    ).report
    assert (codes(report), report.models[0].verdict) == (["unverified", "lost-limit"], "unchecked")


def test_a_model_that_needs_real_inputs_says_so_and_takes_them():
    def forward(self, x):
        torch._assert_async((x > 100).all(), "too small")
        return x.log()

    options = {"to": "onnx", "inputs": ["f32[n]"]}
    assert "--data" in refusal(module(forward), **options).hint
    report = convert_model(
        module(forward), data={"x": np.float32([101, 500, 200])}, **options
    ).report
    assert {1, 3} < {trial.sizes["n"] for trial in report.models[0].comparisons}
    assert codes(report) == []


def test_weights_too_large_to_embed_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("dltypes.ir.serialize.MAX_EMBEDDED_BYTES", 100)
    older = tmp_path / "m.onnx.data"
    older.write_bytes(b"an older model's weights")
    model = torch.nn.Linear(64, 64).eval()
    conversion = convert_model(model, tmp_path / "m.onnx", inputs=["f32[n, 64]"])
    assert sorted(f.name for f in tmp_path.iterdir()) == ["m.onnx", "m.onnx.1.data", "m.onnx.data"]
    assert older.read_bytes() == b"an older model's weights"
    assert_matches(conversion, model, input=torch.randn(2, 64))
    onnxruntime.InferenceSession(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (encoder, {"to": "onnx"}, "nothing says what it takes"),
        (encoder, {"inputs": TOKENS}, "target format"),
        (encoder, {"to": "coreml", "inputs": TOKENS}, "cannot convert to coreml"),
        (encoder, {"to": "onnx", "inputs": {"idz": "i64[n]"}}, "did you mean `ids`"),
        (encoder, {"to": "onnx", "inputs": {"ids": "i64[n]"}}, "missing a required argument"),
        (encoder, {"to": "onnx", "inputs": TOKENS, "require": "sq <= 4"}, "did you mean `seq`"),
        (lambda: np.ones(2), {"to": "onnx"}, "cannot convert a ndarray"),
    ],
)
def test_a_wrong_call_is_named(source, options, cause):
    with pytest.raises(DLTypesError, match=cause):
        convert_model(source(), **options)


def test_eval_mode_is_entered_and_left_through_the_modules_own_train():
    class Scaled(torch.nn.Module):
        factor = 2.0

        def train(self, mode=True):
            self.factor = 2.0 if mode else 1.0
            return super().train(mode)

        def forward(self, x):
            self.last = x
            return x * self.factor

    model = Scaled()
    conversion = convert_model(model, to="onnx", inputs=["f32[n]"])
    assert (model.training, model.factor, hasattr(model, "last")) == (True, 2.0, False)
    assert_matches(conversion, model.eval(), x=torch.ones(3))


def test_a_model_that_rewrites_its_parameters_is_refused_and_left_alone():
    model = torch.nn.Embedding(5, 3, max_norm=0.5).eval()
    before = model.weight.detach().clone()
    finding = refusal(model, to="onnx", inputs=["i64[n]"])
    assert finding.code == ("lost-state" if at_least("torch", "2.9") else "export-failed")
    assert "updates `weight` on every call" in finding.message
    assert torch.equal(model.weight, before)


def test_torchs_transformer_converts_with_a_padding_mask_at_every_size():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    inputs = {"src": "f32[b, s, 8]", "src_key_padding_mask": "bool[b, s]"}
    report = convert_model(
        torch.nn.TransformerEncoder(layer, 1).eval(), to="onnx", inputs=inputs
    ).report
    assert codes(report) == []
    assert {"b": 1, "s": 1} in [trial.sizes for trial in report.models[0].comparisons]


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_net_keeps_its_length_dynamic(kind):
    model = kind(4, 5, batch_first=True).eval()
    conversion = convert_model(model, to="onnx", inputs=["f32[b, s, 4]"])
    assert str(conversion.signature.outputs["output_0"]) == "float32[b, s, 5]"
    assert_matches(conversion, model, input=torch.randn(2, 23, 4))


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        (lambda self, x: x.argsort(-1), "i64[n, 300]"),
        (lambda self, x: torch.topk(x.relu(), 3), "f32[n, 6]"),
        (lambda self, x: torch.nn.functional.tanhshrink(x * 1e-5), "f32[n]"),
    ],
    ids=["argsort", "topk", "tiny"],
)
def test_a_weak_match_is_a_warning_and_no_refusal(forward, inputs):
    assert codes(convert_model(module(forward), to="onnx", inputs=[inputs]).report) == [
        "inconclusive"
    ]


def test_a_size_that_only_the_tracer_ruled_out_is_tested_and_not_recorded():
    conversion = convert_model(module(lambda self, x: x[1:] + 1), to="onnx", inputs=["f32[n]"])
    assert conversion.signature.assumed == ()
    assert {"n": 2} in [trial.sizes for trial in conversion.report.models[0].comparisons]


def test_a_failed_trace_prints_nothing(capfd):
    error = refusal(
        module(lambda self, x: x * 2 if x.sum() > 0 else x), to="onnx", inputs=["f32[n]"]
    )
    assert (error.code, capfd.readouterr()) == ("export-failed", ("", ""))


def test_data_may_be_torch_tensors_of_any_kind():
    data = {"x": torch.ones(3, dtype=torch.bfloat16, requires_grad=True)}
    conversion = convert_model(module(lambda self, x: x.float()), to="onnx", data=data)
    assert texts(conversion.signature.inputs) == {"x": "bfloat16[3]"}

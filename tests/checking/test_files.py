"""Checks of real files, across formats."""

import json

import numpy as np
import pytest
import torch
from torch.export import Dim

from dltypes import check, signature, spec
from tests.support.models import module, save_program


def test_an_onnx_export_stands_in_for_its_program(files):
    report = check(files("onnx"), against=files("pt2"), strict=True)
    assert report.ok
    assert (report.models[0].verdict, report.findings) == ("proved", ())


def test_a_program_with_a_limit_does_not_stand_in_for_an_export_that_declares_none(files):
    assert check(
        files("pt2"), against=files("onnx"), strict=True
    ).ok  # Its graph has the limit too.
    (finding,) = check(files("pt2"), against=signature(files("onnx"))).findings
    assert (finding.code, finding.witness["seq"]) == ("dim-range", 65)
    inputs = [torch.ones(spec(text).shape, dtype=torch.int64) for text in finding.example.values()]
    with pytest.raises((AssertionError, RuntimeError), match="Guard failed|to be <= 64"):
        torch.export.load(files("pt2")).module()(*inputs)


@pytest.mark.parametrize(
    ("new", "old"),
    [
        ("tflite", "savedmodel"),
        ("savedmodel", "tflite"),
        ("savedmodel", "keras"),
        ("npz", "safetensors"),
    ],
)
def test_one_model_in_two_formats_agrees(new, old, files):
    assert check(files(new), against=files(old), strict=True).ok


def test_a_keras_file_proves_its_outputs(files):
    report = check(files("keras"), against=files("savedmodel"))
    assert (report.findings, report.models[0].verdict) == ((), "proved")


def test_a_jax_export_is_matched_by_order_and_proved(files, write):
    contract = """version = 1
    require = ["n <= 16", "n % {} == 0"]
    inputs = {{x = "f32[1, n, 4]", ids = "i32[1, n]", scale = "bf16[]"}}
    outputs = {{y = "f32[1, n, 5]", "more.0" = "f32[1, 2*n, 4]"}}"""
    assert (
        check(files("jax"), against=write("a.toml", contract.format(8))).models[0].verdict
        == "proved"
    )
    (finding,) = check(files("jax"), against=write("b.toml", contract.format(2))).findings
    assert (finding.code, finding.witness["s"]) == ("dim-range", 2)


def test_weights_are_held_to_older_weights(files, tmp_path):
    np.savez(tmp_path / "new.npz", weights=np.ones((4, 3), "f"), steps=np.zeros(6, "i4"))
    report = check(tmp_path / "new.npz", against=files("safetensors"))
    assert [f.code for f in report.findings] == [
        "missing-parameter",
        "dtype-mismatch",
        "dim-mismatch",
    ]
    assert "`weights`" in report.findings[0].hint


def test_weights_do_not_stand_in_for_a_model(files):
    assert {f.code for f in check(files("npz"), against=files("onnx")).findings} == {
        "missing-input",
        "missing-output",
    }


FROM_ONE = signature(inputs={"x": "float32[batch, 4]"})


def exported_from_two(path, forward):
    return save_program(path, module(forward), (torch.ones(3, 4),), ({0: Dim.DYNAMIC},))


def test_a_stored_minimum_of_two_is_run_at_one_before_it_is_believed(tmp_path):
    report = check(
        exported_from_two(tmp_path / "m.pt2", lambda self, x: x + 1), against=FROM_ONE, strict=True
    )
    assert (report.findings, report.models[0].verdict) == ((), "tested")


def test_a_program_that_does_fail_at_one_is_an_error(tmp_path):
    path = exported_from_two(tmp_path / "m.pt2", lambda self, x: x.squeeze(0).sum(1))
    (finding,) = check(path, against=FROM_ONE).findings
    assert (finding.code, finding.example) == ("dim-range", {"x": "float32[1, 4]"})


def test_without_torch_the_stored_minimum_is_unproved(tmp_path, write, run_without):
    path = exported_from_two(tmp_path / "m.pt2", lambda self, x: x + 1)
    contract = write("c.toml", 'version = 1\n[inputs]\nx = "float32[batch, 4]"')
    result = run_without(["torch"], "check", path, "--against", contract, "--format", "json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.returncode, finding["code"]) == (0, "unproved")
    assert "pip install torch" in finding["message"]


@pytest.mark.parametrize(
    ("forward", "failing"),
    [
        (lambda self, x: x[:, -2], "float32[2, 1]"),
        (lambda self, x: x.sum(1, True).squeeze(), "float32[1, 2]"),
    ],
    ids=["index", "squeeze"],
)
def test_a_declared_size_of_one_is_run_too_since_it_was_not_traced(forward, failing):
    marks = ({0: Dim("batch"), 1: Dim("seq")},)
    program = torch.export.export(module(forward), (torch.ones(3, 4),), dynamic_shapes=marks)
    inputs = {"x": "f32[batch, seq]"}
    (finding,) = check(program, against=signature(inputs=inputs)).findings
    assert (finding.code, finding.example) == ("dim-range", {"x": failing})
    from_two = signature(inputs=inputs, require=["batch >= 2", "seq >= 2"])
    assert check(program, against=from_two).models[0].verdict == "proved"


def test_outputs_pair_by_order_whatever_torch_calls_its_nodes():
    def program(forward):
        model = module(forward, a=torch.nn.Linear(4, 2), b=torch.nn.Linear(4, 7))
        return torch.export.export(model, (torch.ones(3, 4),))

    old = torch.onnx.export(program(lambda self, x: (self.a(x), self.b(x))), verbose=False).model
    assert check(program(lambda self, x: (self.b(x), self.a(x))[::-1]), against=old).ok
    assert not check(program(lambda self, x: (self.a(x), self.b(x))[::-1]), against=old).ok


def test_a_changed_fixed_argument_is_an_error():
    model = module(lambda self, x, n: x * n)
    old, new = (torch.export.export(model, (torch.ones(3), n)) for n in (2, 3))
    assert [finding.code for finding in check(new, against=old).findings] == ["changed-argument"]


def test_nothing_is_proved_against_a_model_that_stores_no_interface(files):
    assert not check(files("jax"), against=torch.nn.Linear(2, 2), strict=True).ok


def test_where_one_side_has_no_names_and_the_other_no_order_types_decide(files):
    positional = signature(inputs=["f32[b, t, 4]", "i32[b, 3]"])
    assert list(signature(files("savedmodel")).inputs) == ["ids", "image"]
    assert check(files("savedmodel"), against=positional).ok

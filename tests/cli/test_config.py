"""Bare `dltypes check`, which reads `[tool.dltypes]`."""

import json

import onnx
import pytest

from tests.support.graphs import parsed

CONTRACT = 'version = 1\nrequire = ["n <= 8"]\n[inputs]\nx = "float32[n, 2, 2]"\n'
CONFIG = """\
[project]
name = "modèle"

[tool.dltypes]
models = ["models/**/*.onnx"]
against = "contract.toml"
targets = ["tensorrt"]

[[tool.dltypes.group]]
models = "odd/det[1].onnx"
targets = ["onnxruntime-cuda"]
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, op in {
        "models/a.onnx": "Relu",
        "models/deep/b.onnx": "Abs",
        "models/.cache/c.onnx": "Det",
        "odd/det[1].onnx": "Det",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(parsed("float[n, 2, 2] x", f"y = {op}(x)", opset=18), tmp_path / name)
    (tmp_path / ".git").mkdir()
    (tmp_path / "contract.toml").write_text(CONTRACT)
    (tmp_path / "pyproject.toml").write_text(CONFIG, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def checked(run, *arguments):
    result = run("check", "--format", "json", *arguments)
    return result.exit_code, json.loads(result.stdout)


def asked(report):
    return {m["file"]: [target["name"] for target in m["targets"]] for m in report["models"]}


def test_each_group_is_checked_with_its_own_settings(project, run, validate):
    status, report = checked(run)
    assert asked(validate("report", report)) == {
        "models/a.onnx": ["tensorrt"],
        "models/deep/b.onnx": ["tensorrt"],
        "odd/det[1].onnx": ["onnxruntime-cuda"],
    }
    assert (status, [f["code"] for f in report["findings"]]) == (0, ["cpu-fallback"])
    assert report["models"][0]["targets"][0]["profile"]["max"] == {"x": [8, 2, 2]}


def test_it_is_found_from_a_subfolder_and_not_beyond_the_repository(project, run, monkeypatch):
    (project / "models" / "pyproject.toml").write_text("[tool.other]")
    monkeypatch.chdir(project / "models")
    assert list(asked(checked(run)[1]))[-1] == "../odd/det[1].onnx"
    (project / "models" / ".git").mkdir()
    result = run("check")
    assert (result.exit_code, "[tool.dltypes]" in result.stderr) == (2, True)


def test_a_flag_overrides_it_and_a_named_model_leaves_it_out(project, run):
    assert checked(run, "--target", "tensorrt")[0] == checked(run, "--strict")[0] == 1
    report = checked(run, "models/a.onnx", "--target", "onnxruntime-cuda")[1]
    assert asked(report) == {"models/a.onnx": ["onnxruntime-cuda"]}


def test_an_ignored_code_passes_but_is_counted_and_proves_nothing(project, run, write, validate):
    head = '[tool.dltypes]\nmodels = ["odd/*"]\nagainst = "contract.toml"\nstrict = true\n'
    write("pyproject.toml", head + 'targets = ["tensorrt", "onnxruntime-cuda"]\n')
    assert checked(run)[0] == 1
    with (project / "pyproject.toml").open("a") as file:
        file.write('ignore = ["target-unsupported", "cpu-fallback"]')
    status, report = checked(run)
    assert (status, validate("report", report)["findings"], len(report["ignored"])) == (0, [], 2)
    assert report["models"][0]["verdict"] == "unchecked"
    assert run("check").stdout.endswith("ok odd/det[1].onnx: 2 ignored; no other error\n")


def test_a_bad_contract_stops_only_its_own_group(project, run, write):
    write("pyproject.toml", CONFIG + 'against = "gone.toml"')
    status, report = checked(run)
    assert (status, len(report["models"])) == (2, 2)
    assert [(f["code"], f["file"]) for f in report["findings"]] == [("not-checked", "gone.toml")]


def test_it_reads_what_windows_saves(project, run, write):
    expected = checked(run)
    write("pyproject.toml", CONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    assert checked(run) == expected
    write("pyproject.toml", CONFIG.encode("utf-16"))
    assert checked(run) == expected
    write("pyproject.toml", CONFIG.encode() + b"# caf\xe9")
    assert "save it as UTF-8" in run("check").stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it names no models"),
        ('model = ["a"]', "did you mean `models`"),
        ('models = ["odd/*"]\ncontract = "c"', "in `against`"),
        ('models = ["odd/*"]\ntrust = true', "--trust"),
        ('models = ["odd/*", "model/*.onnx"]', "`model/*.onnx` in `models` matches no file"),
        ("models = ['odd\\*.onnx']", "write `/`"),
        ('models = ["a\\u0000"]', "zero byte"),
        ("models = [1]", "not a list of names"),
        ('models = ["odd/*"]\nagainst = ["a", "b"]', "not one name"),
        ('models = ["odd/*"]\ntargets = ["tensorRT"]', "did you mean `tensorrt`"),
        ('models = ["odd/*"]\nignore = ["float-64"]', "did you mean `float64`"),
        ('models = ["odd/*"]\nignore = ["not-checked"]', "cannot be ignored"),
        ('models = ["odd/*"]\nstrict = "yes"', "true or false"),
        ('[tool.dltypes.group]\nmodels = ["odd/*"]', "[[tool.dltypes.group]]"),
        ('[[tool.dltypes.group]]\ndata = "d"', "group 1 of [tool.dltypes]: it names no models"),
        ("models = [", "not valid TOML"),
        ('models =\xa0["a"]', r'the line `models =\xa0["a"]`'),
    ],
)
def test_a_mistake_in_it_is_a_clear_error(text, words, project, run, write):
    write("pyproject.toml", f"[tool.dltypes]\n{text}")
    result = run("check")
    assert (result.exit_code, result.stdout, result.stderr.count("error:")) == (2, "", 1)
    assert words in result.stderr


def test_each_model_is_held_to_the_contract_of_its_own_name(project, run):
    (project / "pyproject.toml").write_text(
        '[tool.dltypes]\nmodels = ["models/**/*.onnx"]\nagainst = "{stem}.toml"'
    )
    (project / "a.toml").write_text(CONTRACT)
    (project / "b.toml").write_text(CONTRACT.replace("float32", "float16"))
    report = json.loads(run("check", "--format", "json").stdout)
    assert [each["verdict"] for each in report["models"]] == ["proved", "failed"]

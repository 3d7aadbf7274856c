import json
import re
from importlib import metadata
from pathlib import Path

import pytest

import dltypes
from dltypes.core.codes import CODES
from dltypes.core.dtype import DTYPES
from tests.support import graphs
from tests.support.models import WRITERS
from tests.support.releases import since

EVERYTHING = """numpy ml_dtypes torch jax jaxlib tensorflow keras onnx onnx_ir onnxruntime google
    h5py safetensors flatbuffers sympy rich""".split()


@pytest.mark.parametrize("kind", WRITERS)
def test_inspect_and_check_need_no_framework(kind, files, run, run_without, validate):
    result = run_without(EVERYTHING, "inspect", files(kind), "--format", "json")
    assert (result.returncode, result.stderr) == (0, "")
    assert validate("signature", json.loads(result.stdout))["format"] == kind
    result = run_without(
        EVERYTHING, "check", files(kind), "--against", files(kind), "--format", "json"
    )
    assert validate("report", json.loads(result.stdout))["ok"]


@since("torch", "2.9", "files that name tied weights")
def test_inspect_shows_inputs_outputs_ranges_and_parameters(files, run):
    lines = [" ".join(line.split()) for line in run("inspect", files("pt2")).stdout.splitlines()]
    count = 50 * 8 + 64 * 8 + 50
    for line in (
        "ids int64[ids_0, ids_1]",
        "pooled float32[ids_0, 8]",
        "ids_1 <= 64",
        f"float32 {count} 3.8 KiB 3 tensors",
    ):
        assert line in lines


def test_check_exits_1_with_the_witness_and_the_fix(files, write, run, validate):
    contract = write("c.toml", 'version = 1\n[inputs]\nids = "i64[b, n]"\nmask = "i64[b, n]"')
    result = run("check", files("pt2"), "--against", contract)
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        f"error[dim-range] {files('pt2')}: the model needs `n <= 64`, "
        "which the contract does not ensure",
        "  fails  ids = int64[1, 65], mask = int64[1, 65]",
        "  fix    add `n <= 64` to the contract's `require`, or export the model for a wider range",
        f"failed {files('pt2')}: 1 error",
    ]
    report = validate(
        "report",
        json.loads(run("check", files("pt2"), "--against", contract, "--format", "json").stdout),
    )
    assert report["models"][0]["symbols"]["ids_1"]["axis"] == 1
    assert report["findings"][0]["witness"] == {"ids_0": 1, "ids_1": 65, "b": 1, "n": 65}


def test_strict_fails_on_an_unproved_clause(files, write, run):
    contract = write("c.toml", 'version = 1\nindependent = ["no_such_dim"]')
    arguments = ["check", files("onnx"), "--against", contract]
    assert (run(*arguments).exit_code, run(*arguments, "--strict").exit_code) == (0, 1)


def test_one_unreadable_model_does_not_stop_the_others(files, write, run):
    result = run("check", write("bad.onnx", b""), files("onnx"), "--format", "json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], len(report["models"])) == (2, False, 1)
    assert report["findings"][0]["code"] == "not-checked"


def test_a_contract_given_as_the_model_is_pointed_to_against(write, run):
    result = run("check", write("c.toml", "version = 1\n[inputs]"))
    assert (result.exit_code, "--against" in result.stderr) == (2, True)


def test_names_from_a_file_stay_text(tmp_path, write, run):
    name = "a\x1b[2J\r\n::error::\u202e[red]"
    path = graphs.save(tmp_path / "m.onnx", [graphs.value(name, graphs.FLOAT, [1])], [])
    for result in (
        run("inspect", path),
        run("check", path, "--against", write("c.toml", "version = 1\n[inputs]")),
    ):
        assert r"a\x1b[2J\r\n::error::\u202e[red]" in result.stdout
    assert json.loads(run("inspect", path, "--format", "json").stdout)["inputs"][0]["name"] == name


def test_explain_shows_a_dtype_in_every_framework(run):
    text = run("explain", "BF16").stdout
    for expected in (
        "3.3895314e+38",
        "0.0078125",
        "torch.bfloat16",
        "TensorProto.BFLOAT16",
        "BF16",
    ):
        assert expected in text
    assert "none; float16 holds it" in run("explain", "float8_e4m3").stdout


@pytest.mark.parametrize("topic", [*CODES, *DTYPES])
def test_explain_knows_every_code_and_dtype(topic, run):
    assert topic in run("explain", topic).stdout
    assert topic in run("explain").stdout
    document = json.loads(
        run("explain", topic, "--format", "json").stdout, parse_constant=pytest.fail
    )
    assert topic in (document.get("code"), document.get("name"))


def test_explain_suggests_what_was_meant(run):
    result = run("explain", "dim-rnage")
    assert (result.exit_code, "did you mean `dim-range`" in result.stderr) == (2, True)


def test_every_code_in_use_is_documented_and_every_documented_one_is_in_use():
    root = Path(dltypes.__file__).parents[1]
    paths = [
        p
        for top in ("dltypes", "adapters")
        for p in (root / top).rglob("*.py")
        if p.parent.name != "codes"
    ]
    source = "".join(path.read_text() for path in paths)
    assert set(re.findall(r'(?:Finding|_fail|_mismatch)\(\s*"([a-z-]+)"', source)) <= set(CODES)
    built = {"missing-input", "missing-parameter"}
    assert {code for code in CODES if f'"{code}"' not in source} == built


def test_doctor_shows_versions_and_devices(run):
    import jax

    packages = {
        p["name"]: p for p in json.loads(run("doctor", "--format", "json").stdout)["packages"]
    }
    for name, device in {
        "torch": "cpu",
        "jax": str(jax.devices("cpu")[0]),
        "onnxruntime": "CPUExecutionProvider",
    }.items():
        assert (packages[name]["version"], packages[name]["problem"]) == (
            metadata.version(name),
            None,
        )
        assert device in packages[name]["devices"]
    assert "CPU:0" in packages["tensorflow"]["devices"]


def test_doctor_works_with_nothing_installed(run_without):
    result = run_without(EVERYTHING, "doctor")
    assert result.returncode == 0
    assert re.search(r"torch +not installed", result.stdout)

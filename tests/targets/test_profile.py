"""TensorRT profiles. Brute force says which sizes are allowed, and a shell reads the command."""

import itertools
import json
import subprocess

import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dltypes import check, signature
from dltypes.checking.profile import profile_of
from tests.support import graphs
from tests.support.graphs import parsed

LIMITS = st.sampled_from(
    [
        "a % 4 == 0",
        "b % 3 == 1",
        "a >= 3",
        "a + b <= 15",
        "a * b <= 40",
        "a == b",
        "a == 2*b",
        "a <= b",
        "a + b == 12",
        "a == 1 or a == b",
        "a != 12",
    ]
)


def profiled(model, inputs=None, require=()):
    contract = inputs and signature(inputs=inputs, require=require)
    report = check(model, against=contract, target="tensorrt")
    return report.models[0].targets[0], [f for f in report.findings if f.target]


@settings(max_examples=settings().max_examples // 8)
@given(st.lists(LIMITS, max_size=3))
@example(["a * b <= 40", "a <= b"])
def test_each_point_is_allowed_and_the_profile_is_whole_unless_it_says_otherwise(limits):
    pairs = itertools.product(range(1, 13), repeat=2)
    allowed = {(a, b) for a, b in pairs if all(eval(c, {"a": a, "b": b}) for c in limits)}
    if not allowed:
        return
    require = [*limits, "a <= 12", "b <= 12"]
    model = signature(inputs={"x": "f32[a, b]", "y": "f32[2*a + b, 3]"}, require=require)
    profile, findings = profile_of(model, None)
    low, middle, high = points = [shapes["x"] for shapes in (profile.min, profile.opt, profile.max)]
    for shapes in (profile.min, profile.opt, profile.max):
        a, b = shapes["x"]
        assert shapes["y"] == (2 * a + b, 3)
    assert set(points) <= allowed
    assert all(x <= y <= z for x, y, z in zip(low, middle, high, strict=True))
    outside = {p for p in allowed if not all(low[i] <= p[i] <= high[i] for i in range(2))}
    assert [f.code for f in findings] == ["partial-profile"] * bool(outside)
    assert all((f.witness["a"], f.witness["b"]) in outside for f in findings)
    corners = {tuple(map(extreme, zip(*allowed, strict=True))) for extreme in (min, max)}
    assert bool(outside) == (not corners <= allowed)


def test_the_graphs_own_limits_narrow_the_contracts_ranges():
    model = parsed("float[b, n] x", "y = Reshape(x, [0, -1, 16])", opset=20)
    result, findings = profiled(model, {"x": "f32[batch, len]"}, ["batch <= 8", "len <= 1000"])
    assert result.profile.to_dict() == {
        "min": {"x": [1, 16]},
        "opt": {"x": [4, 496]},
        "max": {"x": [8, 992]},
    }
    assert findings == []


def test_a_cache_may_be_empty_and_a_shared_maximum_is_split_evenly():
    model = parsed(
        "float[past] k, float[seq] x, float[total] m",
        "a = Concat<axis = 0>(k, x) y = Add(a, m)",
        opset=20,
    )
    inputs = {"k": "f32[p]", "x": "f32[s]", "m": "f32[p + s]"}
    result, findings = profiled(model, inputs, ["0 <= p <= 96", "s <= 32"])
    assert (result.profile.min, findings) == ({"k": (0,), "x": (1,), "m": (1,)}, [])
    assert result.profile.max == {"k": (96,), "x": (32,), "m": (128,)}
    result, (finding,) = profiled(model, inputs, ["p >= 0", "p + s <= 128"])
    (past,), (seq,), (total,) = result.profile.max.values()
    assert (finding.code, total, past + seq, abs(past - seq) <= 2) == (
        "partial-profile",
        128,
        128,
        True,
    )


def test_an_unbounded_dim_is_a_finding_in_the_contracts_words():
    model = parsed("float[b, n] x", "y = Relu(x)", opset=20)
    result, (finding,) = profiled(model, {"x": "f32[batch, len]"}, ["len <= 9"])
    assert (result.profile, result.command, finding.code) == (None, None, "unbounded-dim")
    assert (finding.severity, finding.message.split(",")[0]) == ("error", "`batch`")
    assert len(profiled(model)[1]) == 2


def test_a_static_model_gets_no_shape_flags_and_a_pinned_dim_does():
    static = profiled(parsed("float[2] x", "y = Relu(x)", opset=20))[0]
    assert static.command == "trtexec --onnx=model.onnx --saveEngine=model.engine"
    model = parsed("float[n] x, float[2] c", "y = Concat<axis = 0>(x, c)", opset=20)
    pinned = profiled(model, {"x": "f32[4]", "c": "f32[2]"})[0]
    assert pinned.command.endswith(" --minShapes=x:4 --optShapes=x:4 --maxShapes=x:4")


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("x $(touch made) `touch made`;", "x $(touch made) `touch made`;"),
        ("input:0", "'input:0'"),
        ("a,b", None),
        ("it's", None),
        ("a\nb", None),
    ],
)
def test_a_shell_hands_trtexec_each_name_as_it_is(name, spelled, tmp_path, run, write, validate):
    path = tmp_path / "my model's $HOME.onnx"
    value = graphs.value(name, graphs.FLOAT, ["n"])
    onnx.save(graphs.model([value], [value]), path)
    text = f'version = 1\nrequire = ["n <= 7"]\n[inputs]\n{json.dumps(name)} = "f32[n]"'
    arguments = ["check", path, "--against", write("c.toml", text), "--target", "tensorrt"]
    report = validate("report", json.loads(run(*arguments, "--format", "json").stdout))
    (result,) = report["models"][0]["targets"]
    assert result["profile"]["max"] == {name: [7]}
    if spelled is None:
        assert (result["command"], report["findings"][0]["code"]) == (None, "target-risk")
        return
    assert f"  {result['command']}" in run(*arguments).stdout.splitlines()
    script = f"trtexec() {{ printf '%s\\n' \"$@\"; }}; {result['command']}"
    assert subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True).splitlines() == [
        f"--onnx={path}",
        f"--saveEngine={path.with_suffix('.engine')}",
        *(f"--{point}Shapes={spelled}:{n}" for point, n in (("min", 1), ("opt", 4), ("max", 7))),
    ]
    assert not (tmp_path / "made").exists()

"""Each clause catches models that leak, at their node, and passes their twins."""

import json

import numpy as np
import onnx
import pytest

import dltypes
from dltypes.behaviour.naming import naming_of
from dltypes.behaviour.verdicts import Tests as Runs
from dltypes.checking.behaviours import _without_running
from dltypes.errors import FileError
from dltypes.formats.contract import read_document
from dltypes.inference.proof import prove_file
from dltypes.verify.dataflow import dataflow_of
from tests.behaviour import nets
from tests.behaviour.nets import CACHE, CAUSAL, INDEPENDENT, PADDING
from tests.precision.nets import model_of, normal


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def judged(tmp_path):
    def judge(model, clause):
        """In this process. Whether it is proved, and what the runs say."""
        onnx.save(model, path := tmp_path / "m.onnx")
        (file := tmp_path / "c.toml").write_text(f"version = 1\n{clause}")
        proof, contract = prove_file(path), read_document(file)
        naming, clauses = naming_of(proof.signature, contract), contract.behaviour
        is_proved = any(_without_running(path, proof, naming, clauses))
        return is_proved, Runs(path, naming, dataflow_of(path, proof), clauses).run(clauses)[0]

    return judge


CASES = [
    pytest.param(clause, code, *pair, id=f"{code}-{name}")
    for clause, code, pairs in [
        (INDEPENDENT, "not-independent", nets.ROWS),
        (CAUSAL, "not-causal", nets.POSITIONS),
        (PADDING, "padding-leak", nets.PADDED),
    ]
    for name, pair in pairs.items()
]
NOT_PROVED = ("first_row", "no_mask", "one_ahead")


@pytest.mark.parametrize(("clause", "code", "leaking", "twin"), CASES)
def test_a_leak_is_found_at_its_node_and_its_twin_passes(
    clause, code, leaking, twin, judged, request
):
    is_proved, (verdict, finding) = judged(leaking, clause)
    assert (is_proved, verdict, finding.code) == (False, "failed", code)
    assert (finding.where, finding.confirmed) == (
        "q" if "scale" in request.node.name else "bad",
        True,
    )
    is_proved, result = judged(twin, clause)
    assert result == ("tested", None)
    assert is_proved == (clause != PADDING and not request.node.name[:-1].endswith(NOT_PROVED))


@pytest.mark.parametrize("name", nets.DRIFTING)
def test_a_cache_that_drifts_is_found(name, judged):
    model, node = nets.DRIFTING[name]
    _, (_, finding) = judged(model, CACHE)
    assert (finding.code, finding.where) == ("cache-drift", node)


@pytest.mark.parametrize("clause", [INDEPENDENT, CAUSAL, CACHE])
def test_a_sound_decoder_passes(clause, judged):
    assert judged(nets.decoder(), clause)[1] == ("tested", None)


STEPS = [
    "Softmax<axis = {axis}>(@)",
    "CumSum(@, s{axis})",
    "CumSum<reverse = 1>(@, s{axis})",
    "Transpose<perm = [1, 0, 2]>(@)",
    "Transpose<perm = [0, 2, 1]>(@)",
    "Transpose(@)",
    "Reshape(@, shape)",
    "Reshape(@, folded)",
    "ReduceMax(@, i{axis})",
    "Concat<axis = {axis}>(@, @)",
    "Slice(@, im1, before, i{axis}, im1)",
    "Gather<axis = {axis}>(@, i0)",
    "Mul(@, @)",
    "Add(@, x)",
    "MatMul(@, w)",
    "LpNormalization<axis = {axis}>(@)",
]


def test_no_proved_clause_fails_in_a_run(judged, sample_size):
    random, proved = np.random.default_rng(0), 0
    for _ in range(sample_size(50, 1500)):
        steps = [step.format(axis=random.integers(3)) for step in random.choice(STEPS, 3)]
        body = "  ".join(f"t{n + 1} = {step.replace('@', f't{n}')}" for n, step in enumerate(steps))
        model = model_of(
            f"""g ({nets.X}) => (float[?, ?, ?] t3) {{ t0 = Tanh(x)  shape = Shape(x)  {body} }}""",
            **nets.CONSTANTS,
            folded=[-1, 2, 4],
            before=[-(1 << 62)],
        )
        is_proved, (verdict, _) = judged(model, random.choice([INDEPENDENT, CAUSAL]))
        assert not (is_proved and verdict == "failed"), body
        proved += is_proved
    assert proved >= 5


def test_rounding_that_grows_is_no_leak(judged):
    """A sum over more positions is rounded otherwise, and a sine of it magnifies that."""
    body = f"""{nets.SHOWN}  t = Transpose<perm = [0, 2, 1]>(hidden)
        s = ReduceSum<keepdims = 0>(t, i2)  big = Mul(s, gain)  z = Sin(big)"""
    model = nets.net(nets.MASKED, "float[batch, 8] y", body)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(3e4), "gain"))
    assert judged(model, PADDING)[1] == ("tested", None)


def test_a_random_output_is_unproved(judged):
    model = nets.net(nets.X, nets.Y, "r = RandomNormalLike(h)  z = Add(h, r)")
    _, (verdict, finding) = judged(model, INDEPENDENT)
    assert (verdict, "it is random" in finding.message) == ("unchecked", True)


def test_the_command_gives_each_clause_its_verdict_under_the_contract_s_names(run, write, validate):
    onnx.save(nets.POSITIONS["no_mask"][0], "m.onnx")
    text = 'version = 1\nindependent = "b"\ncausal = ["t"]\n[inputs]\nx = "float32[b, t, 8]"'
    result = run("check", "m.onnx", "--against", contract := write("c.toml", text))
    assert result.exit_code == 1
    assert "clause independent(b): proved\nclause causal(t): failed" in result.stdout
    assert "node   bad: Softmax" in result.stdout
    report = run("check", "m.onnx", "--against", contract, "--format", "json").stdout
    (finding,) = validate("report", json.loads(report))["findings"]
    assert (finding["code"], finding["witness"]) == ("not-causal", {"b": 2, "t": 11})


def test_data_alone_gives_a_warning_and_triton_s_batching_an_error(write):
    leaking, twin = nets.ROWS["softmax"]
    data = {"x": normal(4, 5, 8)}
    assert [f.code for f in dltypes.check(leaking, data=data).findings] == ["batch-leak"]
    assert dltypes.check(twin, data=data).findings == ()
    config = 'max_batch_size: %d input { name: "x" data_type: TYPE_FP32 dims: [-1, 8] }'
    errors = [
        dltypes.check(leaking, against=write("config.pbtxt", config % n)).errors for n in (8, 1)
    ]
    assert [[f.code for f in each] for each in errors] == [["not-independent"], []]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('independent = ["bacth"]\n[inputs]\nx = "f32[batch]"', "did you mean `batch`"),
        ('padding = ["seq"]', "has the wrong form"),
        ("causal = [1]", "has the wrong form"),
        ('cache = {"a.*" = "b"}', "has the wrong form"),
        ('padding = {m = "seq"}\n[inputs]\nx = "f32[seq]"', "`m`, which is no input"),
        ('[inputs]\nx = "f32[seq]"\ncausal = ["seq"]', "move it above the first table"),
    ],
)
def test_a_wrong_clause_is_refused(text, message, write):
    with pytest.raises(FileError) as raised:
        dltypes.signature(write("c.toml", f"version = 1\n{text}"))
    assert message in f"{raised.value.message} {raised.value.hint}"


def test_an_exported_decoder_records_its_clauses_and_holds_the_next_model_to_them(run, write):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    dltypes.convert_model(GPT2LMHeadModel(config).eval(), "m.onnx")
    onnx.checker.check_model("m.onnx")
    contract = write("c.toml", run("inspect", "m.onnx", "--contract").stdout)
    recorded = dltypes.signature(contract).behaviour
    assert [clause.kind for clause in recorded] == ["independent", "causal", "padding", "cache"]
    model = onnx.load("m.onnx")
    (softmax,) = (node for node in model.graph.node if node.op_type == "Softmax")
    softmax.attribute[0].i = 2
    assert "not-causal" in [f.code for f in dltypes.check(model, against="m.onnx").errors]


@pytest.mark.full
def test_published_models(tmp_path, write):
    from onnxruntime.quantization import quantize_dynamic

    from tests.support import published

    text = 'version = 1\nindependent = "batch_size"\npadding = {attention_mask = "sequence_length"}'
    report = dltypes.check(published.minilm(), against=(contract := write("c.toml", text)))
    assert set(report.models[0].behaviour.values()) <= {"proved", "tested"}
    quantize_dynamic(published.minilm(), path := tmp_path / "dynamic.onnx")
    error = dltypes.check(path, against=contract).errors[0]
    assert (error.code, "DynamicQuantizeLinear" in error.node) == ("not-independent", True)
    made = dltypes.convert_model("hf://openai-community/gpt2", tmp_path / "gpt2.onnx")
    assert len(made.signature.behaviour) == 4

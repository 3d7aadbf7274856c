"""Targets with a version. The oracle is that release's wheel, in an environment of its own."""

import json
import subprocess
import venv

import numpy as np
import onnx
import pytest

from dltypes import DLTypesError, check, convert_model
from dltypes.core.releases import ReleaseTable, table_text
from dltypes.core.signature import name_anonymous_dims
from dltypes.formats.onnx.graph import read_graph_model
from dltypes.formats.onnx.reader import read_model
from dltypes.formats.protobuf import Message
from dltypes.protocols.deployments import deployment_named, releases_of, table_of
from tests.support.graphs import parsed
from tests.support.node_cases import node_cases

CPU = "onnxruntime-cpu"
LOAD = """
import json, pathlib, sys, onnxruntime
onnxruntime.set_default_logger_severity(4)
def failure(path):
    try:
        onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    except Exception as error:
        return str(error)
print(json.dumps({p.stem: failure(p) for p in pathlib.Path(sys.argv[1]).glob("*.onnx")}))
"""
RUN = """
import sys, numpy, onnxruntime
assert onnxruntime.__version__.startswith("1.16.")
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
numpy.save(sys.argv[3], session.run(None, dict(numpy.load(sys.argv[2])))[0])
"""


def test_a_table_gives_each_release_its_own_rows():
    rows = {"1.9": ["a", "b"], "1.10": ["a", "c"], "2.0": ["a", "b", "c"]}
    text = table_text(rows)
    assert text.splitlines()[:2] == ["1.9 1.10 2.0", "1.9-2.0 a"]
    assert {release: ReleaseTable(text).rows(release) for release in rows} == rows


def test_every_release_from_1_16_has_a_table_for_both_providers():
    known = releases_of(CPU)
    assert known == [f"1.{minor}" for minor in range(16, 16 + len(known))]
    model = parsed("float[n] x", "y = Relu(x)", opset=17)
    model.ir_version = 8
    names = [f"onnxruntime-{provider}@{r}" for provider in ("cpu", "cuda") for r in known]
    results = check(model, target=names).models[0].targets
    assert [(each.name, each.verdict) for each in results] == [(n, "supported") for n in names]
    assert all(each.version.startswith(each.name.partition("@")[2] + ".") for each in results)


@pytest.mark.parametrize("version", ["1.20", "1.20.0", "1.20.1", "v1.20.1", "1.20.x"])
def test_a_version_names_its_release(version):
    assert str(deployment_named(f"{CPU}@{version}")) == f"{CPU}@1.20"


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (f"{CPU}@1.15", "known releases are 1.16, 1.17"),
        (f"{CPU}@1.2", "known releases are 1.16, 1.17"),
        (f"{CPU}@", "no MAJOR.MINOR version"),
        ("tensorrt@10", "known releases are 8.6, 10.0"),
        ("tensorrt@10.3.0.26", "name 10.1, the nearest before it"),
        ("litert@2.0", "takes no version"),
        ("trt@8.6", "`tensorrt`"),
    ],
)
def test_an_unknown_version_is_refused_with_the_known_ones(target, words):
    with pytest.raises(DLTypesError, match=words):
        check(parsed("float[n] x", "y = Relu(x)"), target=target)


def test_a_release_is_judged_by_its_ir_version_opset_and_kernels():
    def messages(model, release):
        return [f.message for f in check(model, target=f"{CPU}@{release}").errors]

    assert messages(parsed("float[n] x", "y = Gelu(x)", opset=20), "1.16") == [
        "it uses IR version 10, and ONNX Runtime 1.16.3 stops at 9",
        "it uses opset 20, and ONNX Runtime 1.16.3 stops at 19",
    ]
    model = parsed("uint8[n] x", "y = Add(x, x)", opset=18)
    assert messages(model, "1.18") == [
        "ONNX Runtime 1.18.1 has no CPU kernel for Add on uint8 at opset 18"
    ]
    assert messages(model, "1.32") == []


def test_settings_take_a_version_and_it_needs_no_runtime(tmp_path, run_without, monkeypatch):
    onnx.save(parsed("float[n] x", "y = Relu(x)", opset=21), tmp_path / "m.onnx")
    settings = f'[tool.dltypes]\nmodels = ["m.onnx"]\ntargets = ["{CPU}@1.20.0"]\n'
    (tmp_path / "pyproject.toml").write_text(settings)
    monkeypatch.chdir(tmp_path)
    result = run_without(["numpy", "ml_dtypes", "onnx", "onnxruntime"], "check")
    assert (result.returncode, result.stderr) == (0, "")
    assert f"target {CPU} 1.20.1: supported" in result.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The interpreter of a new environment that has just this release."""
    made = {}

    def python(release):
        if release not in made:
            venv.create(folder := tmp_path_factory.mktemp("environment"), with_pip=True)
            made[release] = folder / "bin" / "python"
            packages = f"onnxruntime=={release}.*", "numpy<2"
            subprocess.run([made[release], "-m", "pip", "install", "-q", *packages], check=True)
        return lambda *words: (
            subprocess.run(
                [made[release], "-I", "-c", *words], check=True, stdout=subprocess.PIPE, text=True
            ).stdout
        )

    return python


def at_the_newest_of(case, table):
    """The same nodes at the release's last opset, where its kernels are the least complete."""
    import onnx_ir as ir

    from dltypes.converting.retargeting import retarget

    signature = name_anonymous_dims(read_model(Message(case.model.SerializeToString())))
    model, *_ = retarget(ir.from_proto(case.model), signature, table.newest_opset(""), None)
    return ir.to_proto(model)


@pytest.mark.full
@pytest.mark.parametrize("form", ["published", "converted"])
@pytest.mark.parametrize("release", ["1.16", "1.20", "1.24"])
def test_a_table_agrees_with_its_wheel_on_the_node_tests(release, form, environment, tmp_path):
    table, refused = table_of(deployment_named(f"{CPU}@{release}")), {}
    for case in node_cases():
        model = case.model if form == "published" else at_the_newest_of(case, table)
        (tmp_path / f"{case.name}.onnx").write_bytes(data := model.SerializeToString())
        signature = name_anonymous_dims(read_model(Message(data)))
        _, findings = table.judge(read_graph_model(Message(data), None), signature)
        refused[case.name] = [f.message for f in findings if f.severity == "error"]
    failures = json.loads(environment(release)(LOAD, tmp_path).splitlines()[-1])
    # Which locales there are depends on the machine.
    failures = {name: None if "locale" in str(cause) else cause for name, cause in failures.items()}
    differing = [name for name in refused if bool(refused[name]) != bool(failures[name])]
    for name in differing:
        print(name, refused[name][:1], failures[name])
    loaded = sum(failure is None for failure in failures.values())
    print(f"{release} {form}: {len(differing)} of {len(refused)} differ, and {loaded} load")
    assert loaded > len(refused) / 4
    assert len(differing) <= len(refused) / 100


def from_torch(folder):
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    net = torch.nn.Sequential(layer, torch.nn.RMSNorm(16), torch.nn.Linear(16, 3)).eval()
    dims = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("seq")},)
    program = torch.export.export(net, (torch.randn(2, 5, 16),), dynamic_shapes=dims)
    torch.export.save(program, folder / "m.pt2")
    x = torch.randn(3, 7, 16)
    return folder / "m.pt2", {"input": x.numpy()}, net(x).detach().numpy()


def from_hugging_face(_):
    import torch
    from transformers import AutoModel

    from tests.support.published import MINILM, sentences, tokens

    feeds = tokens(MINILM, sentences()[:4])
    result = AutoModel.from_pretrained(MINILM)(**{n: torch.from_numpy(x) for n, x in feeds.items()})
    return f"hf://{MINILM}", feeds, result.last_hidden_state.detach().numpy()


def from_jax(folder):
    import jax

    weight = np.random.default_rng(0).normal(size=(8, 6)).astype("f4")

    def net(x):
        hidden = jax.nn.gelu(jax.nn.standardize(x) @ weight, approximate=False)
        return jax.numpy.where(hidden.max(1, keepdims=True) > 1, jax.nn.softmax(hidden), hidden)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), "float32")
    (folder / "m.jaxexp").write_bytes(jax.export.export(jax.jit(net))(spec).serialize())
    x = np.random.default_rng(1).normal(size=(5, 8)).astype("f4")
    return folder / "m.jaxexp", {"x": x}, np.asarray(net(x))


def from_keras(folder):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(4, 3, activation="gelu"), layers.LayerNormalization()]
    stack += [layers.MaxPooling2D(), layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")]
    net = keras.Sequential([keras.Input((12, 12, 3), name="image"), *stack])
    net.save(folder / "m.keras")
    x = np.random.default_rng(0).random((3, 12, 12, 3), "f4")
    return folder / "m.keras", {"image": x}, np.asarray(net(x))


@pytest.mark.full
@pytest.mark.parametrize("make", [from_torch, from_hugging_face, from_jax, from_keras])
def test_a_model_converted_for_1_16_runs_in_that_release(make, environment, tmp_path):
    source, feeds, expected = make(tmp_path)
    done = convert_model(source, path := tmp_path / "old.onnx", target=f"{CPU}@1.16")
    assert done.report.models[0].verdict == "tested"
    (names, given) = list(done.signature.inputs), list(feeds)
    feeds = {names[0]: feeds[given[0]]} if len(names) == 1 else {n: feeds[n] for n in names}
    np.savez(tmp_path / "in.npz", **feeds)
    environment("1.16")(RUN, path, tmp_path / "in.npz", tmp_path / "out.npy")
    actual = np.load(tmp_path / "out.npy")
    print(f"{make.__name__}: off by {np.abs(actual - expected).max():.1e}")
    # The tolerance for float32 that docs/converting.md states.
    floor = 1e-4 * 3 * np.median(np.abs(expected)) + 1e-6
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=floor)

"""Each extra alone, at the oldest versions that it admits, in an environment of its own.

What the extra is for must work there, and all else must name the package that it lacks.
"""

import shlex
import shutil
import subprocess
import tomllib
import venv
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
RUNTIME, TENSORFLOW = ("onnxruntime", "onnxruntime-gpu"), ("tensorflow", "tensorflow-cpu")
TORCH = ("torch", "transformers")
FORMATS = ("onnx", "pt2", "jax", "savedmodel", "keras", "tflite", "safetensors", "npz")

ALWAYS = (
    "doctor",
    "explain bfloat16",
    "promote int32 float16",
    *(f"inspect {{{name}}}" for name in FORMATS),
    "check {onnx} {pt2} {jax} {savedmodel} --format sarif",
    "check {onnx} --target onnxruntime-cuda",
    "check {onnx} --against contract.toml --target tensorrt",
    "convert {safetensors} half.safetensors --dtype bfloat16",
    "convert {npz} weights.safetensors",
)
# command: the extras that are enough for it, besides `all`
SOMETIMES = {
    "check {onnx} --target onnxruntime-cpu": RUNTIME,
    "check {onnx} --dtype float16 --data data.npz": RUNTIME,
    "convert {onnx} named.onnx --input 'ids=int64[n, length]'": RUNTIME,
    "convert {onnx} half.onnx --dtype float16 --data data.npz": RUNTIME,
    "convert {onnx} small.onnx --dtype int8 --data data.npz": RUNTIME,
    "convert {pt2} again.pt2": TORCH,
    "convert {safetensors} weights.pt": TORCH,
    "convert bert bert.pt2": ("transformers",),
    "convert plain.jaxexp again.jaxexp": ("jax",),
    "convert {keras} saved --to tensorflow": TENSORFLOW,
    "check {onnx} --target tvm": ("tvm",),
    "check {onnx} --target litert": (),
    "convert {pt2} exported.onnx": (),
}
TENSORS = """
import sys, numpy, dltypes
x = numpy.float32([1, 70000])
for framework in sys.argv[1:]:
    there = dltypes.convert(x, framework, dtype="bfloat16")
    assert dltypes.convert(there, "numpy", dtype="float32").tolist() == [1, 70144], framework
"""
HAS_TENSORS = {"torch": TORCH, "jax": ("jax",), "tensorflow": TENSORFLOW, "onnx": RUNTIME}


@pytest.fixture
def folder(files, tmp_path):
    import jax

    from tests.support.tiny_transformers import tiny_model

    tiny_model("bert", "fill-mask").save_pretrained(tmp_path / "bert")
    struct = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), "float32")
    (tmp_path / "plain.jaxexp").write_bytes(jax.export.export(jax.jit(abs))(struct).serialize())
    ids = np.random.default_rng(0).integers(0, 50, (32, 6))
    np.savez(tmp_path / "data.npz", ids=ids, mask=np.ones_like(ids))
    (tmp_path / "contract.toml").write_text(
        'version = 1\nrequire = ["batch <= 8", "seq <= 64"]\n'
        '[inputs]\nids = "int64[batch, seq]"\nmask = "int64[batch, seq]"\n'
    )
    shutil.copy(ROOT / "constraints-oldest.txt", tmp_path / "oldest.txt")
    venv.create(tmp_path / "env", with_pip=True)
    yield tmp_path
    shutil.rmtree(tmp_path / "env")


@pytest.mark.installs
@pytest.mark.parametrize("extra", ["", *sorted(EXTRAS.keys() - {"dev"})])
def test_an_extra_works_alone_at_its_oldest_versions(extra, folder, files):
    def run(program, *args):
        command = [folder / "env" / "bin" / program, *args]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)

    def has(extras):
        return extra in (*extras, "all")

    done = run(
        "pip", "install", "--constraint", "oldest.txt", f"{ROOT}[{extra}]" if extra else ROOT
    )
    assert done.returncode == 0, done.stderr
    paths, wrong = {name: shlex.quote(str(files(name))) for name in FORMATS}, []
    for command in (*ALWAYS, *SOMETIMES):
        done = run("dltypes", *shlex.split(command.format(**paths)))
        is_refused = done.returncode == 2 and "run `pip install " in done.stderr
        works = command in ALWAYS or has(SOMETIMES[command])
        if not (done.returncode == 0 if works else is_refused) or "Traceback" in done.stderr:
            wrong.append(f"dltypes {command}: {done.returncode}\n{done.stdout}{done.stderr}")
    assert not wrong, "\n".join(wrong)
    frameworks = [name for name, extras in HAS_TENSORS.items() if has(extras)]
    done = run("python", "-c", TENSORS, "numpy", *frameworks)
    assert done.returncode == 0, done.stderr

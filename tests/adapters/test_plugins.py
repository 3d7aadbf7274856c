"""A framework or a file format is added by one adapter, with no change in the centre."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

MANIFEST = """
from dltypes.protocols.manifest import Format, Manifest, Submodules

own = Submodules(__name__)
MANIFEST = Manifest(
    "toy",
    modules=("toy",),
    formats=(Format("toy", "a toy model", ".toy", lambda: own.files, (".toy",), magic=b"TOY1"),),
    dtypes=lambda: own.dtypes,
    tensors=lambda: own.tensors,
    sources=lambda: own.files,
)
"""
# A .toy file is its magic bytes and a factor, by which the model scales its input.
FILES = '''
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

import dltypes
from dltypes.protocols import Runnable


def read(path):
    ports = dltypes.signature(inputs={"x": "float32[n, 2]"}, outputs={"y": "float32[n, 2]"})
    return [replace(ports, format="toy")]


class Source(Runnable):
    findings, is_eager = (), False

    def __init__(self, path):
        self.signature, self.factor = read(path)[0], np.float32(path.read_text()[4:])

    def run(self, feeds):
        return [feeds["x"] * self.factor]

    def export_onnx(self):
        import onnx, onnx_ir

        return onnx_ir.from_proto(onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 20]>
            toy (float[n, 2] x) => (float[n, 2] y) <float factor = {{{self.factor}}}> {{
                y = Mul(x, factor)
            }}"""))


@contextmanager
def open_file(path, trust, tracing):
    yield Source(path)
'''


@pytest.fixture
def python(tmp_path):
    """Runs Python where the toy adapter is installed."""
    for name, text in {
        "toy.py": "class Tensor: pass",
        "toy_adapter/__init__.py": MANIFEST,
        "toy_adapter/files.py": FILES,
        "toy_adapter/dtypes.py": "to_native = lambda d: d.name.upper()\nfrom_native = {}.get",
        "toy_adapter/tensors.py": "import dltypes\nspec_of = lambda value: dltypes.spec('int8[2]')",
        "toy-1.dist-info/METADATA": "Name: toy\nVersion: 1",
        "toy-1.dist-info/entry_points.txt": "[dltypes.adapters]\ntoy = toy_adapter",
        "m.toy": "TOY1 2.5",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return lambda *args: subprocess.run(
        [sys.executable, *args], cwd=tmp_path, capture_output=True, text=True
    )


def test_a_new_framework_brings_its_tensors_and_dtypes(python):
    code = "import dltypes, toy; print(dltypes.dtype(toy.Tensor()).to('toy'))"
    assert python("-c", code).stdout == "INT8\n"


def test_a_new_format_is_known_by_its_content_and_is_checked(python, write):
    write("model", "TOY1 2.5")
    shown = json.loads(python("-m", "dltypes", "inspect", "model", "--format", "json").stdout)
    assert (shown["format"], shown["inputs"][0]["name"]) == ("toy", "x")
    write("c.toml", 'version = 1\n[inputs]\nx = "float32[n, 3]"')
    assert python("-m", "dltypes", "check", "m.toy", "--against", "c.toml").returncode == 1
    write("m.onnx", "TOY1 2.5")
    assert "is a toy model" in python("-m", "dltypes", "inspect", "m.onnx").stderr


def test_a_new_format_converts_and_is_verified(python, tmp_path):
    done = python("-m", "dltypes", "convert", "m.toy", "m.onnx", "--format", "json")
    assert json.loads(done.stdout)["models"][0]["verdict"] == "tested", done.stderr
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": np.ones((3, 2), "f")})
    assert y.tolist() == [[2.5, 2.5]] * 3


def test_a_broken_adapter_is_named(python, write):
    write("toy_adapter/__init__.py", "")
    done = python("-m", "dltypes", "inspect", "m.toy")
    assert (done.returncode, "adapter toy_adapter cannot be loaded" in done.stderr) == (2, True)

"""A framework that is older than dltypes supports."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest


@pytest.fixture
def with_older(tmp_path):
    """Run the command where a package's metadata says that it is an older release."""

    def run(name, version, *args):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        paths = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
        command = [sys.executable, "-m", "dltypes", *map(str, args)]
        env = os.environ | {"PYTHONPATH": paths}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    return run


def test_an_outdated_framework_is_named_with_both_versions(with_older, files, tmp_path):
    done = with_older("torch", "2.7.1+cu126", "convert", files("onnx"), tmp_path / "m.pt2")
    assert done.returncode == 2
    assert "needs torch 2.8 or newer, but 2.7.1+cu126 is installed" in done.stderr
    assert 'pip install "torch>=2.8"' in done.stderr


def test_an_outdated_runtime_is_not_needed_for_a_proof(with_older, files):
    done = with_older("onnxruntime", "1.9.0", "check", files("onnx"), "--format", "json")
    findings = json.loads(done.stdout)["findings"]
    assert findings and not any(finding.get("confirmed") for finding in findings)


def test_int4_names_the_runtime_that_it_needs(with_older, files, tmp_path):
    np.savez(data := tmp_path / "d.npz", ids=np.ones((4, 3), int), mask=np.ones((4, 3), int))
    options = "--dtype", "int4", "--data", data
    done = with_older(
        "onnxruntime", "1.22.0", "convert", files("onnx"), tmp_path / "m.onnx", *options
    )
    assert "int4 needs onnxruntime 1.23 or newer, but 1.22.0 is installed" in done.stderr

"""`make test-gpu` takes the frameworks that it finds, and never passes for want of a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.cuda import PACKAGES, lacking

HIDDEN = (*PACKAGES.values(), "onnx", "onnx_ir", "keras", "flax")


def without_frameworks(*options):
    hide = f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))"
    code = f"{hide}; import pytest; sys.exit(pytest.main())"
    command = [sys.executable, "-c", code, "-q", "-p", "no:cacheprovider", *options]
    command += ["tests/gpu"]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)


def test_no_cuda_at_all_is_a_failure_that_names_each_framework():
    result = without_frameworks("--gpu")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "no framework can use CUDA" in result.stderr
    assert all(f"{name}: not installed" in result.stderr for name in PACKAGES)


@pytest.mark.full
def test_the_cases_are_collected_with_no_framework_installed():
    result = without_frameworks("--collect-only")
    assert result.returncode == pytest.ExitCode.OK, result.stdout


def test_a_case_is_left_out_for_what_it_lacks_and_nothing_else():
    without_cuda = {"torch": "not a CUDA build"}
    assert lacking(pytest.mark.gpu("jax", "onnx", needs=["numpy"]), without_cuda) == []
    assert lacking(pytest.mark.gpu, without_cuda) == ["CUDA in torch"]
    assert lacking(pytest.mark.gpu("jax", "torch", needs=["no_such"]), without_cuda) == [
        "CUDA in torch",
        "the package no_such",
    ]

"""What dltypes knows of CuPy without it. tests/gpu has the rest."""

import subprocess
import sys

import numpy as np
import pytest

import dltypes


def test_its_dtypes_are_numpy_s():
    assert dltypes.dtype("float16").to("cupy") == np.dtype("f2")
    assert dltypes.spec("float[n]", framework="cupy") == dltypes.spec("cp.float64[n]")
    with pytest.raises(dltypes.DLTypesError, match="cupy has no float8_e5m2.*float16"):
        dltypes.dtype("float8_e5m2").to("cupy")


def test_without_it_the_error_names_a_wheel():
    code = "import sys, dltypes; sys.modules['cupy'] = None; dltypes.convert([], 'cupy')"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert "pip install cupy-cuda12x" in result.stderr

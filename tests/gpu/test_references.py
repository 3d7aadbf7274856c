"""A source on a GPU is the reference in true float32, whatever its framework's defaults are."""

import numpy as np
import pytest

from dltypes import convert_model
from tests.gpu.cuda import on_both
from tests.support.tensors import jax, onnxruntime, torch

NEEDS = ("onnxruntime", "onnx_ir")
X = np.random.default_rng(0).standard_normal((8, 64, 16, 16), np.float32)


def assert_gives(result, expected):
    """TF32 is about 1e-3 off, so a reference in it fails the conversion or shows in its report."""
    session = onnxruntime.InferenceSession(
        result.model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (found,) = session.run(None, {session.get_inputs()[0].name: X})
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4)
    assert not result.report.findings
    ordinary = [trial for trial in result.report.models[0].comparisons if not trial.values]
    assert max(trial.max_error for trial in ordinary) < 1e-4


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize(("framework", "device"), on_both([("jax",)], NEEDS))
def test_a_jax_function_or_export(framework, device, is_exported):
    w = np.random.default_rng(1).standard_normal((1024, 256), np.float32) / 32
    model = jax.jit(lambda x: x.reshape(-1, 1024) @ w)
    with jax.default_device(jax.devices(device)[0]):
        if is_exported:
            struct = jax.ShapeDtypeStruct(X.shape, X.dtype)
            result = convert_model(jax.export.export(model, platforms=[device])(struct), to="onnx")
        else:
            result = convert_model(model, to="onnx", inputs={"x": X})
    assert_gives(result, X.reshape(-1, 1024).astype(float) @ w)


@pytest.mark.parametrize(("framework", "device"), on_both([("torch",)], (*NEEDS, "onnxscript")))
def test_a_torch_module_that_sets_cudnn_flags(framework, device):
    class Flagged(torch.nn.Conv2d):
        def forward(self, x):
            with torch.backends.cudnn.flags(enabled=True, deterministic=True):
                return super().forward(x)

    model, x = Flagged(64, 64, 3).eval(), torch.from_numpy(X)
    expected = model(x).detach()
    assert_gives(convert_model(model.to(device), to="onnx", inputs={"x": x.to(device)}), expected)

"""A large JAX export is written and verified without JAX's copies of its weights."""

import jax
import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import dltypes
from dltypes.formats.jax import splicing
from dltypes_jax import constants
from tests.lowering.graphs import RANDOM, model_of

SIDE = 1280
# Two weights have one shape, one is read in a branch, and one by two nodes.
MODEL = model_of(
    f"""g (float[n, {SIDE}] x) => (float[n, {SIDE}] y) {{ a = MatMul(x, u) b = MatMul(a, v)
        c = MatMul(b, u) s = ReduceSum<keepdims = 0>(x) p = Greater(s, zero)
        y = If(p) <then_branch = t () => (float[n, {SIDE}] d) {{ d = MatMul(c, w) }},
                   else_branch = e () => (float[n, {SIDE}] f) {{ f = Add(c, bias) }}> }}""",
    **{name: RANDOM.standard_normal((SIDE, SIDE), np.float32) / 36 for name in "uvw"},
    bias=(SIDE,), zero=np.float32(0),
)  # fmt: skip


def test_jax_reads_the_spliced_file_and_hoisting_keeps_its_results(tmp_path, monkeypatch):
    spliced, filled = [], splicing.filled
    monkeypatch.setattr(splicing, "filled", lambda *a: spliced.append(filled(*a)) or spliced[-1])
    result = dltypes.convert_model(MODEL, path := tmp_path / "m.jaxexp", verify=False)
    assert [pieces is not None for pieces in spliced] == [True]
    assert [spec.shape for spec in result.signature.parameters.values()].count((SIDE, SIDE)) == 3
    whole = jax.export.deserialize(bytearray(path.read_bytes()))
    hoisted, weights = constants.load(path, jax.devices()[0])
    assert len(weights) == 3
    assert len(hoisted.mlir_module_serialized) < 100_000
    session = onnxruntime.InferenceSession(MODEL.SerializeToString())
    for sign in (1, -1):
        x = abs(RANDOM.standard_normal((2, SIDE), np.float32)) * sign
        (expected,) = session.run(None, {"x": x})
        for actual in (whole.call(x), hoisted.call(x, *weights)):
            np.testing.assert_allclose(actual["y"], expected, 1e-3, 1e-4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_each_float_is_spliced_bit_for_bit(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "_LARGE_MODEL", 0)
    table = RANDOM.standard_normal((200, 200)).astype(dtype)
    kind = {"float64": "double"}.get(table.dtype.name, table.dtype.name)
    model = model_of(f"g (int32[n] x) => ({kind}[n, 200] y) {{ y = Gather(w, x) }}", w=table)
    dltypes.convert_model(model, path := tmp_path / "m.jaxexp", to="jax-x64", verify=False)
    with jax.enable_x64():
        exported, weights = constants.load(path, jax.devices()[0])
        rows = exported.call(np.arange(200, dtype=np.int32), *weights)["y"]
    assert np.asarray(rows).tobytes() == table.tobytes()

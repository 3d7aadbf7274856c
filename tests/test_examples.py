"""Run each script in examples/ as a user would. test_docs.py runs the demo."""

import doctest
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

PRINTED = {
    "export_and_verify": """\
ids: int64[batch, seq]
logits: float32[batch, 3]
verdict: tested
ONNX Runtime returns float32[5, 3]
""",
    "gate_with_contract": """\
v1.onnx: proved
v2.onnx: failed
  dim-range: the model needs `seq <= 64`, ...
  fails on x = float32[1, 65, 8]
  fix: ...
""",
    "quantize_to_int8": """\
size: 30% of the float32 model
worst cosine on the held-out samples: 0.99...
nodes kept in float32: 0
quantized ops: DequantizeLinear MatMulInteger QuantizeLinear
""",
    "cast_checkpoint": """\
$ dltypes convert weights.npz half.safetensors --dtype float16
error[overflow] weights.npz: `norm.running_var` has 90000 at [1], ...
exit status 1

$ dltypes convert weights.npz half.safetensors --dtype float16 --keep norm.running_var
wrote half.safetensors: 3 tensors, 1 cast, 16.0 KiB -> 8.0 KiB
...
exit status 0

steps: int64[]
norm.running_var: float32[2]
fc.weight: float16[64, 64]
""",
    "port_with_audit": """\
masked: failed
  line 11, narrowing: ... for `0 * -1000000000`, and the float16 nan in jax
  fix: ...
masked_portably: ok
the JAX port matches torch: [0.5, 1.5, -65504.0]
""",
    "exchange_tensors": """\
NumPy sees torch's write: bfloat16 [7.0, 2.0, 3.0]
in JAX, weight is bfloat16[2]
in JAX, num_batches_tracked is int32[]
refused: 70000 at [1] is outside float16, ...
clamped: [1.0, 65504.0]
""",
}


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"demo"}))
def test_an_example_prints_its_result_and_leaves_no_file(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert doctest.OutputChecker().check_output(PRINTED[name], printed, doctest.ELLIPSIS), printed
    assert list(tmp_path.iterdir()) == []

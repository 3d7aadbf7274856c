"""`dltypes check` against ONNX Runtime's symbolic shape inference, and as the graph grows."""

import subprocess
import tempfile
from pathlib import Path

from processes import DLTYPES, comparison, download_minilm, measure, python

RUNS = 5

PEER = """
import sys
import onnx
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
SymbolicShapeInference.infer_shapes(onnx.load(sys.argv[1]), auto_merge=True)
"""
# Blocks of ten nodes that split a tensor into heads by its shape, and merge them again.
GENERATE = """
import sys
import onnx
block = '''s{0} = Shape<end=2>(x{0}) h{0} = Concat<axis=0>(s{0}, heads) r{0} = Reshape(x{0}, h{0})
t{0} = Transpose<perm=[0,2,1,3]>(r{0}) k{0} = Transpose<perm=[0,2,3,1]>(r{0})
a{0} = MatMul(t{0}, k{0}) v{0} = MatMul(a{0}, t{0}) u{0} = Transpose<perm=[0,2,1,3]>(v{0})
m{0} = Reshape(u{0}, merged) x{1} = Add(m{0}, x{0}) '''
count = int(sys.argv[2]) // 10
body = "".join(block.format(i, i + 1) for i in range(count))
onnx.save(onnx.parser.parse_model(f'''<ir_version: 9, opset_import: ["" : 18]>
g (float[batch, seq, 8] x0) => (float[batch, seq, 8] x{count})
<int64[2] heads = {{2, -1}}, int64[3] merged = {{0, 0, 8}}> {{ {body} }}'''), sys.argv[1])
"""
# A model with that many inputs, each with dims of its own, and a contract that it meets.
MANY_INPUTS = """
import json, sys
from pathlib import Path
import onnx
each = range(int(sys.argv[2]))
ports = [", ".join(f"float[b{i}, s{i}] {name}{i}" for i in each) for name in "xy"]
body = " ".join(f"y{i} = Relu(x{i})" for i in each)
text = f'<ir_version: 9, opset_import: ["" : 18]> g ({ports[0]}) => ({ports[1]}) {{ {body} }}'
onnx.save(onnx.parser.parse_model(text), sys.argv[1])
lines = ["version = 1", f"require = {json.dumps([f'b{i} <= 8 and s{i} <= 64' for i in each])}"]
for title, name in (("inputs", "x"), ("outputs", "y")):
    lines += [f"[{title}]", *(f'{name}{i} = "float32[b{i}, s{i}]"' for i in each)]
Path(sys.argv[1]).with_suffix(".toml").write_text("\\n".join(lines))
"""
# The same command, where ONNX Runtime is not installed to try the graph.
PROOF_ALONE = "import sys; sys.modules['onnxruntime'] = None; from dltypes.cli import main; main()"


def main() -> None:
    model = download_minilm()
    commands = [[DLTYPES, "check", model], python(PROOF_ALONE, "check", model), python(PEER, model)]
    whole, alone, peer = measure(commands, RUNS)
    print("| MiniLM | `dltypes check` | `symbolic_shape_infer` | speed | memory |")
    print("| --- | --- | --- | --- | --- |")
    print(f"| confirmed in ONNX Runtime | {comparison(whole, peer)} |")
    print(f"| the proof alone | {comparison(alone, peer)} |")
    print("\n| nodes | the proof alone | for each node |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "m.onnx"
        for nodes in (1_000, 10_000, 100_000):
            subprocess.run(python(GENERATE, path, nodes), check=True)
            (cost,) = measure([python(PROOF_ALONE, "check", path)], 3)
            print(f"| {nodes:,} | {cost} | {1e6 * cost.seconds / nodes:.0f} µs |")
        print("\n| inputs | with a contract |\n| --- | --- |")
        for inputs in (60, 600):
            subprocess.run(python(MANY_INPUTS, path, inputs), check=True)
            command = python(PROOF_ALONE, "check", path, "--against", path.with_suffix(".toml"))
            print(f"| {inputs} | {measure([command], 3)[0]} |")


if __name__ == "__main__":
    main()

"""Check two releases of an ONNX model against a contract, as a CI job would."""

import tempfile
from pathlib import Path

import onnx

import dltypes

CONTRACT = """\
version = 1
require = ["batch <= 32", "seq <= 128"]

[inputs]
x = "float32[batch, seq, 8]"

[outputs]
y = "float32[batch, seq, 8]"
"""

# It adds a position table to its input. The table's length appears nowhere in the signature.
MODEL = """
<ir_version: 10, opset_import: ["": 20]>
add_positions (float[batch, seq, 8] x) => (float[batch, seq, 8] y) {
    table_shape = Constant<value_ints = [LENGTH, 8]>()
    table = ConstantOfShape(table_shape)
    start = Constant<value_ints = [0]>()
    length = Shape<start = 1, end = 2>(x)
    positions = Slice(table, start, length)
    y = Add(x, positions)
}
"""


def main(folder: Path) -> None:
    contract = folder / "contract.toml"
    contract.write_text(CONTRACT)

    for name, length in (("v1.onnx", "128"), ("v2.onnx", "64")):
        onnx.save(onnx.parser.parse_model(MODEL.replace("LENGTH", length)), folder / name)
        report = dltypes.check(folder / name, against=contract)
        print(f"{name}: {report.models[0].verdict}")
        for finding in report.errors:
            print(f"  {finding.code}: {finding.message}")
            print("  fails on", ", ".join(f"{n} = {spec}" for n, spec in finding.example.items()))
            print(f"  fix: {finding.hint}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

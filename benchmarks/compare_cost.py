"""The time and memory of `dltypes compare` on SmolLM2-135M, with one weight changed.

Pass the path of its float32 export, or else it is made first.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from processes import python

COMMAND = [sys.executable, "-m", "dltypes"]
_PLANT = """
import sys, onnx
model = onnx.load(sys.argv[1])
weights = {each.name: each for each in model.graph.initializer if len(each.dims) == 2}
products = [n for n in model.graph.node if n.op_type == "MatMul" and n.input[1] in weights]
node = products[2 * len(products) // 3]
weight = weights[node.input[1]]
changed = onnx.numpy_helper.to_array(weight)[::-1]
weight.CopyFrom(onnx.numpy_helper.from_array(changed, weight.name))
onnx.save(model, sys.argv[2])
print(node.name)
"""


def resident(pid: int) -> int:
    """Of a process and its descendants, with mapped files, since weights are among those."""
    total = 0
    with suppress(OSError, IndexError):
        total += int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) << 10
        for task in Path(f"/proc/{pid}/task").iterdir():
            total += sum(resident(int(child)) for child in (task / "children").read_text().split())
    return total


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(sys.argv[1]) if sys.argv[1:] else Path(folder, "source.onnx")
        changed, report = Path(folder, "changed.onnx"), Path(folder, "report.json")
        if not sys.argv[1:]:
            address = "hf://HuggingFaceTB/SmolLM2-135M"
            subprocess.run([*COMMAND, "convert", address, source], check=True)
        planted = subprocess.check_output(python(_PLANT, source, changed), text=True).strip()
        began, peak = time.perf_counter(), 0
        with report.open("w") as file:
            command = [*COMMAND, "compare", source, changed, "--format", "json"]
            process = subprocess.Popen(command, stdout=file)
            while process.poll() is None:
                peak = max(peak, resident(process.pid))
                time.sleep(0.02)
        seconds, size = time.perf_counter() - began, source.stat().st_size
        faults = json.loads(report.read_text())["models"][0]["differences"]["faults"]
        print(f"planted at {planted}; found {faults}")
        print(
            f"{seconds:.0f} s, {peak >> 20:,} MiB, {peak / size:.2f}x {size >> 20} MiB of weights"
        )
        if [fault["a"]["node"] for fault in faults] != [planted]:
            sys.exit("the planted difference was not named")


if __name__ == "__main__":
    main()

"""Time and peak memory of `dltypes inspect` as a whole process, against a script that uses onnx."""

import statistics
import subprocess
import tempfile
from pathlib import Path

from processes import DLTYPES, comparison, download_minilm, measure, python

RUNS = 9
GROWTH = 16

PEER = """
import onnx, sys
graph = onnx.load(sys.argv[1]).graph
for value in (*graph.input, *graph.output):
    print(onnx.helper.printable_value_info(value))
"""
# The same graph with larger weights. It no longer runs, which neither reader minds.
ENLARGE = f"""
import onnx, sys
model = onnx.load(sys.argv[1])
for tensor in model.graph.initializer:
    tensor.dims[0] *= {GROWTH}
    tensor.raw_data *= {GROWTH}
onnx.save(model, sys.argv[2])
"""
IMPORT = """
import time
start = time.perf_counter()
import dltypes
{}
print(time.perf_counter() - start)
"""


def compare(model: str) -> None:
    ours, peer = measure([[DLTYPES, "inspect", model], python(PEER, model)], RUNS)
    print(f"| {Path(model).stat().st_size / 2**20:,.0f} MiB | {comparison(ours, peer)} |")


def import_milliseconds(then: str) -> float:
    times = (subprocess.check_output(python(IMPORT.format(then))) for _ in range(RUNS))
    return 1000 * statistics.median(map(float, times))


def main() -> None:
    model = download_minilm()
    print("| file | `dltypes inspect` | `onnx.load` script | speed | memory |")
    print("| --- | --- | --- | --- | --- |")
    compare(model)
    with tempfile.TemporaryDirectory() as folder:
        large = str(Path(folder) / "large.onnx")
        subprocess.run(python(ENLARGE, model, large), check=True)
        compare(large)
    print(f"\n`import dltypes`: {import_milliseconds(''):.1f} ms")
    first_use = import_milliseconds("dltypes.spec('float32[n]')")
    print(f"with the first call of `dltypes.spec`: {first_use:.1f} ms")


if __name__ == "__main__":
    main()

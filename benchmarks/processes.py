"""Measure whole processes. Import nothing large: a child's peak memory starts at its parent's."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

DLTYPES = str(Path(sys.executable).with_name("dltypes"))
_DOWNLOAD = """
from huggingface_hub import hf_hub_download
print(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
"""


class Cost(NamedTuple):
    seconds: float
    mebibytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.mebibytes:,.0f} MiB"


def python(code: str, *args: object) -> list[str]:
    return [sys.executable, "-c", code, *map(str, args)]


def download_minilm() -> str:
    return subprocess.check_output(python(_DOWNLOAD), text=True).strip()


def measure(
    commands: Sequence[list[str]], runs: int, reset: Callable[[], object] = lambda: None
) -> list[Cost]:
    """The median cost of each command. They run in turns, so that all meet the same load."""
    # An installed package has bytecode, as the peers do; a checkout may not.
    for package in ("dltypes", "adapters"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    costs: list[list[Cost]] = [[] for _ in commands]
    for _ in range(runs + 1):
        for command, own in zip(commands, costs, strict=True):
            reset()
            own.append(_run_once(command))
    # The first round only warms the file cache.
    return [Cost(*map(statistics.median, zip(*own[1:], strict=True))) for own in costs]


def comparison(ours: Cost, peer: Cost) -> str:
    speed, memory = peer.seconds / ours.seconds, ours.mebibytes / peer.mebibytes
    return f"{ours} | {peer} | {speed:.1f}x | {memory:.3f}"


def _run_once(command: list[str]) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{command[0]} failed")
    return Cost(seconds, usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10)))


def resident(pid: int) -> int:
    """Of a process and its descendants, without mapped files, which the system can drop."""
    total = 0
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text()
        total += int(status.split("RssAnon:")[1].split()[0]) << 10
        for task in Path(f"/proc/{pid}/task").iterdir():
            total += sum(resident(int(child)) for child in (task / "children").read_text().split())
    return total


def seconds_and_peak(command: list[object]) -> tuple[float, int]:
    """One run's time, and the most memory that all its processes held at once."""
    began, highest = time.perf_counter(), 0
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        highest = max(highest, resident(process.pid))
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{command[:3]} failed")
    return time.perf_counter() - began, highest

"""A signal or a full disk, in any conversion, leaves the old result or the whole new one."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from dltypes.system.staging import staging_folder
from tests.support.graphs import parsed

full = pytest.mark.full
# The source's format, the result's name, and further arguments.
ROUTES = [
    pytest.param(("safetensors", "out.npz", "--dtype", "float16"), id="weights"),
    pytest.param(("onnx", "out.onnx"), id="onnx"),
    pytest.param(("safetensors", "out.pt"), id="state-dict", marks=full),
    pytest.param(("onnx", "out.pt2"), id="torch", marks=full),
    pytest.param(("onnx", "out.jaxexp"), id="jax", marks=full),
    pytest.param(("onnx", "out", "--to", "tensorflow"), id="savedmodel", marks=full),
    pytest.param(("onnx", "out.tflite"), id="tflite", marks=full),
    pytest.param(("pt2", "out.onnx"), id="from-torch", marks=full),
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("sources")
    save_file({"w": np.ones(1 << 24, np.float32)}, folder / "safetensors")
    model = parsed("float[n, 300] x", "y = MatMul(x, W(300, 300))", "float[n, 300] y", opset=20)
    del model.opset_import[1:]
    onnx.save(model, folder / "onnx")
    return lambda kind: files(kind) if kind == "pt2" else folder / kind


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def start(route, sources, folder, prelude=""):
    """With an older result in place. It leads a process group, as in a shell."""
    kind, name, *options = route
    old = folder / name / "saved_model.pb" if "tensorflow" in options else folder / name
    old.parent.mkdir(exist_ok=True)
    old.write_text("old")
    # A test run in the background inherits an ignored SIGINT.
    code = (
        f"import resource, signal; signal.signal(2, signal.default_int_handler); {prelude}\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL); from dltypes.cli import main; main()"
    )
    arguments = ["convert", sources(kind), folder / name, "--force", *options]
    return contents(folder), subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def is_running(group):
    """Not by a signal, which also reaches an orphan that has ended and that nothing reaps."""
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, own_group = status.read_text().rpartition(")")[2].split()[:3]
            if int(own_group) == group and state != "Z":
                return True
    return False


def interrupt(route, number, sources, folder):
    before, process = start(route, sources, folder)
    wait_until(lambda: process.poll() is not None or any(folder.glob(".dltypes-*/result/*")))
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    printed, _ = process.communicate()
    wait_until(lambda: not is_running(process.pid))
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number), printed
    assert "Traceback" not in printed
    return before


@pytest.mark.parametrize("route", ROUTES)
def test_ctrl_c_leaves_the_folder_as_it_was(route, sources, tmp_path):
    assert interrupt(route, signal.SIGINT, sources, tmp_path) == contents(tmp_path)


@pytest.mark.parametrize("route", ROUTES[:1])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_so_does_a_request_to_end(route, number, sources, tmp_path):
    assert interrupt(route, number, sources, tmp_path) == contents(tmp_path)


@pytest.mark.parametrize("route", [*ROUTES[:2], ROUTES[5]])
def test_what_a_kill_leaves_is_hidden_and_the_next_run_clears_it(route, sources, tmp_path):
    before = interrupt(route, signal.SIGKILL, sources, tmp_path)
    after = contents(tmp_path)
    assert before == {name: data for name, data in after.items() if name[0] != "."} != after
    with staging_folder(tmp_path / "another"):
        pass
    assert contents(tmp_path) == before


@pytest.mark.parametrize("route", ROUTES)
def test_a_full_disk_is_named_and_leaves_the_folder_as_it_was(route, sources, tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    before, process = start(route, sources, tmp_path, limit)
    printed, _ = process.communicate()
    assert process.returncode == 2, printed
    assert "Traceback" not in printed
    assert "File too large" in printed
    assert contents(tmp_path) == before

"""Output that cannot be written is exit 2, whatever the command found."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
COMMANDS = [
    "--help",
    "check w.npz --format sarif",
    *(
        pytest.param(line, marks=pytest.mark.full)
        for line in (
            "--version",
            "convert --help",
            "inspect w.npz",
            "convert w.npz out.safetensors",
            "promote int32 float16",
            "explain",
            "doctor",
            "audit os:getcwd --to jax --from torch",
        )
    ),
]


@pytest.fixture
def start(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.ones(2))

    def start(line, *flags, stderr=subprocess.PIPE, **options):
        command = [sys.executable, *flags, "-m", "dltypes", *line.split()]
        done = subprocess.run(command, cwd=tmp_path, stderr=stderr, text=True, **options)
        return done.returncode, done.stderr

    return start


@pytest.mark.parametrize("line", COMMANDS)
def test_a_full_disk_is_named(line, start):
    with Path("/dev/full").open("w") as full:
        code, printed = start(line, stdout=full)
    assert (code, len(printed.splitlines())) == (2, 2), printed
    assert printed.startswith("error: cannot write to stdout: No space left on device")


@pytest.mark.parametrize("line", COMMANDS)
def test_a_closed_pipe_needs_no_message(line, start):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert start(line, stdout=pipe) == (2, "")


def test_a_write_that_is_cut_short_is_noticed_without_buffering_too(start, tmp_path):
    with (tmp_path / "out").open("w") as file:
        code, printed = start(
            "--help",
            "-uB",
            stdout=file,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )
    assert (code, "File too large" in printed) == (2, True)


def test_a_full_stderr_does_not_change_the_exit_code(start):
    with Path("/dev/full").open("w") as full:
        assert start("inspect absent.onnx", stderr=full)[0] == 2

import json
import os
import re

import pytest

from dltypes import DLTypesError
from dltypes.system import debug
from dltypes.system.progress import listening, progress
from dltypes.system.scratch import claimed_folder
from dltypes.system.worker import Worker


def test_results_and_progress_come_back_and_noise_does_not(capfd):
    steps = []
    with listening(steps.append), Worker("a test") as worker:
        worker.call(progress, "halfway")
        assert worker.call(os.write, 1, b"noise") == 5
        assert worker.call(os.getpid) != os.getpid()
    assert (steps, capfd.readouterr()) == (["halfway"], ("", ""))


def test_an_abort_becomes_an_error():
    with (
        Worker("a runtime") as worker,
        pytest.raises(DLTypesError, match="a runtime was ended by SIGABRT"),
    ):
        worker.call(os.abort)


def test_a_foreign_exception_becomes_ours_and_the_worker_lives_on():
    with Worker("a test") as worker:
        with pytest.raises(DLTypesError, match="ValueError"):
            worker.call(int, "x")
        assert worker.call(int, "7") == 7


def test_debugging_shows_a_childs_traceback_and_the_time_of_its_steps(capfd, monkeypatch):
    monkeypatch.setenv("DLTYPES_DEBUG", "1")
    with debug.timing_steps(), Worker("a test") as worker:
        worker.call(progress, "halfway")
        with pytest.raises(DLTypesError):
            worker.call(json.loads, "{")
        with pytest.raises(DLTypesError):
            worker.call(os.abort)
    shown = capfd.readouterr().err
    assert re.search(r"Traceback.*in raw_decode.*Fatal Python error: Aborted", shown, re.S)
    assert re.findall(r"debug: +\d+\.\d\d s  (.*)", shown) == ["starting", "halfway", "in all"]


def test_debugging_keeps_scratch_files_from_later_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DLTYPES_DEBUG", "1")
    with claimed_folder(tmp_path) as kept:
        (kept / "graph.onnx").touch()
    monkeypatch.delenv("DLTYPES_DEBUG")
    with claimed_folder(tmp_path):
        pass
    assert list(tmp_path.glob("*/*")) == [kept / "graph.onnx"]
    assert str(kept) in capsys.readouterr().err


@pytest.mark.parametrize(("setting", "is_shown"), [("1", True), ("0", False)])
def test_a_command_shows_its_traceback_only_when_debugging(run, monkeypatch, setting, is_shown):
    monkeypatch.setenv("DLTYPES_DEBUG", setting)
    result = run("inspect", "absent.onnx")
    assert (result.exit_code, "Traceback" in result.stderr) == (2, is_shown)


def test_a_hosted_object_keeps_its_state_until_it_is_released():
    with Worker("a test") as worker:
        worker.warm_up(int, "a failure here is left to the call that needs it")
        numbers = worker.host(list, [1])
        numbers.append(2)
        assert numbers.copy() == [1, 2]
        worker.release()
        assert numbers.copy() == [1]


def test_a_dead_worker_stays_dead_until_it_is_released():
    with Worker("a test") as worker:
        for function in (os.abort, os.getpid):
            with pytest.raises(DLTypesError, match="SIGABRT"):
                worker.call(function)
        worker.release()
        assert worker.call(int, "7") == 7

"""Run functions in a child process, where a framework can abort or print without harm."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO, Any, ParamSpec, TypeVar, cast

from dltypes.errors import DLTypesError, FileError, RunError, excerpt, root_cause
from dltypes.system import debug
from dltypes.system.progress import listening, progress

P = ParamSpec("P")
T = TypeVar("T")

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from dltypes.system.worker import serve; serve()"
)
_SIGNALS = {number.value: number.name for number in signal.Signals}

# By default, JAX and TensorFlow each take most of a GPU's memory as they start.
_SHARING_THE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
# Held by whatever runs a user's model in this process. Tracers are not thread-safe, and the
# settings that are changed around them (warnings, logging, random state) belong to all threads.
in_process = threading.RLock()


class Worker:
    """One child process. `title` names what runs in it, for the error if it dies."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed in __exit__)
        self._process = subprocess.Popen(
            # -P keeps files in the current folder from standing in for a package.
            [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(list(map(str, sys.path)))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if debug.is_on() else self._log,
            env=_SHARING_THE_GPU | dict(os.environ),
        )
        self._requests = cast("IO[bytes]", self._process.stdin)
        self._replies = cast("IO[bytes]", self._process.stdout)

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):
                stream.close()

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a module-level function there. Whatever goes wrong is raised as a DLTypesError."""
        try:
            _send(self._requests, (function, args, kwargs))
            while (reply := pickle.load(self._replies))[0] == "progress":
                progress(reply[1])
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._death() from None
        if reply[0] == "error":
            raise reply[1]
        return cast("T", reply[1])

    def _death(self) -> RunError:
        status = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        how = (
            f"was ended by {_SIGNALS.get(-status, f'signal {-status}')}"
            if status < 0
            else f"exited with {status}"
        )
        said = f": {excerpt(lines[-1], 300)}" if lines else ""
        hint = "it may have run out of memory" if status == -9 else ""
        return RunError(f"the process running {self._title} {how}{said}", hint)


def serve() -> None:
    """The child's main loop."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if debug.is_on():
        faulthandler.enable()  # A traceback for an abort too.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends this process.
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    with listening(lambda step: _send(replies, ("progress", step))):
        while requests.peek(1):
            try:
                function, args, kwargs = pickle.load(requests)
                reply = ("result", function(*args, **kwargs))
            except Exception as error:
                debug.show_traceback(error)
                reply = ("error", _as_ours(error))
            _send(replies, reply)


def _as_ours(error: Exception) -> DLTypesError:
    if isinstance(error, DLTypesError):
        return error
    if isinstance(error, OSError):
        return FileError(root_cause(error))
    return RunError(f"{type(error).__name__}: {root_cause(error)}")


def _send(stream: IO[bytes], message: Any) -> None:
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)

"""Run functions in a child process, where a framework can abort or print without harm."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import itertools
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
from functools import partial
from operator import attrgetter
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

# In a child, the objects that it hosts.
_objects: dict[int, object] = {}


class Worker:
    """One child process, which starts when it is first needed.

    `title` names what runs in it, for the error if it dies.
    """

    def __init__(self, title: str) -> None:
        self._title = title
        self._process: subprocess.Popen[bytes] | None = None
        self._unanswered = 0
        self._hosted: set[int] = set()
        self._keys = itertools.count()
        # Why the process ended, once a call has found it gone.
        self.death: RunError | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the process. A later call starts a new one."""
        if self._process is None:
            return
        self._process.kill()
        self._process.wait()
        for stream in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):
                stream.close()
        self._process, self._unanswered, self._hosted, self.death = None, 0, set(), None

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a module-level function there. Whatever goes wrong is raised as a DLTypesError."""
        try:
            while self._unanswered:
                self._receive()
            self._request(function, args, kwargs)
            kind, value = self._receive()
        except (EOFError, OSError, pickle.UnpicklingError):
            if self._process is None:
                raise
            self.death = self._cause_of_death(self._process.wait())
            raise self.death from None
        if kind == "error":
            raise value
        return cast("T", value)

    def warm_up(self, function: Callable[..., object], *args: object) -> None:
        """Start a call that imports what will be needed, and do not wait for it."""
        if self._process is None:
            with contextlib.suppress(OSError):  # The next call reports it.
                self._request(_import_with, (function, *args), {})

    def host(self, make: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """An object that is made there when it is first used. Only its methods can be used."""
        key = next(self._keys)

        def call(method: str, *given: object) -> object:
            if key not in self._hosted:
                self.call(_make, key, partial(make, *args, **kwargs))
                self._hosted.add(key)
            return self.call(_call_method, key, method, given)

        return cast("T", _Proxy(call, ()))

    def release(self) -> None:
        """Free the objects that it hosts, and replace the process if it has died."""
        if self._hosted:
            with contextlib.suppress(RunError):
                self.call(_release)
        self._hosted.clear()
        if self.death:
            self.close()

    def _request(self, *request: object) -> None:
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115  (see `close`)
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
        _send(self._requests, request)
        self._unanswered += 1

    def _receive(self) -> tuple[str, Any]:
        while (reply := pickle.load(self._replies))[0] == "progress":
            progress(reply[1])
        self._unanswered -= 1
        return reply[0], reply[1]

    def _cause_of_death(self, status: int) -> RunError:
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


class _Proxy:
    """Stands for a hosted object, or for one of its attributes."""

    def __init__(self, call: Callable[..., object], path: tuple[str, ...]) -> None:
        self._call, self._path = call, path

    def __getattr__(self, name: str) -> _Proxy:
        return _Proxy(self._call, (*self._path, name))

    def __call__(self, *args: object) -> object:
        return self._call(".".join(self._path), *args)


def _make(key: int, make: Callable[[], object]) -> None:
    _objects[key] = make()


def _call_method(key: int, method: str, args: tuple[object, ...]) -> object:
    return attrgetter(method)(_objects[key])(*args)


def _release() -> None:
    _objects.clear()
    gc.collect()  # A graph's nodes refer to each other, and hold its weights.


def _import_with(function: Callable[..., object], *args: object) -> None:
    """What an import makes lasts, so the garbage collector need not walk it, now or later."""
    gc.disable()
    try:
        function(*args)
    finally:
        gc.freeze()
        gc.enable()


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

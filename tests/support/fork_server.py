"""Fork each `Worker` from a server that has imported its framework, which takes seconds.

A worker is still a new process, which can abort or be killed, and in which no test has run.
The workers of a command that a test starts as a process are not forked, nor are any with `--full`.
"""

import gc
import importlib
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from dltypes.system import worker
from tests.support.torch_exporter import speed_up_the_exporter

ONNX = ["numpy", "ml_dtypes", "onnx", "onnx_ir", "onnxruntime"]
# By a word in the worker's title. A worker with none of them starts as usual.
IMPORTS = {
    "transformers": [*ONNX, "dltypes_transformers.sources", "dltypes_torch.export"],
    "torch": [*ONNX, "torch"],
    "tensorflow": [*ONNX, "tensorflow", "keras"],
    "jax": [*ONNX, "jax.numpy", "jax.export"],
    "onnx": ONNX,
    "litert": [*ONNX, "dltypes_litert.sources"],
}
ALIASES = {"keras": "tensorflow"}
# Variables that are read on import, so a fork would miss a change in them.
EARLY = ("CUDA_", "DLTYPES_", "JAX_", "KERAS_", "PYTHON", "XLA_")


class Server:
    def __init__(self, framework, env):
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair()
        code = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as m; m.serve()"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, framework],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                env=env,
            )

    def ask(self, request, descriptors=()):
        with self._lock:
            socket.send_fds(self._socket, [b"."], descriptors)
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            return int(self._socket.recv(64))

    def close(self):
        self._process.kill()
        self._process.wait()
        self._socket.close()


class Fork:
    """As much of `Popen` as a worker uses."""

    def __init__(self, server, command, log, env):
        (child_in, to_child), (from_child, child_out) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")
        self._server, self.returncode = server, None
        os.umask(umask := os.umask(0o022))
        request = {"command": command, "env": env, "cwd": str(Path.cwd()), "umask": umask}
        self.pid = server.ask(request, [child_in, child_out, log.fileno()])
        os.close(child_in)
        os.close(child_out)

    def kill(self):
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self.returncode is None:
            self.returncode = self._server.ask({"wait": self.pid})
        return self.returncode


@contextmanager
def forked_workers():
    def settings():
        return sys.path[0], {k: v for k, v in os.environ.items() if k.startswith(EARLY)}

    usual, servers, lock = settings(), {}, threading.Lock()

    def start(command, *, stderr, env, **pipes):
        title = sys._getframe(1).f_locals["self"]._title
        words = (ALIASES.get(word, word) for word in re.findall("[a-z]+", title.lower()))
        framework = next((word for word in words if word in IMPORTS), None)
        if framework is None or stderr is None or settings() != usual:
            return subprocess.Popen(command, stderr=stderr, env=env, **pipes)
        with lock:
            if framework not in servers:
                servers[framework] = Server(framework, env)
        return Fork(servers[framework], command, stderr, env)

    worker.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start})
    yield
    worker.subprocess = subprocess
    for server in servers.values():
        server.close()


def export_once():
    """The exporter imports and builds most of what it needs on first use."""
    import torch

    program = torch.export.export(torch.nn.Tanh().eval(), (torch.empty(2),))
    torch.export.save(program, file := io.BytesIO())
    torch.onnx.export(torch.export.load(file), verbose=False)


def serve():
    speed_up_the_exporter()
    for name in IMPORTS[sys.argv[1]]:
        importlib.import_module(name)
    if sys.argv[1] == "torch":
        export_once()
    gc.freeze()  # Or a fork's first collection would copy every page.
    requests = socket.socket(fileno=os.dup(0))
    while True:
        is_open, descriptors, *_ = socket.recv_fds(requests, 1, 3)
        if not is_open:
            return
        with requests.makefile("rb") as stream:
            request = json.loads(stream.readline())
        if "wait" in request:
            answer = os.waitstatus_to_exitcode(os.waitpid(request["wait"], 0)[1])
        elif (answer := os.fork()) == 0:
            requests.close()
            _become_worker(descriptors, **request)
        for descriptor in descriptors:
            os.close(descriptor)
        requests.send(b"%d" % answer)


def _become_worker(descriptors, command, env, cwd, umask):
    try:
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)
            os.close(descriptor)
        os.environ.update(env)
        os.chdir(cwd)
        os.umask(umask)
        sys.modules["numpy"].random.seed()
        code, *sys.argv[1:] = command[command.index("-c") + 1 :]
        exec(code, {})
    except SystemExit as error:
        os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

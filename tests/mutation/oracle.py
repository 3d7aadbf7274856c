"""Run graphs in ONNX Runtime, each in a process of its own, since a kernel may abort or hang."""

import os
import pickle
import resource
import signal
import subprocess
import sys

_SECONDS = 20
_BYTES = 4 << 30


class Oracle:
    """A server that has imported ONNX Runtime, and forks for each graph."""

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        self._server = subprocess.Popen([sys.executable, __file__], env=environment, **pipes)
        return self

    def __exit__(self, *error):
        self._server.communicate()

    def run(self, model, *feeds):
        """The outputs, by name, for the last of the feeds, or else the first error."""
        pickle.dump((model.SerializeToString(), feeds), self._server.stdin)
        self._server.stdin.flush()
        return pickle.load(self._server.stdout)


def _run(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
        found = [session.run(None, each) for each in feeds][-1]
    except Exception as error:
        return str(error) or type(error).__name__
    if any(x is None for x in found):
        return "it left an output unwritten"
    return {port.name: x for port, x in zip(session.get_outputs(), found, strict=True)}


def _in_a_child(model, feeds):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(_SECONDS)
            resource.setrlimit(resource.RLIMIT_AS, (_BYTES, _BYTES))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.dup2(2, 1)
            with os.fdopen(writer, "wb") as stream:
                stream.write(pickle.dumps(_run(model, feeds)))
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as stream:
        answer = stream.read()
    status = os.waitpid(child, 0)[1]
    return answer or pickle.dumps(f"the process died with status {status}")


def _serve():
    import onnx
    import onnxruntime

    # The first session registers every op's schema, which the children then need not do.
    text = '<ir_version: 9, opset_import: ["" : 18]> g (float x) => (float y) { y = Relu(x) }'
    assert _run(onnx.parser.parse_model(text).SerializeToString(), [{}]), onnxruntime
    while sys.stdin.buffer.peek(1):
        sys.stdout.buffer.write(_in_a_child(*pickle.load(sys.stdin.buffer)))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()

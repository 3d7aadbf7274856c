"""`hf://` addresses, through the real client and a small hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import numpy as np
import onnx
import onnx.parser
import pytest

from dltypes.errors import UsageError
from dltypes.files.hub import address_of

COMMIT = "c" * 40
ERRORS = {"gated": (403, "GatedRepo"), "missing": (404, "RepoNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlparse(self.path).path), self.server.files
        name = path.removeprefix("/api/models").split("/")[2]
        if name in ERRORS:
            return self.answer(ERRORS[name][0], b"", {"X-Error-Code": ERRORS[name][1]})
        if "/revision/" in path and not path.endswith(("main", COMMIT)):
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if "/resolve/" in path:
            file = path.split("/", 5)[5]
            self.server.fetched.add(file)
            return self.answer(200, files[file], {"ETag": digest(files[file])})
        about = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
            for name, data in files.items()
        ]
        return self.answer(200, json.dumps(tree if "/tree/" in path else about).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (
            headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        ).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(saved, tmp_path):
    graph = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[n, 300] x) => (float[n, 300] y) { y = Add(x, w) }""")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(300, np.float32), "w"))
    onnx.save(graph, tmp_path / "g.onnx", save_as_external_data=True, location="g.onnx_data")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {
            file.name: file.read_bytes() for file in saved("bert", "fill-mask")[1].iterdir()
        }
        server.files |= {f"onnx/{file.name}": file.read_bytes() for file in tmp_path.glob("g.*")}
        server.files |= {"pytorch_model.bin": b"twice", "modeling.py": b"code"}
        server.fetched = set()
        (work := tmp_path / "work").mkdir()

        def run(*args, **changes):
            env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
            env = {k: v for k, v in env.items() if not k.startswith("HF_")} | changes
            env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
            env["HF_HOME"] = str(tmp_path / "cache")
            command = [sys.executable, "-m", "dltypes", *args]
            return subprocess.run(command, env=env, cwd=work, capture_output=True, text=True)

        server.run, server.work = run, work
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_repository_converts_and_only_what_it_needs_is_downloaded(hub):
    done = hub.run("convert", "hf://org/model@main", "m.onnx")
    assert (done.returncode, done.stderr) == (0, "")
    assert "hf://org/model@main: ONNX does not enforce `seq <= 64`" in done.stdout
    assert hub.fetched == {"config.json", "model.safetensors"}


def test_one_file_comes_with_its_external_weights_and_then_works_offline(hub):
    address = "hf://org/model/onnx/g.onnx"
    report = json.loads(hub.run("check", address, "--format", "json").stdout)
    assert [(each["file"], each["verdict"]) for each in report["models"]] == [(address, "proved")]
    assert hub.fetched == {"onnx/g.onnx", "onnx/g.onnx_data"}
    assert "float32[n, 300]" in hub.run("inspect", address, HF_HUB_OFFLINE="1").stdout
    (hub.work / "pyproject.toml").write_text(f'[tool.dltypes]\nmodels = ["{address}"]')
    assert hub.run("check").stdout.startswith(f"ok {address}")
    assert hub.run("convert", address, "m.onnx", "--input", "x=float32[2, 300]").returncode == 0


@pytest.mark.parametrize(
    ("address", "env", "said"),
    [
        ("hf://org/missing", {}, "there is no such repository"),
        ("hf://org/gated", {}, "the repository is gated"),
        ("hf://org/model@v9", {}, "has no revision `v9`"),
        ("hf://org/model/onnx/h.onnx", {}, "did you mean `onnx/g.onnx`?"),
        ("hf://org/model", {"HF_HUB_OFFLINE": "1"}, "offline mode is on"),
        ("org/model", {}, "no such file"),
    ],
)
def test_what_cannot_be_downloaded_has_its_cause(address, env, said, hub):
    done = hub.run("convert", address, "m.onnx", **env)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr
    assert (list(hub.work.iterdir()), hub.fetched) == ([], set())


def test_an_address_is_read_into_its_parts():
    assert address_of("hf://a/b.c") == ("a/b.c", None, "")
    assert address_of("hf://a/b@refs/pr/7/onnx/m.onnx") == ("a/b", "refs/pr/7", "onnx/m.onnx")
    assert address_of("hf://a/b@x%2Fy/") == ("a/b", "x/y", "")
    for wrong in ("hf://gpt2", "hf://a/b/../../c"):
        with pytest.raises(UsageError, match="does not name a repository"):
            address_of(wrong)

"""Fixtures for the whole suite. Every model file is written by its own framework."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from dltypes.cli import cli

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """`files("onnx")` is a small model in that format. Do not change it."""
    from tests.support import models

    folder, made = tmp_path_factory.mktemp("models"), {}

    def get(kind):
        if kind not in made:
            made[kind] = models.WRITERS[kind](folder)
        return made[kind]

    return get


@pytest.fixture
def run():
    """Run the command in this process. An uncaught exception fails the test."""
    return lambda *args: CliRunner().invoke(cli, list(map(str, args)), catch_exceptions=False)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def validate():
    import jsonschema  # The GPU tests run where it is not installed.

    def validate(kind, document):
        schema = json.loads((ROOT / "schemas" / f"{kind}.schema.json").read_text())
        jsonschema.Draft202012Validator.check_schema(schema)
        jsonschema.validate(document, schema)
        return document

    return validate


@pytest.fixture(scope="session")
def run_without():
    """Run the command in a new process in which the given packages cannot be imported."""

    def run(packages, *args):
        hide = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))"
        code = f"{hide}; from dltypes.cli import main; main()"
        command = [sys.executable, "-c", code, *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run

"""What a release offers stays: its public surface, and the files that users stored with it."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest

import dltypes
from dltypes.checking.config import Config, Group, find_config
from dltypes.cli import VERBS, cli
from dltypes.core.codes import CODES
from dltypes.core.finding import ModelResult
from dltypes.core.precision import Layer, Precision

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests" / "stored"


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        is_named = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"argument {name} {'*' if is_named else place} {parameter.name}{default}"


def members(name, value):
    yield f"name {name}"
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif inspect.ismodule(value):
        for own in value.__all__:
            yield from members(f"{name}.{own}", getattr(value, own))
    elif dataclasses.is_dataclass(value):
        manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
        owns = {*dir(value), *(field.name for field in dataclasses.fields(value))}
        shown = (own for own in owns if f"`{own}`" in manual or f"`{own}(" in manual)
        yield from (f"member {name}.{own}" for own in shown)


def fields(path, schema):
    for key, value in schema.items():
        if isinstance(value, dict):
            if key == "properties":
                yield from (f"field {path}.{name}" for name in value)
            is_step = key not in ("properties", "items", "$defs", "additionalProperties")
            yield from fields(f"{path}.{key}" if is_step else path, value)


def surface():
    for name in dltypes.__all__:
        yield from members(name, getattr(dltypes, name))
    for part in (ModelResult, Precision, Layer):
        yield from members(part.__name__, part)
    for verb in VERBS:
        for option in cli.get_command(None, verb).params:
            yield from (f"flag {verb} {flag}" for flag in option.opts if flag.startswith("-"))
    yield from (f"code {name} {code.severity}" for name, code in CODES.items())
    for path in (ROOT / "schemas").glob("*.schema.json"):
        yield from fields(path.name.partition(".")[0], json.loads(path.read_text()))


def test_the_public_surface_is_the_pinned_one():
    """A line may be added to the file. None may be changed or taken out."""
    pinned, found = set((STORED / "surface.txt").read_text().splitlines()), set(surface())
    assert sorted(pinned - found) == []
    assert sorted(line for line in found - pinned if not line.startswith("member")) == []


@pytest.mark.parametrize("path", sorted(STORED.glob("report-*.json")), ids=lambda path: path.name)
def test_a_stored_report_fits_the_schema_and_each_field_is_still_written(path, validate):
    stored = validate("report", json.loads(path.read_text()))
    model, other = (dltypes.signature(inputs=[spec]) for spec in ("f32[1]", "f64[1]"))
    written = dltypes.check(model, against=other).to_dict()
    assert stored.keys() <= written.keys()
    for part in ("findings", "models"):
        assert stored[part][0].keys() <= written[part][0].keys()


def test_stored_settings_open_whole(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text((STORED / "settings-1.toml").read_text())
    (tmp_path / "models" / "text").mkdir(parents=True)
    for name in ("models/text/a.onnx", "half.onnx"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    shared = {"against": "contract.toml", "ignore": ("target-risk",)}
    groups = (
        Group(("models/text/a.onnx",), targets=("onnxruntime-cpu", "tensorrt"), **shared),
        Group(("half.onnx",), data="samples.npz", dtype="float16", **shared),
    )
    assert find_config() == Config(groups, strict=True)

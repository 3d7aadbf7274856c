"""What a project asks to have checked: `[tool.dltypes]` in its pyproject.toml."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dltypes import formats
from dltypes.checking.targets import TARGETS
from dltypes.core.codes import CODES
from dltypes.errors import DLTypesError, FileError, UsageError, did_you_mean, excerpt
from dltypes.files import hub
from dltypes.formats.document import load_document
from dltypes.protocols.deployments import deployment_named

_KEYS = ("models", "against", "targets", "data", "dtype", "ignore")
_TOP_KEYS = (*_KEYS, "strict", "group")
_HINTS = {
    "contract": "name the contract in `against`",
    "contracts": 'write `against = "contracts/{stem}.toml"`, or a group for each',
    "trust": "pass --trust on the command line",
    "strict": "it is for the whole run, so move it up to `[tool.dltypes]`",
}
_STEM = "{stem}"
_EXAMPLE = 'write `models = ["models/*.onnx"]` under `[tool.dltypes]`'


@dataclass(frozen=True)
class Group:
    """Models that are checked alike. Paths are relative to the current folder, or absolute."""

    models: tuple[str, ...] = ()
    against: str | None = None
    targets: tuple[str, ...] = ()
    data: str | None = None
    dtype: str | None = None
    ignore: tuple[str, ...] = ()


def one_contract_each(group: Group) -> list[Group]:
    """`{stem}` in `against` stands for each model's name without its suffix."""
    if group.against is None or _STEM not in group.against:
        return [group]
    return [
        replace(group, models=(model,), against=group.against.replace(_STEM, Path(model).stem))
        for model in group.models
    ]


@dataclass(frozen=True)
class Config:
    groups: tuple[Group, ...]
    strict: bool = False


def find_config() -> Config:
    """From the nearest pyproject.toml that has the table, up to the root of the repository."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        file = Path(os.path.relpath(folder / "pyproject.toml"))
        if file.is_file():
            with formats.reading(file):
                tools = load_document(file, "settings file", may_be_empty=True).get("tool")
                if isinstance(tools, dict) and "dltypes" in tools:
                    return _config(tools["dltypes"], file.parent)
        if (folder / ".git").exists():
            break
    raise UsageError(
        "no model is named, and no pyproject.toml here has `[tool.dltypes]`",
        f"pass a model, or {_EXAMPLE}",
    )


def _config(table: Any, folder: Path) -> Config:
    try:
        if not isinstance(table, dict):
            raise FileError("it is not a table", _EXAMPLE)
        shared = _group(table, _TOP_KEYS, Group(), folder)
        strict, tables = table.get("strict", False), table.get("group", [])
        if not isinstance(strict, bool):
            raise FileError("`strict` is not true or false", "write it without quotes")
        if not isinstance(tables, list) or not all(isinstance(own, dict) for own in tables):
            raise FileError("`group` is not a list of tables", "write `[[tool.dltypes.group]]`")
        if not shared.models and not tables:
            raise FileError("it names no models", _EXAMPLE)
    except DLTypesError as error:
        raise error.at("[tool.dltypes]") from None
    groups = [shared] if shared.models else []
    for number, own in enumerate(tables, 1):
        try:
            groups.append(_group(own, _KEYS, replace(shared, models=()), folder))
            if not groups[-1].models:
                raise FileError("it names no models", "give every group its `models`")
        except DLTypesError as error:
            raise error.at(f"group {number} of [tool.dltypes]") from None
    return Config(tuple(groups), strict)


def _group(table: Mapping[str, Any], keys: tuple[str, ...], base: Group, folder: Path) -> Group:
    for key in (key for key in table if key not in keys):
        hint = _HINTS.get(key) or did_you_mean(key, keys, f"the keys are {', '.join(keys)}")
        raise FileError(f"unknown key `{excerpt(key)}`", hint)
    given: dict[str, Any] = {}
    if "models" in table:
        found = (path for text in _texts(table, "models") for path in _matches(text, folder))
        given["models"] = tuple(dict.fromkeys(found))
    for key, known, kind in (("targets", TARGETS, "target"), ("ignore", CODES, "finding code")):
        if key in table:
            given[key] = _texts(table, key)
            names = (text.partition("@")[0] if key == "targets" else text for text in given[key])
            for name in (name for name in names if name not in known):
                listed = ", ".join(known) if key == "targets" else "listed by `dltypes explain`"
                hint = did_you_mean(name, known, f"they are {listed}")
                raise FileError(f"`{key}` has `{excerpt(name)}`, which is no {kind}", hint)
    for target in given.get("targets", ()):
        deployment_named(target)  # It refuses an unknown version.
    if "not-checked" in given.get("ignore", ()):
        raise FileError("`not-checked` cannot be ignored", "leave the file out of `models`")
    for key in (key for key in ("against", "data", "dtype") if key in table):
        if not isinstance(table[key], str) or not table[key]:
            raise FileError(f"`{key}` is not one name", f'write `{key} = "..."`')
        is_path = key != "dtype" and not hub.address_of(table[key])
        given[key] = str(folder / table[key]) if is_path else table[key]
    return replace(base, **given)


def _texts(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    values = table[key] if isinstance(table[key], list) else [table[key]]
    if not all(isinstance(value, str) and value for value in values):
        raise FileError(f"`{key}` is not a list of names", f'write `{key} = ["..."]`')
    return tuple(values)


def _matches(pattern: str, folder: Path) -> list[str]:
    """A file that has the very name is no pattern, so that `model[v2].onnx` finds itself."""
    if hub.address_of(pattern):
        return [pattern]
    is_name = "\0" in pattern or os.path.lexists(folder / pattern)
    # Unlike `Path.glob`, this passes over hidden folders such as .venv.
    found = [pattern] if is_name else glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    if not found:
        hint = "patterns start at this file's folder, and `**/` stands for any folders"
        raise FileError(
            f"`{excerpt(pattern)}` in `models` matches no file",
            "write `/` between folders" if "\\" in pattern else hint,
        )
    return sorted(str(folder / path) for path in found)

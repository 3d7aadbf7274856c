"""Import what `MODULE:NAME` names, which runs that module's code."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from dltypes.errors import UsageError, did_you_mean, root_cause


def import_named(name: str) -> tuple[ModuleType, Any]:
    """MODULE is found in the current folder too, and may be the path of a .py file."""
    home, _, path = name.rpartition(":")
    file = Path(home)
    sys.path.insert(0, str(file.resolve().parent if file.suffix == ".py" else Path.cwd()))
    sys.argv[:], sys.dont_write_bytecode = [home], True
    try:
        module = importlib.import_module(file.stem if file.suffix == ".py" else home)
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"cannot import {home}: {type(error).__name__}: {root_cause(error)}",
            "run the command where `python -c 'import ...'` finds it",
        ) from None
    found: Any = module
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            raise UsageError(f"{home} has no `{path}`", did_you_mean(attribute, dir(found)))
        found = getattr(found, attribute)
    return module, found

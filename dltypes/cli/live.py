"""The live model that `MODULE:NAME` names on the command line."""

from __future__ import annotations

import inspect
import os
import re
import sys
from contextlib import redirect_stdout
from typing import Any

from dltypes.errors import UsageError, root_cause
from dltypes.system import debug
from dltypes.system.importing import import_named
from dltypes.system.progress import progress

_NAME = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_MODULE_AND_NAME = re.compile(rf"(.+\.py|{_NAME}):{_NAME}")
_GATHERING = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def names_live_model(source: str) -> bool:
    """A file of that name comes first, and so does a drive letter."""
    is_path = os.path.lexists(source) or bool(os.path.splitdrive(source)[0] and ".py" not in source)
    return not is_path and _MODULE_AND_NAME.fullmatch(source) is not None


def live_model(name: str) -> Any:
    """A function or a class that needs no argument is called, and gives the model."""
    progress(f"importing {name}")
    with redirect_stdout(sys.stderr):  # What it prints must not mix with a JSON report.
        _, found = import_named(name)
        if not (inspect.isroutine(found) or inspect.isclass(found)) or _needs_arguments(found):
            return found
        try:
            return found()
        except (Exception, SystemExit) as error:
            debug.show_traceback(error)
            message = f"calling {name} raised {type(error).__name__}: {root_cause(error)}"
            raise UsageError(message, "name a model, or a function that returns one") from None


def _needs_arguments(function: Any) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in.
        return True
    return any(each.default is each.empty and each.kind not in _GATHERING for each in parameters)

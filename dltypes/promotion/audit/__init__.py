"""`audit`: run a user's function, and judge each op in it by the rules of another framework."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dltypes.core.finding import ModelResult, Report, Verdict
from dltypes.errors import DLTypesError, RunError, UsageError, root_cause
from dltypes.promotion import rules
from dltypes.protocols import registry

SOURCES = ("torch", "jax", "tensorflow", "keras")
_EAGERLY = (
    " eagerly. `jax.jit` and `tf.function` are off during an audit, so a number that an inner one "
    "is given, or a loop's index, stays a Python number: make a tensor of it"
)


def audit(fn: Callable[..., Any], /, *args: Any, to: str, **kwargs: Any) -> Report:
    """Call `fn` once, and report each of its lines that the framework `to` would compute otherwise,
    and each that loses a value as it is."""
    from dltypes.promotion.audit.auditor import Auditor
    from dltypes.promotion.calls import hooking
    from dltypes.system.worker import in_process

    if not callable(fn):
        raise UsageError(f"a {type(fn).__name__} cannot be called", "pass a function or a module")
    adapters = {
        name: registry.adapter(name).audit_hooks() for name in SOURCES if sys.modules.get(name)
    }
    auditor = Auditor(rules.find_mode(to), adapters, sys._getframe())
    with in_process, ExitStack() as stack:
        stack.enter_context(_same_random_state())
        hooks: dict[Any, Any] = {}
        for adapter in adapters.values():
            args, kwargs = adapter.as_received(fn, (args, kwargs))
            hooks.update(stack.enter_context(adapter.reporting_to(auditor)))
        try:
            with hooking(hooks, auditor):
                fn(*args, **kwargs)
        except DLTypesError:
            raise
        except Exception as error:
            raise RunError(
                f"{auditor.place_of(error)}{name_of(fn)} raised "
                f"{type(error).__name__}: {root_cause(error)}",
                "pass inputs on which it runs" + (_EAGERLY if adapters.keys() - {"torch"} else ""),
            ) from error
    findings = auditor.findings()
    codes = {finding.code for finding in findings}
    verdict: Verdict = "unchecked" if "audit-unchecked" in codes else "tested"
    failed = any(finding.severity == "error" for finding in findings)
    return Report(findings, (ModelResult(name_of(fn), "failed" if failed else verdict),))


def name_of(fn: Any) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__))


@contextmanager
def _same_random_state() -> Iterator[None]:
    import numpy as np

    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

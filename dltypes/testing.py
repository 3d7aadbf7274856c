"""Assertions for a test suite. Each raises AssertionError, and takes any framework's tensors."""

from __future__ import annotations

from typing import Any

from dltypes.annotations.matching import Bindings, match
from dltypes.annotations.patterns import leaf_of
from dltypes.core.finding import Report
from dltypes.core.ports import leaves
from dltypes.errors import MismatchError
from dltypes.exchange.converter import convert
from dltypes.exchange.specs import is_tensor
from dltypes.models import check
from dltypes.tensors import spec

__all__ = ["assert_close", "assert_model", "assert_spec"]


def assert_spec(tensors: Any, specs: Any, /, **sizes: int) -> dict[str, Any]:
    """Hold a tensor, or nested ones, to specs nested alike. Returns the size of each symbol."""
    __tracebackhide__ = True
    bound: Bindings = {name: (size, "the test", None) for name, size in sizes.items()}
    pairs = _paired(tensors, specs)
    try:
        match([(place, leaf_of(spec(wanted)), tensor) for place, tensor, wanted in pairs], bound)
    except MismatchError as error:
        raise AssertionError(str(error)) from None
    return {name: entry[0] for name, entry in bound.items()}


def assert_close(
    actual: Any, expected: Any, *, max_error: float | None = None, check_dtype: bool = True
) -> None:
    """Compare tensors, or nested ones, with the tolerance of their dtype or `max_error`."""
    __tracebackhide__ = True
    import numpy as np

    from dltypes.verify.compare import compare, in_coarser_dtype

    for place, *pair in _paired(actual, expected):
        have, want = (convert(x, "numpy", device="cpu") if is_tensor(x) else x for x in pair)
        # A Python number has no dtype of its own.
        is_loose = not check_dtype or not all(map(is_tensor, pair))
        have, want = np.asarray(have), np.asarray(want)
        have, want = in_coarser_dtype(have, want) if is_loose else (have, want)
        if problem := compare(want, have, max_error, "the expected one").problem:
            raise AssertionError(f"{place} {problem}")


def assert_model(model: Any, against: Any = None, *, strict: bool = True) -> Report:
    """`check`, as an assertion whose message has the findings."""
    __tracebackhide__ = True
    report = check(model, against=against, strict=strict)
    if not report.ok:
        lines = (
            f"{f.severity}[{f.code}] {f.message}"
            + "".join(f"\n  {label}: {text}" for label, text in details if text)
            for f in report.findings
            for details in [(("node", f.node), ("fails", f.example), ("fix", f.hint))]
        )
        raise AssertionError("\n".join(lines))
    return report


def _paired(actual: Any, expected: Any) -> list[tuple[str, Any, Any]]:
    __tracebackhide__ = True
    if is_tensor(actual) and isinstance(expected, list):
        return [("the tensor", actual, expected)]
    have, want = ({".".join(map(str, p)): x for p, x in leaves(t)} for t in (actual, expected))
    if have.keys() != want.keys():
        raise AssertionError(f"it has the entries {sorted(have)}, not {sorted(want)}")
    return [(f"`{name}`" if name else "the tensor", have[name], want[name]) for name in have]

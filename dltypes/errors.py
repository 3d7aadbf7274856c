"""The errors and the one warning that dltypes raises."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class DLTypesError(Exception):
    """The base of every error that dltypes raises: a cause and, where there is one, a fix."""

    # Without this, `tf.function` raises an error of another class in its place.
    ag_pass_through = True

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message

    def at(self, place: object) -> DLTypesError:
        """Put the file or entry that the error is about in front of its message."""
        self.message = f"{place}: {self.message}"
        self.args = (self.message, self.hint)
        return self


class SpecError(DLTypesError, ValueError):
    """A dtype, dim, constraint or spec that has no meaning, or none in the asked framework."""


class AmbiguousDTypeError(SpecError):
    """A name such as `float`, which frameworks read as different dtypes."""


class FileError(DLTypesError):
    """A file that cannot be read or written."""


class UsageError(DLTypesError):
    """Arguments that do not fit together, or do not fit the model."""


class MissingPackageError(DLTypesError, ImportError):
    """A framework that the request needs is not installed."""


class ExchangeError(DLTypesError, ValueError):
    """A tensor that cannot be handed to a framework or a device as it is."""


class CastError(ExchangeError):
    """A cast that would change a value by more than its mode allows."""


class MismatchError(DLTypesError, TypeError):
    """A value that does not have the type that an annotation or a signature gives it."""


class PromotionError(DLTypesError, TypeError):
    """An op that the framework refuses for these operands."""


class RunError(DLTypesError):
    """A framework refused to export, load or run a model."""


class MissingKernelError(RunError):
    """A runtime cannot load a valid graph, because it has no kernel for one of the nodes."""


class LossWarning(UserWarning):
    """A translation dropped something that the target cannot express."""


def warn_lost(what: str, target: str) -> None:
    """Warn, at the user's own line, that `target` has no place for `what`."""
    frame, level = sys._getframe(), 1
    while frame.f_back and is_ours(frame.f_globals.get("__name__", "")):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{target} cannot hold {what}", LossWarning, stacklevel=level)


def is_ours(module: str) -> bool:
    """Whether the module is part of dltypes, or of one of its adapters."""
    return module.partition(".")[0].partition("_")[0] == "dltypes"


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:200].lower(), by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    match = closest(word, choices)
    return otherwise if match is None else f"did you mean `{match}`?"


def excerpt(text: str, limit: int = 80) -> str:
    """Text from a user's file, short enough for a message."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listing(names: Iterable[object], limit: int = 8) -> str:
    quoted = [f"`{name}`" for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more if quoted else "none"


def root_cause(error: BaseException) -> str:
    """One line from the innermost cause of a framework's error."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(error).split()) or type(error).__name__
    # What the system said often comes last, after long paths.
    return text if len(text) <= 460 else excerpt(text, 400) + text[-60:]


@contextmanager
def failing_as(kind: type[DLTypesError], what: str = "", hint: str = "") -> Iterator[None]:
    """Report whatever a framework raises as one of our errors: `what`, then the root cause."""
    try:
        yield
    except Exception as error:
        raise kind(f"{what}: {root_cause(error)}" if what else root_cause(error), hint) from error

"""Read a file's signature with the standard library alone: no weights loaded, no code run."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dltypes.core.finding import ConversionError
from dltypes.core.signature import Signature
from dltypes.errors import (
    DLTypesError,
    FileError,
    MissingPackageError,
    UsageError,
    did_you_mean,
    listing,
)
from dltypes.formats.blob import damaged

_DEFAULT_SIGNATURES = ("serving_default", "model")
# Readers index into the file's own structures, which can be of any shape.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
UNREADABLE = "its structure is damaged"


def ranked(signatures: Sequence[Signature]) -> list[Signature]:
    """One model's signatures with the default one first, each knowing the names of all."""
    ordered = sorted(signatures, key=lambda s: (s.name not in _DEFAULT_SIGNATURES, s.name or ""))
    names = tuple(signature.name for signature in ordered if signature.name is not None)
    return [replace(signature, available=names) for signature in ordered]


def has_default(signatures: Sequence[Signature]) -> bool:
    return len(signatures) == 1 or signatures[0].name in _DEFAULT_SIGNATURES


def pick(signatures: Sequence[Signature], name: str | None) -> Signature:
    for signature in signatures:
        if name is None or signature.name == name:
            return signature
    available = signatures[0].available
    otherwise = f"it has {listing(available)}" if available else "its only one has no name"
    raise UsageError(f"no signature `{name}`", did_you_mean(str(name), available, otherwise))


def label(model: object) -> str | None:
    """The file's name as the caller wrote it; None for a live model."""
    return str(os.fspath(model)) if isinstance(model, str | os.PathLike) else None


@contextmanager
def about(model: object) -> Iterator[None]:
    """Put the file's name, if the model is one, in front of any error."""
    try:
        yield
    except DLTypesError as error:
        if label(model) is not None:
            error.at(label(model))
        raise


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one error that names it."""
    try:
        yield
    except (ConversionError, MissingPackageError):
        raise
    except DLTypesError as error:
        raise FileError(error.message, error.hint).at(path) from error.__cause__
    except MALFORMED as error:
        raise damaged(UNREADABLE).at(path) from error
    except FileNotFoundError as error:
        other = error.filename and Path(error.filename) != Path(str(path))
        cause = f"it needs {error.filename}, which is missing" if other else "no such file"
        raise FileError(cause).at(path) from None
    except OSError as error:
        raise FileError(error.strerror or str(error)).at(path) from None
    except RecursionError:
        raise FileError("it is nested too deeply").at(path) from None

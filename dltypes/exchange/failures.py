"""What a caller sees when a framework raises."""

from __future__ import annotations

from typing import NoReturn

from dltypes.errors import DLTypesError, ExchangeError, root_cause

# Callers catch these by their class, to try again with a smaller size.
_OUT_OF_MEMORY = ("MemoryError", "OutOfMemoryError", "ResourceExhaustedError")


def raise_as_ours(error: Exception, place: str | None = None) -> NoReturn:
    if isinstance(error, DLTypesError):
        raise error.at(place) if place else error
    is_exhausted = "RESOURCE_EXHAUSTED" in str(error)  # JAX has one class for all its errors.
    if is_exhausted or any(cls.__name__ in _OUT_OF_MEMORY for cls in type(error).__mro__):
        raise error
    refusal = ExchangeError(f"the framework refused it: {root_cause(error)}")
    raise (refusal.at(place) if place else refusal) from error

"""All that a framework's graph has and ONNX cannot, gathered into one error."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from dltypes.errors import RunError, listing

OUTSIDE = "compute it outside the model and pass the result in"
_MAX_PLACES = 4


class Refusal(NamedTuple):
    """`place` is a node's name or a line of source, if either is known."""

    what: str
    place: str | None
    hint: str


def as_error(refusals: Iterable[Refusal]) -> RunError:
    places: dict[str, dict[str, None]] = {}
    hints: dict[str, None] = {}
    for what, place, hint in refusals:
        places.setdefault(what, {}).update({place: None} if place else {})
        hints[hint] = None
    listed = (
        f"{what} at {listing(at, _MAX_PLACES)}" if at else what for what, at in places.items()
    )
    return RunError(f"these cannot be converted to ONNX: {'; '.join(listed)}", "; ".join(hints))

"""What cannot be translated, in the user's words, with a way forward."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from dltypes.core.errors import RunError

_OUTSIDE = "compute it outside the model and pass the result in"
_KINDS = [
    (
        r"lapack|solver|cholesky|triangular_solve|blas|_lu_|Eigh|Qr|Lu",
        "linear algebra",
        f"ONNX has no matrix decompositions or solvers: {_OUTSIDE}",
    ),
    (r"callback|infeed|outfeed|send|recv", "a call to the host", "remove the callback or print"),
    (r"rng", "XLA's own random numbers", "use a threefry key, or pass the numbers in"),
    (
        r"^all_|collective|reduce_scatter|partition_id|replica_id|manual_computation|SPMD",
        "work across devices",
        "export the function for one device, without shard_map or pmap",
    ),
    (r"triton|mosaic|tpu_custom", "a Pallas kernel", "export its plain JAX version"),
]
_MAX_PLACES = 4


class Refusal(NamedTuple):
    what: str
    source: str | None
    hint: str


class Unsupported(Exception):
    def __init__(self, what: str, hint: str) -> None:
        self.what, self.hint = what, hint


def for_op(name: str) -> Unsupported:
    for pattern, kind, hint in _KINDS:
        if re.search(pattern, name):
            return Unsupported(f"`{name.lstrip('@')}` ({kind})", hint)
    hint = f"write it with other ops, or {_OUTSIDE}"
    return Unsupported(f"the custom call `{name[1:]}`" if name[0] == "@" else f"`{name}`", hint)


def for_type(element: str) -> Unsupported:
    if element.startswith("complex"):
        return Unsupported("complex numbers", "keep real and imaginary parts in separate arrays")
    if "token" in element:
        return Unsupported("an ordered side effect", "remove the callback or print")
    return Unsupported(f"the type `{element}`", "use floats of 16 bits or more, and integers of 8")


def as_error(refusals: Iterable[Refusal]) -> RunError:
    places: dict[str, list[str]] = {}
    hints: dict[str, None] = {}
    for what, source, hint in refusals:
        places.setdefault(what, []).extend([source] if source else [])
        hints[hint] = None

    def located(what: str, sources: list[str]) -> str:
        more = f" and {len(sources) - _MAX_PLACES} more" if len(sources) > _MAX_PLACES else ""
        return f"{what} at {', '.join(sources[:_MAX_PLACES])}{more}" if sources else what

    listed = "; ".join(located(what, sources) for what, sources in places.items())
    return RunError(f"these cannot be translated to ONNX: {listed}", "; ".join(hints))

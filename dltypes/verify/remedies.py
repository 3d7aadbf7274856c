"""What a caller can do about a conversion that differs from its source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from dltypes.core.signature import Signature
from dltypes.core.spec import with_symbols
from dltypes.symbolic.constraint import (
    Constraint,
    all_of,
    at_least,
    at_most,
    bounds,
    conjuncts,
    describe,
    equal,
)
from dltypes.symbolic.dim import symbol
from dltypes.verify.inputs import Style
from dltypes.verify.judge import Mismatch

_CHANGE_IT = "write that step of the model in other ops"
_MAX_DIMS = 4


def for_error(mismatch: Mismatch) -> str:
    if mismatch.error is None or not 0 < mismatch.error < math.inf:
        return _CHANGE_IT
    # Other inputs will have a somewhat worse worst difference.
    room = 10 ** math.ceil(math.log10(3 * mismatch.error))
    return f"{_CHANGE_IT}; or, if that is close enough, pass --max-error {room:g}"


def for_values(style: Style, otherwise: str) -> str:
    if style.is_beyond_data:
        return f"{_CHANGE_IT}; or, if such values never occur, pass real inputs with --data"
    return _CHANGE_IT if "--max-error" in otherwise else otherwise


def limits_to_try(
    failing: Mapping[str, int], working: Sequence[Mapping[str, int]], proved: Sequence[Constraint]
) -> Iterator[Constraint]:
    """Limits that rule out the failing sizes, from those that cost a caller least."""
    if not all_of(proved).holds(failing):
        yield all_of(proved)
        return
    usual = working[0]
    names = [name for name, size in failing.items() if usual.get(name, size) != size]
    for name in names[:_MAX_DIMS]:
        sizes = [each.get(name, usual[name]) for each in working]
        if failing[name] < min(sizes):
            yield at_least(symbol(name), failing[name] + 1)
        elif failing[name] > max(sizes) > usual[name]:
            yield at_most(symbol(name), max(sizes))
    yield from (equal(symbol(name), usual[name]) for name in names[:_MAX_DIMS])
    for pinned in (list(usual)[1:], usual):  # The first dim is most often the batch.
        if len(pinned) > 1:
            yield all_of(equal(symbol(name), usual[name]) for name in pinned)


def for_limit(limit: Constraint, signature: Signature) -> str:
    pins = {name: low for name, (low, high) in bounds([limit]).items() if low and low == high}
    if len(pins) == len(conjuncts([limit])):
        return f"it matches with {pinning(pins, signature)}"
    flags = " ".join(f"--require '{text}'" for text in describe([limit]))
    return f"it matches at the other sizes: rule these out with {flags}"


def pinning(pins: Mapping[str, int], signature: Signature) -> str:
    """The dims, and the flags that pin them."""
    specs = {name: spec for name, spec in signature.inputs.items() if pins.keys() & spec.symbols}
    flags = (f"--input '{name}={with_symbols(spec, pins)}'" for name, spec in specs.items())
    return f"{' and '.join(f'`{name}`' for name in pins)} pinned: pass {' '.join(flags)}"

"""Count what a cast would change, on the tensor's own device."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from dltypes.casting.bitwise import Caster, Number, Outcome
from dltypes.casting.rules import scalar_of
from dltypes.core.dtype import DType
from dltypes.protocols.tensors import Kernels

_NO_ERROR = -(1 << 20)


@dataclass(frozen=True)
class CastReport:
    """Of `size` values, how many a cast would change. Each is counted once, for its worst change,
    except that those in `truncated` are `inexact` too."""

    source: DType
    target: DType
    size: int
    overflowed: int = 0
    lost_nan: int = 0
    underflowed: int = 0
    inexact: int = 0
    truncated: int = 0
    max_error: float = 0.0
    first_index: tuple[int, ...] | None = None
    first_refused: tuple[int, ...] | None = None

    def __str__(self) -> str:
        head = f"{self.source} to {self.target}, {self.size:,} values: "
        if self.first_index is None:
            return head + "all exact"
        counts = {
            "out of range": self.overflowed,
            "NaN lost": self.lost_nan,
            "underflowed": self.underflowed,
            "truncated": self.truncated,
            "rounded": self.inexact - self.truncated,
        }
        changes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        error = f"; worst error in range {self.max_error:.3g}" if self.max_error else ""
        return f"{head}{changes}; first at {list(self.first_index)}{error}"


def survey(ops: Kernels, x: Any, source: DType, target: DType) -> CastReport:
    shape = tuple(map(int, x.shape))
    counts: Counter[str] = Counter()
    firsts: dict[str, tuple[int, ...]] = {}
    start, max_error = 0, 0.0
    for piece in ops.pieces(x) if math.prod(shape) else ():
        counted, located, errors = ops.fuse(_tally)(ops, (source, target), piece)
        counts.update({name: int(count) for name, count in counted.items()})
        for name, (found, index) in located.items():
            if name not in firsts and bool(found):
                firsts[name] = unravel(start + int(index), shape)
        for significand, exponent in errors:
            max_error = max(max_error, math.ldexp(int(significand), int(exponent)))
        start += math.prod(piece.shape)
    fields: dict[str, Any] = {**counts, **firsts}
    return CastReport(source, target, math.prod(shape), max_error=max_error, **fields)


def unravel(flat: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _tally(ops: Kernels, dtypes: tuple[DType, DType], x: Any) -> Any:
    source, target = dtypes
    caster = Caster(ops, scalar_of(source), scalar_of(target))
    real, *imaginary = ops.parts(x) if source.kind == "complex" else (x,)
    outcomes = [caster.cast(real)]
    for part in imaginary:
        outcomes.append(caster.cast(part) if target.kind == "complex" else _dropped(caster, part))

    def either(masks: Any) -> Any:
        return reduce(operator.or_, masks)

    overflowed = either(outcome.overflowed for outcome in outcomes)
    lost_nan = either(outcome.lost_nan for outcome in outcomes) & ~overflowed
    lost = overflowed | lost_nan
    truncated = either(outcome.truncated for outcome in outcomes) & ~lost
    underflowed = either(outcome.underflowed for outcome in outcomes) & ~(lost | truncated)
    changed = either(outcome.error.significand != 0 for outcome in outcomes) | lost | truncated
    masks = {
        "overflowed": overflowed,
        "lost_nan": lost_nan,
        "underflowed": underflowed,
        "truncated": truncated,
        "inexact": changed & ~(lost | underflowed),
    }
    firsts = {"first_index": changed, "first_refused": lost | truncated}
    return (
        {name: ops.count(mask) for name, mask in masks.items()},
        {name: (ops.any_of(mask), ops.first(mask)) for name, mask in firsts.items()},
        [_largest(caster, outcome.error) for outcome in outcomes],
    )


def _dropped(caster: Caster, imaginary: Any) -> Outcome:
    number = caster.read(imaginary)
    never = number.significand < 0
    error = caster.ops.where(number.nan | number.infinite, 0, number.significand)
    truncated = number.significand != 0
    return Outcome(None, never, never, truncated, never, number._replace(significand=error))


def _largest(caster: Caster, error: Number) -> tuple[Any, Any]:
    """As a significand and an exponent, since a float on the device might not hold it."""
    ops, point = caster.ops, min(error.point, caster.width - 2)
    size, exponent, *_ = caster.normalised(error._replace(point=point))
    exponent = ops.where(size == 0, _NO_ERROR, exponent - error.point)
    highest = ops.largest(exponent)
    return ops.largest(ops.where(exponent == highest, size, 0)), highest

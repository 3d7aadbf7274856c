"""What running a model in a narrow dtype showed."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any


def cosine_text(cosine: float) -> str:
    """With two digits after the nines, rounded down."""
    digits = min(max(2 - math.ceil(math.log10(max(1 - cosine, 1e-9))), 2), 9)
    return f"{math.floor(cosine * 10**digits) / 10**digits:.{digits}f}"


@dataclass(frozen=True)
class Layer:
    """A node that computes floats. `peak` and `typical` are sizes of its output's values.

    `error` is its distance from the float32 output, relative to that. `reason` says why the node
    is wider than was asked.
    """

    name: str
    op: str
    dtype: str
    peak: float | None = None
    typical: float | None = None
    error: float | None = None
    reason: str | None = None
    is_mask: bool = False


@dataclass(frozen=True)
class Precision:
    """The cosines and the error are those of the `judged` samples, which steered no choice; where
    there were none to spare, they are those of all `samples`."""

    dtype: str
    samples: int
    judged: int
    is_generated: bool = False
    worst_cosine: float | None = None
    mean_cosine: float | None = None
    max_error: float | None = None
    # How many times larger the values of `tightest` could be before they overflow.
    headroom: float | None = None
    tightest: str | None = None
    bytes_before: int | None = None
    bytes_after: int | None = None
    casts: int | None = None
    clamped: tuple[str, ...] = ()
    layers: tuple[Layer, ...] = field(default=(), repr=False)

    @property
    def basis(self) -> str:
        count, kind = self.judged or self.samples, "generated " * self.is_generated
        held = "held-out " * (0 < self.judged < self.samples)
        return f"{count:,} {held}{kind}sample{'s' * (count != 1)}"

    @property
    def kept(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.reason)

    def to_dict(self) -> dict[str, Any]:
        fields = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in asdict(self).items()
            if name != "layers"
        }
        kept = [
            {"node": k.name, "op": k.op, "dtype": k.dtype, "reason": k.reason} for k in self.kept
        ]
        return fields | {"clamped": list(self.clamped), "kept": kept}

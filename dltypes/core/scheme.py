"""How a checkpoint's quantized tensor is stored, however many tensors the file spreads it over."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import parse_dtype

# What a scheme may have besides its scales.
FEATURES = {
    "zero_points": "zero points",
    "offsets": "float offsets",
    "codebook": "a codebook",
    "quantized_scales": "quantized scales",
    "group_index": "a group index",
    "global_scale": "a global scale",
}


@dataclass(frozen=True)
class Scheme:
    """`block` is the part of the last axes that shares one scale, and empty if all of it does.

    `tensors` are the stored ones that hold it, in `nbytes` altogether.
    """

    name: str
    block: tuple[int, ...]
    scale_dtype: DType
    features: frozenset[str] = frozenset()
    tensors: tuple[str, ...] = field(default=(), compare=False)
    nbytes: int = field(default=0, compare=False)

    def __str__(self) -> str:
        block = " x ".join(map(str, self.block))
        scales = f"{self.scale_dtype} scales for blocks of {block}"
        features = (text for key, text in FEATURES.items() if key in self.features)
        parts = [scales if block else f"one {self.scale_dtype} scale", *features]
        return f"{self.name}: {', '.join(parts)}"

    def to_dict(self, count: int) -> dict[str, Any]:
        """For a tensor of `count` elements."""
        return {
            "name": self.name,
            "block": list(self.block),
            "scale_dtype": self.scale_dtype.name,
            **{key: key in self.features for key in FEATURES},
            "tensors": list(self.tensors),
            "bytes": self.nbytes,
            "bits_per_weight": 8 * self.nbytes / count if count else 0.0,
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Scheme:
        return cls(
            str(fields["name"]),
            tuple(map(int, fields["block"])),
            parse_dtype(fields["scale_dtype"]),
            frozenset(key for key in FEATURES if fields.get(key)),
            tuple(map(str, fields["tensors"])),
            int(fields["bytes"]),
        )

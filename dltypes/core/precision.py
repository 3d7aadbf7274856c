"""What running a model in a narrow dtype showed."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Precision:
    dtype: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

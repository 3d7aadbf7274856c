"""What the ONNX adapter does for narrow dtypes."""

from __future__ import annotations

from typing import Protocol


class HubPrecision(Protocol):
    pass

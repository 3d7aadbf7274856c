"""Judge a model's narrow arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dltypes.checking.graph import Proof
from dltypes.core.finding import Finding
from dltypes.core.precision import Precision
from dltypes.core.signature import Signature


@dataclass(frozen=True)
class Arithmetic:
    findings: tuple[Finding, ...] = ()
    precision: Precision | None = None


def judge_arithmetic(
    source: Any,
    model: Signature,
    proof: Proof | None,
    known: Sequence[Finding],
    data: Any,
    dtype: Any,
    trust: bool,
) -> Arithmetic:
    return Arithmetic()

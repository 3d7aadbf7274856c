"""Every finding code. Codes are stable: one is never renamed or given another meaning."""

from dltypes.core.codes import (
    audits,
    behaviour,
    checks,
    comparisons,
    conversions,
    precision,
    targets,
    weights,
)
from dltypes.core.codes.code import SEVERITIES, Code, Severity

__all__ = ["CODES", "SEVERITIES", "Code", "Severity"]

CODES = checks.CODES | behaviour.CODES | targets.CODES | precision.CODES | conversions.CODES
CODES |= comparisons.CODES | weights.CODES | audits.CODES

"""What a check or a conversion found."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from dltypes.core.codes import CODES, Severity
from dltypes.errors import DLTypesError

if TYPE_CHECKING:
    from dltypes.core.differences import Differences
    from dltypes.core.precision import Precision

FORMAT_VERSION = 1
_LEFT_OPEN = ("unproved", "target-unchecked")

Verdict = Literal["proved", "tested", "unchecked", "failed"]


@dataclass(frozen=True)
class Finding:
    """One problem. `witness` gives sizes that show it, and `example` the inputs at those sizes.

    Where a node is responsible, `node` names it and says what it does, and `source` is the
    line that it was exported from. `confirmed` says that its runtime showed the problem too.
    In an audit, `line` is the number of a line in `file`, and `source` is its text.
    `target` names the deployment target that it is about.
    """

    code: str
    message: str
    hint: str
    where: str | None = None
    file: str | None = None
    witness: Mapping[str, int] | None = None
    example: Mapping[str, str] | None = None
    node: str | None = None
    source: str | None = None
    confirmed: bool = False
    line: int | None = None
    target: str | None = None
    # The rest is for dltypes' own decisions, and is in no report.
    # The op that a converter lacks, as ONNX or else as the converter's own framework names it.
    missing_op: str | None = field(default=None, repr=False, compare=False)
    missing_native_op: str | None = field(default=None, repr=False, compare=False)
    # Whether it is the source model that failed, and not its conversion.
    blames_source: bool = field(default=False, repr=False, compare=False)
    # What confirmed it.
    runtime: str = field(default="ONNX Runtime", repr=False, compare=False)

    @property
    def severity(self) -> Severity:
        return CODES[self.code].severity

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "severity": self.severity,
            "file": self.file,
            "where": self.where,
            "message": self.message,
            "hint": self.hint,
            "witness": None if self.witness is None else dict(self.witness),
            "example": None if self.example is None else dict(self.example),
            "node": self.node,
            "source": self.source,
            "confirmed": self.confirmed,
            "line": self.line,
            "target": self.target,
        }


@dataclass(frozen=True)
class Trial:
    """One run of a source and its conversion. `data` names the batch, unless it was generated.
    `values` says how generated values were out of the ordinary, if they were."""

    sizes: Mapping[str, int]
    max_error: float
    data: str | None = None
    values: str | None = None


@dataclass(frozen=True)
class Profile:
    """The smallest, the tuned and the largest shape of each input whose shape varies."""

    min: Mapping[str, tuple[int, ...]]
    opt: Mapping[str, tuple[int, ...]]
    max: Mapping[str, tuple[int, ...]]

    def to_dict(self) -> dict[str, dict[str, list[int]]]:
        points = asdict(self).items()
        return {point: {n: list(shape) for n, shape in shapes.items()} for point, shapes in points}


@dataclass(frozen=True)
class TargetResult:
    """`version` is the one that was judged against. `command` builds a TensorRT engine."""

    name: str
    verdict: Literal["supported", "unsupported", "unchecked"]
    version: str | None = None
    profile: Profile | None = None
    command: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"profile": self.profile and self.profile.to_dict()}


@dataclass(frozen=True)
class ModelResult:
    file: str | None
    verdict: Verdict
    signature: str | None = None
    constraints: tuple[str, ...] = ()
    symbols: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    comparisons: tuple[Trial, ...] = ()
    coverage: Mapping[str, int] | None = None
    precision: Precision | None = None
    targets: tuple[TargetResult, ...] = ()
    # A verdict for each of the contract's clauses on behaviour.
    behaviour: Mapping[str, Verdict] = field(default_factory=dict)
    differences: Differences | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "signature": self.signature,
            "verdict": self.verdict,
            "constraints": list(self.constraints),
            "symbols": {name: dict(place) for name, place in self.symbols.items()},
            "coverage": None if self.coverage is None else dict(self.coverage),
            "comparisons": [asdict(comparison) for comparison in self.comparisons],
            "precision": None if self.precision is None else self.precision.to_dict(),
            "targets": [target.to_dict() for target in self.targets],
            "behaviour": dict(self.behaviour),
            "differences": None if self.differences is None else self.differences.to_dict(),
        }


@dataclass(frozen=True)
class Report:
    """Findings, and a verdict for each model. `ignored` has those that a project set aside."""

    findings: tuple[Finding, ...] = ()
    models: tuple[ModelResult, ...] = ()
    strict: bool = False
    ignored: tuple[Finding, ...] = ()

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def ok(self) -> bool:
        """No error; and if strict, no warning, and no contract clause or target left open."""
        doubtful = any(f.severity == "warning" or f.code in _LEFT_OPEN for f in self.findings)
        return not self.errors and not (self.strict and doubtful)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which `schemas/report.schema.json` describes."""
        return {
            "version": FORMAT_VERSION,
            "ok": self.ok,
            "findings": [finding.to_dict() for finding in self.findings],
            "models": [model.to_dict() for model in self.models],
            "ignored": [finding.to_dict() for finding in self.ignored],
        }


def merge(reports: Iterable[Report], *, strict: bool = False) -> Report:
    reports = list(reports)
    return Report(
        tuple(finding for report in reports for finding in report.findings),
        tuple(model for report in reports for model in report.models),
        strict,
        tuple(finding for report in reports for finding in report.ignored),
    )


class ConversionError(DLTypesError):
    """A conversion was refused and nothing was written. `report` holds the findings."""

    def __init__(self, report: Report) -> None:
        first = report.errors[0]
        super().__init__(first.message, first.hint)
        self.report = report

    def __reduce__(self) -> tuple[type[ConversionError], tuple[Report]]:
        return ConversionError, (self.report,)


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)

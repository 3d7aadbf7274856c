"""Run both sides on each case, and judge and measure each output."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dltypes.comparing.cases import Case, Cases, sizes_text
from dltypes.comparing.measures import is_float, relative_error
from dltypes.comparing.pairing import Pairing
from dltypes.comparing.request import Request
from dltypes.core.differences import OutputError
from dltypes.core.finding import Finding, Trial
from dltypes.errors import RunError, listing
from dltypes.exchange.specs import dtype, spec_of
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.verify.budget import Budget
from dltypes.verify.budgeted import Budgeted
from dltypes.verify.compare import Difference, distance, in_coarser_dtype, tolerance
from dltypes.verify.dataflow import Dataflow
from dltypes.verify.fidelity import OutputFidelity, of_output
from dltypes.verify.inputs import is_all_nan
from dltypes.verify.judge import Judge, Mismatch, Run
from dltypes.verify.noise import Perturbable

# Bytes. A large model's session is closed while the other runs, so each runs several cases in turn.
_TURN = 32 << 20


class Failure(NamedTuple):
    """The first case that differs, and the places among the paired outputs of those that do."""

    case: Case
    actual: Sequence[Array]
    outputs: Sequence[int]


class _ByCosine(Budgeted):
    """Each row must keep its direction and its length, and as large a share of integers stay."""

    def compare(
        self, name: str, expected: Array, actual: Array, feeds: Feeds, is_real: bool
    ) -> Difference:
        found, limit = _fidelity(expected, actual), self.budget.max_error
        loss = self.budget.limits.max_changed or 0
        is_near = found.losses.largest <= loss + 1e-12 and found.changed <= loss * found.discrete
        if is_near and not found.fault and (limit is None or found.max_error <= limit):
            return Difference(found.max_error)
        return Difference(found.max_error, str(found))


class Outputs:
    """`labels` are those of the reference and of the other side."""

    def __init__(
        self,
        request: Request,
        pairing: Pairing,
        labels: Sequence[str],
        models: tuple[Runnable, Runnable | None],
        dataflow: Dataflow,
        graph: Perturbable | None,
    ) -> None:
        self._request, self._labels, self._graph = request, labels, graph
        self._names, self._other = [link.a for link in pairing.outputs], models[1]
        self._computed_in = dataflow.coarsest_float
        by_cosine = None
        if request.min_cosine is not None:
            by_cosine = _ByCosine(Budget(request.min_cosine, request.max_error), pairing.signature)
        self._judge = Judge(models[0], self._run_other, dataflow, request.max_error, by_cosine)
        self.cases = Cases(models[0], pairing, dataflow)
        self._errors = [OutputError(link.a, link.b) for link in pairing.outputs]
        self.trials: list[Trial] = []
        self.failure: Failure | None = None

    @property
    def errors(self) -> tuple[OutputError, ...]:
        random = self._judge.random
        return tuple(replace(e, matches=None) if e.a in random else e for e in self._errors)

    @property
    def tolerance(self) -> str:
        error, cosine = self._request.max_error, self._request.min_cosine
        stated = [f"an error of {error:g}"] if error is not None else []
        stated += [f"a cosine of {cosine:g}"] if cosine is not None else []
        return " and ".join(stated) or f"{self._computed_in or 'no'} rounding"

    def compare(self, cases: Iterable[Case]) -> list[Finding]:
        """It stops at the first case that differs, since the noise of each is costly to measure.
        Stated limits need none, so real data is then measured to its end."""
        try:
            for case in _in_turns(cases):
                if is_all_nan(case.expected) and case.data:
                    message = f"{self._labels[0]} returns nothing but NaN{case.where}"
                    return [_at(Finding("no-reference", message, "leave those samples out"), case)]
                if failed := self._trial(case):
                    return [failed]
                if self.failure and not (self._request.has_limits and case.data):
                    break
        except RunError as error:
            hint = error.hint or "pass inputs that both models accept with --data"
            return [Finding("run-failed", f"{self._labels[0]} fails {error.message}", hint)]
        if self.failure:
            return [self._mismatch(self.failure)]
        if not self.trials:
            message = f"{self._labels[1]} fails on every input that {self._labels[0]} takes"
            return [Finding("run-failed", message, "pass inputs that both accept with --data")]
        return [*self._untested(), *self._judge.doubts(self._names)]

    def _run_other(self, feeds: Feeds) -> Sequence[Array]:
        if self._other is None:
            raise RunError("saved outputs cannot be run")
        return self._other.run(feeds)

    def _trial(self, case: Case) -> Finding | None:
        try:
            given = self._run_other(case.feeds) if case.saved is None else case.saved
        except RunError as error:
            if not case.is_promised:
                return None
            message = f"{self._labels[1]} fails{case.where}, and {self._labels[0]} does not: "
            hint = "export it again, or compare only at sizes that it takes with --input"
            return _at(Finding("run-failed", message + error.message, hint), case)
        pairs = list(map(_in_one_dtype, case.expected, given))
        expected, actual = [x for x, _ in pairs], [x for _, x in pairs]
        run = Run(self._names, case.feeds, expected, actual, bool(case.data), case.style, False)
        untied = self.cases.generator.untied
        outcomes = self._judge.outcomes(run, self._graph, lambda: untied(case.sizes))
        wrong = {each.output for each in outcomes if isinstance(each, Mismatch)}
        worst, values = 0.0, case.style.name if case.style else None
        for index, (name, pair) in enumerate(zip(self._names, pairs, strict=True)):
            # Values out of the ordinary give errors that say nothing of the usual ones.
            if name not in self._judge.random and (case.style is None or name in wrong):
                self._errors[index], own = _with(self._errors[index], *pair, name in wrong)
                worst = max(worst, own)
        if math.isfinite(worst) and (case.style is None or not wrong):
            self.trials.append(Trial(case.sizes, worst, case.data, values))
        if wrong and self.failure is None:
            places = [index for index, name in enumerate(self._names) if name in wrong]
            self.failure = Failure(replace(case, expected=expected), actual, places)
        return None

    def _mismatch(self, failure: Failure) -> Finding:
        case, (first, *others) = failure.case, failure.outputs
        name, want, have = self._names[first], case.expected[first], failure.actual[first]
        message = f"output `{name}`{case.where} {self._problem(want, have)}"
        if others:
            message += f"; so do {listing((self._names[index] for index in others), 3)}"
        error = max(each.max_error for each in self._errors)
        hint = "mend the model that is wrong"
        if case.style and case.style.is_beyond_data:
            hint += "; or, if such values never occur, pass real inputs with --data"
        elif not case.style and 0 < error < math.inf and is_float(want):
            # Other inputs will have a somewhat worse worst difference.
            room = 10 ** math.ceil(math.log10(3 * error))
            stated = self._request.min_cosine is not None
            flag = "a lower --min-cosine" if stated else f"--max-error {room:g}, or --min-cosine"
            hint += f"; or, if that is close enough, pass {flag}"
        return _at(Finding("outputs-differ", message, hint, name), case)

    def _problem(self, want: Array, have: Array) -> str:
        a, b = self._labels
        if spec_of(want) != spec_of(have):
            return f"is {spec_of(want)} in {a} and {spec_of(have)} in {b}"
        if dtype(want).kind in ("string", "opaque"):
            errors = (want != have).astype(float)
        elif self._request.min_cosine is not None:
            return f"in {b} has {str(_fidelity(want, have)).removeprefix('has ')}"
        else:
            errors = distance(want, have) if dtype(want).eps else (want != have).astype(float)
        allowed = self._request.max_error
        if dtype(want).eps and allowed is None:
            errors = np.where(
                (errors > tolerance(want, self._computed_in)) | np.isinf(errors), errors, 0
            )
        elif dtype(want).eps:
            errors = np.where(errors > allowed, errors, 0)
        worst = np.unravel_index(np.argmax(errors), want.shape)
        return (
            f"differs in {np.count_nonzero(errors):,} of {want.size:,} values; at "
            f"{list(map(int, worst))} it is {want[worst]!s} in {a} and {have[worst]!s} in {b}"
        )

    def _untested(self) -> Iterator[Finding]:
        if self.cases.refusals:
            (sizes, error), *others = self.cases.refusals
            where = sizes_text(sizes) + (f" and {len(others)} more" if others else "")
            message = f"not compared{where}: {self._labels[0]} fails: {error.message}"
            hint = "pass inputs that it accepts with --data, or pin its dims with --input"
            yield Finding("untested-size", message, hint, witness=dict(sizes))


def _in_turns(cases: Iterable[Case]) -> Iterator[Case]:
    """The first case comes alone, since it most often shows the difference."""
    waiting, size = [], _TURN
    for case in cases:
        waiting.append(case)
        size += sum(x.nbytes for x in (*case.feeds.values(), *case.expected, *(case.saved or ())))
        del case
        if size >= _TURN:
            while waiting:
                yield waiting.pop(0)
            size = 0
    yield from waiting


def _in_one_dtype(a: Array, b: Array) -> tuple[Array, Array]:
    are_numbers = all(dtype(x).kind not in ("string", "opaque") for x in (a, b))
    return in_coarser_dtype(a, b) if a.dtype != b.dtype and are_numbers else (a, b)


def _fidelity(want: Array, have: Array) -> OutputFidelity:
    if want.dtype.kind == "c" == have.dtype.kind:
        want, have = (np.stack([x.real, x.imag], -1) for x in (want, have))
    return of_output("", want, have, {}).outputs.get("", OutputFidelity())


def _with(old: OutputError, want: Array, have: Array, is_wrong: bool) -> tuple[OutputError, float]:
    """The worst so far, and the largest error of this run."""
    found = _fidelity(want, have)
    error = math.inf if found.fault else found.max_error
    cosines = [old.worst_cosine, found.worst_cosine if found.losses.count else None]
    new = replace(
        old,
        max_error=max(old.max_error, error),
        relative_error=max(old.relative_error, relative_error(want, have)),
        worst_cosine=min((each for each in cosines if each is not None), default=None),
        matches=old.matches and not is_wrong,
    )
    return new, error


def _at(finding: Finding, case: Case) -> Finding:
    example = {name: str(spec_of(array)) for name, array in case.feeds.items()}
    return replace(finding, witness=dict(case.sizes), example=example or None)

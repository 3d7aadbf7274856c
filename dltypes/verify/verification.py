"""Run a source model and its conversion on the same inputs, and compare what they return."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dltypes.core.finding import Finding, Trial
from dltypes.core.signature import Signature, input_domain
from dltypes.core.sizes import sizes_from_shapes
from dltypes.errors import RunError, listing
from dltypes.exchange.specs import spec_of
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.protocols.models import Usage
from dltypes.symbolic.constraint import Constraint, all_of, unequal
from dltypes.symbolic.dim import symbol
from dltypes.symbolic.solve import is_impossible
from dltypes.system import debug
from dltypes.system.progress import progress
from dltypes.verify import remedies
from dltypes.verify.budgeted import Budgeted
from dltypes.verify.compare import shape_surprise
from dltypes.verify.data import batches, fit
from dltypes.verify.dataflow import Dataflow
from dltypes.verify.inputs import InputGenerator, Style, is_all_nan
from dltypes.verify.judge import Judge, Mismatch, Run
from dltypes.verify.noise import Perturbable
from dltypes.verify.plan import Case, Planner
from dltypes.verify.usage import compare_step

Sizes = Mapping[str, int]

_PASS_DATA = "pass inputs that the model accepts with --data"
# A small model has few values in a run, and can afford more runs.
_FEW_WEIGHTS, _WIDE_DRAWS = 1 << 20, 3
_ENOUGH_STEPS = 2


@dataclass(frozen=True)
class Result:
    """A converted model. With `may_narrow`, a 64-bit tensor may have 32 bits in it."""

    run: Callable[[Feeds], Sequence[Array]]
    dataflow: Dataflow
    # Those that its graph was proved to have, and the signature lacks.
    limits: Sequence[Constraint] = ()
    may_narrow: bool = False
    graph: Perturbable | None = None


class Verification:
    def __init__(
        self,
        source: Runnable,
        signature: Signature,
        result: Result,
        max_error: float | None,
        budgeted: Budgeted | None = None,
    ) -> None:
        self.source, self.signature, self.result = source, signature, result
        self.budgeted, self._max_error = budgeted, max_error
        self.generator = InputGenerator(signature, source, None, result.dataflow)
        self.judge = Judge(source, result.run, result.dataflow, max_error, budgeted)
        self.trials: list[Trial] = []
        self.last_feeds: Feeds = {}
        self._warnings: list[Finding] = []
        self._traced: Sizes = {}
        self._agrees: dict[tuple[int, ...], bool] = {}

    @property
    def is_compared(self) -> bool:
        """Whether the values of some output were."""
        return len(self.judge.random) < len(self.signature.outputs)

    def run(self, data: Any = None, required: Sequence[Constraint] = ()) -> list[Finding]:
        """The first error, or else any warnings. `data` may be a function of the signature, and
        `required` are the limits that the caller stated."""
        if failure := self._on_data(data(self.signature) if callable(data) else data):
            return [failure]
        shapes = {name: array.shape for name, array in self.generator.samples.items()}
        self._traced = sizes_from_shapes(self.signature.inputs, shapes)
        planner, refusals = self._planner(self.result.limits), []
        cases = planner.cases()
        # Just beyond a limit of the result, the source must fail as well.
        for case in (*cases[:1], *self._planner(()).beyond(self.result.limits), *cases[1:]):
            try:
                feeds, expected = self.generator.run_source(case.sizes)
            except RunError as error:
                refusals.append((case, error))
                continue
            if failure := self._trial(case.sizes, feeds, expected):
                return [self._with_fix(failure)]
            del expected  # Or it is still held during the next run.
        if not self.trials:
            refusal = refusals[0][1] if refusals else RunError("no sizes meet its limits")
            message = f"the source model fails on every generated input: {refusal.message}"
            return [Finding("run-failed", message, refusal.hint or _PASS_DATA, blames_source=True)]
        if self.budgeted:
            return [*self.budgeted.findings(), *self._untested(refusals), *self._doubts()]
        if failure := self._as_used() or self._on_edge_values():
            return [failure]
        return [*self._untested(refusals), *_not_run(planner, required), *self._doubts()]

    def agrees_at(self, sizes: Sizes) -> bool:
        """Try sizes at which a failure is no error."""
        key = tuple(sizes[name] for name in self.signature.symbols)
        if key not in self._agrees:
            if not self._planner(()).is_affordable(sizes):
                return False
            try:
                self._trial(sizes, *self.generator.run_source(sizes))
            except RunError:
                self._agrees[key] = False
        return self._agrees[key]

    def _planner(self, limits: Sequence[Constraint]) -> Planner:
        within = replace(self.signature, constraints=(*self.signature.constraints, *limits))
        return Planner(within, self._traced, self.result.dataflow)

    def _on_data(self, data: Any) -> Finding | None:
        for number, (label, batch) in enumerate(batches(data) if data is not None else ()):
            feeds, sizes = fit(label, batch, self.signature)
            if number == 0:
                self.generator = InputGenerator(
                    self.signature, self.source, feeds, self.result.dataflow
                )
            try:
                expected = self.source.run(feeds)
            except RunError as error:
                message = f"the source model fails on {label}: {error.message}"
                hint = error.hint or _PASS_DATA
                return _at(Finding("run-failed", message, hint, blames_source=True), sizes, feeds)
            if is_all_nan(expected):
                message = f"on {label}, the source returns nothing but NaN, so a match says nothing"
                hint = "pass --data on which the source gives numbers"
                return _at(Finding("no-reference", message, hint), sizes, feeds)
            if failure := self._trial(sizes, feeds, expected, label):
                return failure
        return None

    def _as_used(self) -> Finding | None:
        try:
            usages = self.source.usages()
        except RunError as error:
            message = f"the source model fails as it is usually run: {error.message}"
            return Finding("run-failed", message, _PASS_DATA, blames_source=True)
        return next(filter(None, map(self._in_a_row, usages)), None)

    def _in_a_row(self, usage: Usage) -> Finding | None:
        """A step may fail outside the limits. The tracer made some of those up, so it is tried."""
        carried: Feeds = {}
        limits = [*input_domain(self.signature, with_assumed=False), *self.result.limits]
        passed = 0
        for step in usage.steps:
            feeds = {**step.feeds, **carried}
            sizes = sizes_from_shapes(self.signature.inputs, {n: x.shape for n, x in feeds.items()})
            is_within = all(each.holds(sizes) for each in limits if each.symbols <= sizes.keys())
            if step.expected is None:
                is_new = is_within and all(trial.sizes != sizes for trial in self.trials)
                return self._trial(sizes, feeds, self.source.run(feeds)) if is_new else None
            outcome = self._step(sizes, feeds, step.expected, f"step {passed + 1} of {usage.name}")
            if isinstance(outcome, Finding):
                if is_within:
                    return _at(outcome, sizes, feeds)
                break
            carried = {name: outcome[output] for name, output in usage.carried.items()}
            passed += 1
        if passed < _ENOUGH_STEPS:
            message = f"its limits leave too few steps to compare it on {usage.name}"
            hint = "allow `past = 0`, and a few steps after it"
            self._warnings.append(Finding("untested-size", message, hint))
        return None

    def _step(self, sizes: Sizes, feeds: Feeds, expected: Array, values: str) -> Finding | Feeds:
        """What is wrong, or else the result's outputs."""
        where, names = f"{_sizes_text(sizes)} in {values}", list(self.signature.outputs)
        progress(f"comparing with the source{where}")
        self.last_feeds, result = feeds, self.result
        try:
            actual = dict(zip(names, result.run(feeds), strict=True))
        except RunError as error:
            return _failure(error, where)
        precision = result.dataflow.coarsest_float, self._max_error
        difference = compare_step(
            expected, actual[names[0]], feeds, self.source, result.graph, *precision
        )
        if difference.problem:
            hint = 'convert it with no cache: pass kwargs={"use_cache": False} to convert_model'
            message = f"output `{names[0]}`{where} {difference.problem}"
            return Finding("output-mismatch", message, hint, names[0])
        self.trials.append(Trial(sizes, difference.error, None, values))
        return actual

    def _on_edge_values(self) -> Finding | None:
        """At sizes that have been run, so that a target need not compile again: the smallest at
        which no dim is under 3."""
        run = [
            trial.sizes for trial in self.trials if trial.sizes.keys() >= {*self.signature.symbols}
        ]
        sizes = min(
            run, key=lambda each: (-min([3, *each.values()]), sum(each.values())), default={}
        )
        # Runtimes differ in which float16 values they round, and so in where those overflow.
        is_half = str(self.result.dataflow.coarsest_float) == "float16"
        for style in self.generator.edge_styles(has_64_bits=not self.result.may_narrow):
            if style.wide and is_half:
                continue
            is_cheap = style.wide and self.result.dataflow.weights < _FEW_WEIGHTS
            for draw in range(_WIDE_DRAWS if is_cheap else 1):
                try:
                    feeds, expected = self.generator.run_at_edge(sizes, style)
                except RunError:  # It need not take them.
                    break
                if failure := self._trial(sizes, feeds, expected, None, style, is_listed=not draw):
                    return failure
        return None

    def _trial(
        self,
        sizes: Sizes,
        feeds: Feeds,
        expected: list[Array],
        data: str | None = None,
        style: Style | None = None,
        is_listed: bool = True,
    ) -> Finding | None:
        values = style.name if style else None
        where = _sizes_text(sizes) + (f" with {values}" if values else "")
        progress(f"comparing with the source{where}")
        self.last_feeds = feeds
        outcome = self._compared(sizes, feeds, expected, data is not None, style, where)
        if style is None and sizes.keys() >= {*self.signature.symbols}:
            key = tuple(sizes[name] for name in self.signature.symbols)
            self._agrees[key] = not isinstance(outcome, Finding)
        if isinstance(outcome, Finding):
            hint = remedies.for_values(style, outcome.hint) if style else outcome.hint
            return _at(replace(outcome, hint=hint), sizes, feeds)
        if is_listed:
            self.trials.append(Trial(dict(sizes), outcome, data, values))
        return None

    def _compared(
        self,
        sizes: Sizes,
        feeds: Feeds,
        expected: list[Array],
        is_real: bool,
        style: Style | None,
        where: str,
    ) -> Finding | float:
        """What is wrong, or else the largest error."""
        try:
            actual = self.result.run(feeds)
        except RunError as error:
            return _failure(error, where)
        names, result = list(self.signature.outputs), self.result
        run = Run(names, feeds, expected, actual, is_real, style, result.may_narrow)
        outcome = self.judge.compare(run, result.graph, lambda: self.generator.untied(sizes))
        if isinstance(outcome, Mismatch):
            message = f"output `{outcome.output}`{where} {outcome.problem}"
            return Finding("output-mismatch", message, remedies.for_error(outcome), outcome.output)
        if surprise := shape_surprise(self.signature, sizes, actual):
            return Finding("output-mismatch", surprise + where, "change what decides its shape")
        return outcome

    def _with_fix(self, failure: Finding) -> Finding:
        """Where only some sizes fail, a limit that was tried and leaves none that do."""
        if not self.trials or not failure.witness:
            return failure
        feeds, passed = self.last_feeds, list(self.trials)
        progress("looking for sizes at which it is right")
        working = [trial.sizes for trial in passed]
        for limit in remedies.limits_to_try(failure.witness, working, self.result.limits):
            cases = self._planner([*self.result.limits, limit]).cases()
            if cases and all(self.agrees_at(case.sizes) for case in cases if case.expected):
                failure = replace(failure, hint=remedies.for_limit(limit, self.signature))
                break
        self.last_feeds, self.trials = feeds, passed
        return failure

    def _untested(self, refusals: list[tuple[Case, RunError]]) -> Iterator[Finding]:
        first = self.trials[0].sizes
        domain = [*input_domain(self.signature, with_assumed=False), *self.result.limits]
        if unexpected := [(case, error) for case, error in refusals if case.expected]:
            (case, error), others = unexpected[0], len(unexpected) - 1
            where = _sizes_text(case.sizes) + (f" and {others} more" if others else "")
            message = f"not compared{where}: the source fails: {error.message}"
            hint = f"{_PASS_DATA}, or rule out these sizes with --require"
            yield Finding("untested-size", message, hint, witness=dict(case.sizes))
        elif unvaried := [
            name
            for name, size in first.items()
            if all(trial.sizes.get(name, size) == size for trial in self.trials)
            and not is_impossible([*domain, unequal(symbol(name), size)])
        ]:
            message = f"compared at only one size of {listing(unvaried)}, though others are allowed"
            yield Finding("untested-size", message, _PASS_DATA)

    def _doubts(self) -> Iterator[Finding]:
        yield from self._warnings
        yield from self.judge.doubts(self.signature.outputs)


def _failure(error: RunError, where: str) -> Finding:
    debug.show_traceback(error)
    message = f"the converted model fails{where}: {error.message}"
    return Finding("run-failed", message, error.hint or "change the op that it names")


def _not_run(planner: Planner, required: Sequence[Constraint]) -> Iterator[Finding]:
    stated = all_of(required).symbols
    if edges := {name: size for name, size in planner.out_of_reach.items() if name in stated}:
        message = f"not compared{_sizes_text(edges)}, which would take too much memory or time"
        yield Finding("untested-size", message, "pass inputs of that size with --data")


def _sizes_text(sizes: Sizes) -> str:
    return " at " + ", ".join(f"{name} = {size}" for name, size in sizes.items()) if sizes else ""


def _at(finding: Finding, sizes: Sizes, feeds: Feeds) -> Finding:
    example = {name: str(spec_of(array)) for name, array in feeds.items()}
    return replace(finding, witness=dict(sizes), example=example or None)

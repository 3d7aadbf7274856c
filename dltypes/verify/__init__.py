"""Run a source model and its conversion on the same inputs, and compare what they return."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dltypes.core.constraint import Constraint, unequal
from dltypes.core.dim import symbol
from dltypes.core.dtype import DType
from dltypes.core.errors import RunError, listing
from dltypes.core.finding import Finding, Trial
from dltypes.core.signature import Signature, input_domain
from dltypes.core.sizes import sizes_from_shapes
from dltypes.core.solve import is_impossible
from dltypes.isolate import progress
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.tensors import dtype, spec_of
from dltypes.verify.budgeted import Budgeted
from dltypes.verify.compare import at_one_width, compare, shape_surprise
from dltypes.verify.data import batches, fit
from dltypes.verify.inputs import WITHOUT_TIES, InputMaker
from dltypes.verify.plan import Case, beyond, plan

Sizes = Mapping[str, int]

_RERUNS = 3
_PASS_DATA = "pass inputs that the model accepts with --data"
_RULE_OUT = "rule out these sizes with --require"


class Verification:
    def __init__(
        self,
        source: Runnable,
        signature: Signature,
        run_result: Callable[[Feeds], Sequence[Array]],
        max_error: float | None,
        limits: Sequence[Constraint] = (),
        may_narrow: bool = False,
        computed_in: DType | None = None,
        budgeted: Budgeted | None = None,
    ) -> None:
        """`limits` are those that the converted graph was proved to have, and `computed_in` is its
        coarsest float. With `may_narrow`, a 64-bit output may have 32 bits in the result."""
        self.budgeted = budgeted
        self.computed_in = computed_in
        self.may_narrow = may_narrow
        self.limits = limits
        self.source = source
        self.signature = signature
        self.run_result = run_result
        self.max_error = max_error
        self.maker = InputMaker(signature, source)
        self.trials: list[Trial] = []
        # The outputs whose values were large enough, at least once, for a match to mean something.
        self.conclusive: set[str] = set()
        self.tied: dict[str, None] = {}
        # The outputs that differ from one run of the source to the next.
        self.random: dict[str, None] = {}
        self.last_feeds: Feeds = {}

    @property
    def within_limits(self) -> Signature:
        return replace(self.signature, constraints=(*self.signature.constraints, *self.limits))

    def run(self, data: Any = None) -> list[Finding]:
        """The first error, or else any warnings. `data` may be a function of the signature."""
        data = data(self.signature) if callable(data) else data
        for number, (label, batch) in enumerate(batches(data) if data is not None else ()):
            feeds, sizes = fit(label, batch, self.signature)
            if number == 0:
                self.maker = InputMaker(self.signature, self.source, feeds)
            try:
                expected = self.source.run(feeds)
            except RunError as error:
                message = f"the source model fails on {label}: {error.message}"
                return [_at(Finding("run-failed", message, _PASS_DATA), sizes, feeds)]
            if failure := self._trial(sizes, feeds, expected, label):
                return [failure]
        shapes = {name: array.shape for name, array in self.maker.samples.items()}
        refusals = []
        traced = sizes_from_shapes(self.signature.inputs, shapes)
        # Just beyond a limit of the result, the source must fail as well.
        cases = [*beyond(self.signature, self.limits, traced), *plan(self.within_limits, traced)]
        for case in cases:
            try:
                feeds, expected = self.maker.run_source(case.sizes)
            except RunError as error:
                refusals.append((case, error))
                continue
            if failure := self._trial(case.sizes, feeds, expected):
                return [failure]
        if not self.trials:
            cause = refusals[0][1].message if refusals else "no sizes meet its limits"
            message = f"the source model fails on every generated input: {cause}"
            return [Finding("run-failed", message, _PASS_DATA)]
        spent = self.budgeted.findings() if self.budgeted else []
        return [*spent, *self._untested(refusals), *self._inconclusive()]

    def agrees_at(self, sizes: Sizes) -> bool:
        """Try sizes at which a failure is no error."""
        try:
            return self._trial(sizes, *self.maker.run_source(sizes)) is None
        except RunError:
            return False

    def _trial(
        self, sizes: Sizes, feeds: Feeds, expected: list[Array], data: str | None = None
    ) -> Finding | None:
        progress(f"comparing with the source{_sizes_text(sizes)}")
        self.last_feeds = feeds
        try:
            actual = self.run_result(feeds)
        except RunError as error:
            message = f"the converted model fails{_sizes_text(sizes)}: {error.message}"
            hint = error.hint or f"change the op that it names, or {_RULE_OUT}"
            return _at(Finding("run-failed", message, hint), sizes, feeds)
        if self.may_narrow:
            pairs = list(map(at_one_width, expected, actual))
            expected, actual = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        errors = [0.0]
        for index, name in enumerate(self.signature.outputs):
            want, have = expected[index], actual[index]
            if self.budgeted:
                difference = self.budgeted.compare(name, want, have, feeds, data is not None)
            else:
                difference = compare(want, have, self.max_error, computed_in=self.computed_in)
            if difference.problem is None and name not in self.random:
                errors.append(difference.error)
                self.conclusive |= {name} if difference.conclusive else set()
            elif self._is_only_random(name, index, feeds, want, have):
                self.random[name] = None
            elif self._is_only_tie_order(sizes, index, want):
                self.tied[name] = None
            else:
                message = f"output `{name}`{_sizes_text(sizes)} {difference.problem}"
                hint = "if that is close enough, state the allowed difference with --max-error"
                hint += f"; if these sizes never occur, {_RULE_OUT}" if self.trials else ""
                return _at(Finding("output-mismatch", message, hint, name), sizes, feeds)
        if surprise := shape_surprise(self.signature, sizes, actual):
            message = surprise + _sizes_text(sizes)
            return _at(Finding("output-mismatch", message, _RULE_OUT), sizes, feeds)
        self.trials.append(Trial(dict(sizes), max(errors), data))
        return None

    def _is_only_random(
        self, name: str, index: int, feeds: Feeds, want: Array, have: Array
    ) -> bool:
        """Whether they agree in all that stays the same over several runs of the source."""
        if (want.dtype, want.ndim) != (have.dtype, have.ndim):
            return False
        others = [self.source.run(feeds)[index] for _ in range(_RERUNS)]
        if any(other.shape != want.shape for other in others):
            return True
        is_random = name in self.random or any(compare(want, other).problem for other in others)
        return is_random and want.shape == have.shape

    def _is_only_tie_order(self, sizes: Sizes, index: int, output: Array) -> bool:
        """Whether indices from a sort that promises no order of ties agree when nothing ties."""
        if dtype(output).kind != "integer" or not self.source.sorts_unstably():
            return False
        feeds = self.maker.make(sizes, WITHOUT_TIES)
        try:
            return not compare(self.source.run(feeds)[index], self.run_result(feeds)[index]).problem
        except RunError:
            return False

    def _untested(self, refusals: list[tuple[Case, RunError]]) -> Iterator[Finding]:
        first, domain = self.trials[0].sizes, input_domain(self.within_limits, with_assumed=False)
        if unexpected := [(case, error) for case, error in refusals if case.expected]:
            (case, error), others = unexpected[0], len(unexpected) - 1
            where = _sizes_text(case.sizes) + (f" and {others} more" if others else "")
            message = f"not compared{where}: the source fails: {error.message}"
            hint = f"{_PASS_DATA}, or {_RULE_OUT}"
            yield Finding("untested-size", message, hint, witness=dict(case.sizes))
        elif unvaried := [
            name
            for name in self.signature.symbols
            if all(trial.sizes[name] == first[name] for trial in self.trials)
            and not is_impossible([*domain, unequal(symbol(name), first[name])])
        ]:
            message = f"compared at only one size of {listing(unvaried)}, though others are allowed"
            yield Finding("untested-size", message, _PASS_DATA)

    def _inconclusive(self) -> Iterator[Finding]:
        for name in self.signature.outputs:
            if name in self.random:
                message = f"output `{name}` is random, so only its dtype and shape were compared"
                hint = "export in eval mode, or pass the random numbers in as an input"
                yield Finding("random-output", message, hint, name)
            elif name in self.tied:
                message = f"output `{name}` matches its source only where no sorted values tie"
                hint = "torch leaves the order of ties open; do not rely on it"
                yield Finding("inconclusive", message, hint, name)
            elif name not in self.conclusive:
                message = f"output `{name}` differs by as much as its own size, which is tiny"
                hint = "if values that small matter, state the allowed difference with --max-error"
                yield Finding("inconclusive", message, hint, name)


def _sizes_text(sizes: Sizes) -> str:
    return " at " + ", ".join(f"{name} = {size}" for name, size in sizes.items()) if sizes else ""


def _at(finding: Finding, sizes: Sizes, feeds: Feeds) -> Finding:
    example = {name: str(spec_of(array)) for name, array in feeds.items()}
    return replace(finding, witness=dict(sizes), example=example or None)

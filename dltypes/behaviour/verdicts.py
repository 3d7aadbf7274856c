"""A verdict for each clause, and the finding for one that does not hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dltypes.behaviour.judged import Judged, unproved
from dltypes.behaviour.leaks import Leak, LeakFinder, Outcome
from dltypes.behaviour.naming import Naming
from dltypes.behaviour.trials import Subject, Trial, Trials
from dltypes.core.clauses import CACHE, CAUSAL, INDEPENDENT, PADDING, Clause
from dltypes.core.codes import CODES
from dltypes.core.finding import Finding
from dltypes.errors import RunError, UsageError
from dltypes.exchange.specs import spec_of
from dltypes.protocols import Feeds
from dltypes.system.progress import progress
from dltypes.verify.data import fit
from dltypes.verify.dataflow import Dataflow
from dltypes.verify.samples import first_batch

_CODES = {
    INDEPENDENT: "not-independent",
    CAUSAL: "not-causal",
    PADDING: "padding-leak",
    CACHE: "cache-drift",
}


@dataclass(frozen=True)
class Tests:
    """What a worker needs to test clauses. Those in `context` are promised too."""

    path: Path
    naming: Naming
    dataflow: Dataflow
    context: Sequence[Clause]
    data: Any = None
    # Whether a leak is followed to its node, which holds every tensor of a small run at once.
    locates: bool = True

    def run(self, clauses: Sequence[Clause]) -> list[Judged]:
        naming, signature = self.naming, self.naming.signature
        finder = LeakFinder(self.path, list(naming.outputs.values()), self.dataflow)

        def run(feeds: Feeds) -> Feeds:
            found = finder.run(naming.for_model(feeds))
            return {name: found[own] for name, own in naming.outputs.items()}

        samples, sizes = self._samples()
        rows = self.dataflow.tables
        tables = {name: rows[own] for name, own in naming.inputs.items() if own in rows}
        subject = Subject(signature, run, Dataflow(tables), samples, sizes)
        return [self._judged(clause, Trials(subject, self.context), finder) for clause in clauses]

    def _samples(self) -> tuple[Feeds, Mapping[str, int]]:
        if self.data is None:
            return {}, {}
        (batch,) = first_batch(self.data, self.naming.model)
        feeds = batch.load()
        named = {name: feeds[own] for name, own in self.naming.inputs.items()}
        try:
            return fit(batch.label, named, self.naming.signature)
        except UsageError:  # The contract allows fewer sizes than the data has.
            return named, {}

    def _judged(self, clause: Clause, trials: Trials, finder: LeakFinder) -> Judged:
        progress(f"testing `{clause}`")
        outcome, names = Outcome(), [self.naming.outputs[n] for n in self.naming.promised]
        try:
            for trial in trials.of(clause):
                finder.judge(
                    self._for_model(trial), names, clause.kind in (PADDING, CACHE), outcome
                )
                if outcome.leak:
                    return Judged("failed", self._finding(clause, outcome.leak, finder))
        except RunError as error:
            return unproved(clause, error.message, error.hint or "pass real inputs with --data")
        if outcome.open:
            name, cause = next(iter(outcome.open.items()))
            hint = "leave that output out of the contract, or test it yourself"
            return unproved(clause, f"output `{name}` cannot be compared, as {cause}", hint)
        if not outcome.compared:
            return unproved(clause, "no output has an axis for it", "leave out the clause")
        return Judged("tested")

    def _for_model(self, trial: Trial) -> Trial:
        rename = self.naming.for_model
        varied = {how: rename(feeds) for how, feeds in trial.varied.items()}
        return replace(trial, whole=rename(trial.whole), part=rename(trial.part), varied=varied)

    def _finding(self, clause: Clause, leak: Leak, finder: LeakFinder) -> Finding:
        code, change = _CODES[clause.kind], f"changes by {leak.error:.2g} when {leak.how}"
        message = f"output `{leak.output}` {change}"
        fix = CODES[code].fix
        finding = Finding(code, message, hint := fix[0].lower() + fix[1:-1], leak.output)
        if self.locates and (tensor := finder.first_tensor(leak)):
            finding = self.dataflow.site(tensor).finding(code, message, hint)
        example = {name: str(spec_of(x)) for name, x in leak.other.items()}
        return replace(finding, witness=dict(leak.trial.sizes), example=example, confirmed=True)

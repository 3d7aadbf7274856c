"""Hold the proof of each mutant to a real run.

`python -m tests.mutation.trials SEED ROUNDS` prints each disagreement, and the verdicts' shares.
"""

import sys
from collections import Counter
from random import Random
from typing import NamedTuple

import numpy as np

from dltypes.inference.node import NOT_TESTED
from tests.mutation.mutations import mutated
from tests.mutation.oracle import Oracle
from tests.mutation.seeds import seeds
from tests.support.proofs import assert_types, prove


class Trial(NamedTuple):
    op: str
    verdict: str
    runs: bool
    # What is wrong with the verdict, if anything.
    fault: str


def _declared(random, specimen):
    """With static dims, with a symbol for each size, or with a symbol for each dim."""
    form, sizes = random.choice(["static", "static", "by size", "by dim"]), {}

    def dim(name, axis, size):
        if form == "static" or size == 0 or random.random() < 0.25:
            return size
        sizes[symbol := f"n{size}" if form == "by size" else f"{name}_{axis}"] = size
        return symbol

    return specimen.model(dim), sizes


def _verdict(proof, sizes):
    broken = [part for part in proof.signature.constraints if not part.holds(sizes)]
    unmet = (need.reason for need in proof.analysis.needs if not need.constraint.holds(sizes))
    if broken and next(unmet, "").endswith(NOT_TESTED):
        return "undefined", broken[0]
    if errors := [*(f.node or f.message for f in proof.findings if f.severity == "error"), *broken]:
        return "failed", errors[0]
    if warnings := [f.message for f in proof.findings if f.code == "runtime-unsupported"]:
        return "warned", warnings[0]
    notes = [f.message for f in proof.findings if f.severity == "note"]
    return "proved" if proof.is_whole else "unchecked", notes[:1]


def _run(oracle, specimen, model):
    """The proof takes a caller's integers to be valid, so one valid choice of them will do."""
    feeds = specimen.feeds
    choices = [feeds]
    if indices := [name for name, x in feeds.items() if x.dtype.name in ("int32", "int64")]:
        choices += [feeds | {n: np.full_like(feeds[n], k) for n in indices} for k in (0, 1)]
    # Indices that an op makes must fit whatever the floats are, so the largest goes to each end.
    ramps = [
        {
            n: np.arange(1, x.size + 1, dtype=x.dtype)[::way].reshape(x.shape)
            for n, x in feeds.items()
        }
        for way in ((1, -1) if len(specimen.nodes) > 1 else ())
    ]
    for choice in choices:
        if not isinstance(result := oracle.run(model, *ramps, choice), str):
            break
    return result


def trial(oracle, random, specimen):
    model, sizes = _declared(random, specimen)
    result, proof = _run(oracle, specimen, model), prove(model)
    (verdict, why), runs, fault = _verdict(proof, sizes), not isinstance(result, str), ""
    if verdict == "proved" and not runs:
        fault = f"proved, but: {result[-260:]}"
    elif verdict in ("failed", "warned") and runs:
        fault = f"it runs, but: {why}"
    elif verdict == "unchecked" and "Error(" in str(why):
        fault = f"a rule raised: {why}"
    elif verdict == "proved":
        (case,) = (c for c in proof.analysis.cases if c.condition.holds(sizes))
        try:
            assert_types(case.outputs, result, sizes)
        except AssertionError:
            fault = f"it gives {[x.shape for x in result.values()]}, and not {case.outputs}"
    note = f"{specimen} {'symbolic' if sizes else 'static'}\n    {fault}"
    return Trial(specimen.op, verdict, runs, fault and note)


def trials(seed, rounds, ops=None):
    """In each round, every op has one mutant, and an op with many seeds has up to four."""
    with Oracle() as oracle:
        for op, kin in seeds().items():
            if ops is not None and not ops(op):
                continue
            random = Random(f"{seed} {op}")
            kin = random.sample(kin, min(len(kin), 3 * rounds))
            kin = [s for s in kin if not isinstance(oracle.run(s.model(), s.feeds), str)]
            for _ in range(rounds * min(1 + len(kin) // 6, 4) if kin else 0):
                if specimen := mutated(random, kin):
                    yield trial(oracle, random, specimen)


def main(seed, rounds):
    found = list(trials(seed, rounds))
    for each in filter(lambda each: each.fault, found):
        print(each.fault)
    print(f"{len(found)} mutants of {len({each.op for each in found})} ops")
    for (verdict, runs), count in sorted(Counter((t.verdict, t.runs) for t in found).items()):
        print(
            f"{verdict}, and it {'runs' if runs else 'fails'}: {count} ({count / len(found):.1%})"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

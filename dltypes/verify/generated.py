"""Made-up batches, for a change of precision that was given no real ones."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle, islice

from dltypes.core.errors import RunError
from dltypes.core.signature import Signature
from dltypes.protocols import Runnable
from dltypes.verify.inputs import InputMaker
from dltypes.verify.plan import plan
from dltypes.verify.samples import Batch

_LARGEST_GENERATED = 128


def generated(signature: Signature, source: Runnable, count: int) -> list[Batch]:
    """Raises RunError if the model takes none of them."""
    maker, cases = InputMaker(signature, source), plan(signature, {})
    small = [case for case in cases if max(case.sizes.values(), default=0) <= _LARGEST_GENERATED]
    dtypes, refusals = dict.fromkeys(signature.inputs), []

    def accepted() -> Iterator[Batch]:
        for case in islice(cycle(small or cases[:1]), 2 * count):
            try:
                yield Batch("generated inputs", 1, maker.run_source(case.sizes)[0], dtypes)
            except RunError as error:
                refusals.append(error.message)

    if not (batches := list(islice(accepted(), count))):
        cause = refusals[0] if refusals else "no sizes meet its limits"
        raise RunError(
            f"it fails on every generated input: {cause}", "pass real inputs with --data"
        )
    return batches

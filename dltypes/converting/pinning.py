"""Where a conversion fails with its dims free, find those that it needs pinned."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dltypes import formats
from dltypes.converting.state import Job, State
from dltypes.core.declare import declare
from dltypes.core.finding import Finding, has_error
from dltypes.core.signature import Signature, input_domain, name_anonymous_dims, substitute_symbols
from dltypes.core.sizes import nearest_sizes
from dltypes.errors import DLTypesError
from dltypes.inference.signatures import all_signatures
from dltypes.system.progress import progress
from dltypes.verify.remedies import pinning

# A missing op is missing at every size, and verification finds the sizes of a mismatch itself.
_MAY_BE_SIZES = ("export-failed", "run-failed", "value-shaped")
_SIZE = 32
# Each try is a whole conversion.
_MAX_FREED = 3


def with_pins_to_try(failed: State, job: Job, convert: Callable[[Job], State]) -> list[Finding]:
    """The findings, whose first error has the pins as its fix if they were seen to work."""
    error = next(finding for finding in failed.findings if finding.severity == "error")
    is_open = error.code in _MAY_BE_SIZES and not failed.trials and job.verify and job.data is None
    if not is_open or (signature := _free_signature(job)) is None:
        return failed.findings

    def converts(pins: Mapping[str, int]) -> bool:
        progress(f"trying again with {', '.join(pins)} pinned")
        pinned = substitute_symbols(signature, pins)
        declared = Signature(pinned.inputs)
        require = tuple(limit for limit in job.tracing.require if limit.symbols.isdisjoint(pins))
        tracing = replace(job.tracing, declared=declared, require=require)
        with job.scratch_folder() as folder, suppress(DLTypesError):
            (staged := folder / "result" / job.staged.name).parent.mkdir()
            return not has_error(convert(replace(job, staged=staged, tracing=tracing)).findings)
        return False

    # The first dim is most often the batch.
    wanted = {name: _SIZE if index else 1 for index, name in enumerate(signature.symbols)}
    pins = nearest_sizes(wanted, input_domain(signature, with_assumed=False))
    if not pins or not converts(pins):
        return failed.findings
    for name in list(pins)[:_MAX_FREED]:
        if (fewer := {n: size for n, size in pins.items() if n != name}) and converts(fewer):
            pins = fewer
    fixed = replace(error, hint=f"it converts with {pinning(pins, signature)}, or your own sizes")
    return [fixed if finding is error else finding for finding in failed.findings]


def _free_signature(job: Job) -> Signature | None:
    """With the dims that `--input` can pin. None for a model that is traced with examples."""
    tracing = job.tracing
    if tracing.examples is not None:
        return None
    with suppress(DLTypesError):
        if job.framework in ("torch", "jax") and not isinstance(job.source, Path):
            stated = tracing.declared and name_anonymous_dims(tracing.declared)
            return stated and declare(stated, None, tracing.require)
        stored = name_anonymous_dims(formats.pick(all_signatures(job.source), tracing.name))
        return declare(stored, tracing.declared, tracing.require)
    return None

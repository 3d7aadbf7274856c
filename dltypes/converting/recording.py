"""Test an ONNX result's behaviour, and record in its file the clauses that it meets."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress

from dltypes.behaviour.naming import naming_of
from dltypes.converting import pretrained
from dltypes.converting.state import State
from dltypes.core.clauses import CACHE, CAUSAL, INDEPENDENT, PADDING, Clause, fault_in, to_document
from dltypes.core.signature import Signature
from dltypes.errors import RunError
from dltypes.files import read_signatures
from dltypes.formats.onnx import fields
from dltypes.formats.onnx.reader import BEHAVIOUR_KEY
from dltypes.formats.protobuf import encoded
from dltypes.system.staging import cannot_write

_KEY, _VALUE = 1, 2


def record_behaviour(state: State) -> None:
    """A change of precision drops its source's clauses, which are tested again here."""
    from dltypes.behaviour.verdicts import Tests
    from dltypes.verify.dataflow import dataflow_of

    job, signature = state.job, state.proof.signature
    wanted = _usual(signature) if job.framework == pretrained.FRAMEWORK else state.stored.behaviour
    clauses = [c for c in wanted if not fault_in(c, signature.inputs, signature.outputs)]
    if not clauses or read_signatures(state.graph)[0].behaviour:
        return
    naming, flow = naming_of(signature, Signature()), dataflow_of(state.graph, state.proof)
    tests, met = Tests(state.graph, naming, flow, clauses, locates=False), []
    state.source_scope.close()
    state.workers.runtime.release()
    with suppress(RunError):
        results = zip(clauses, state.workers.runtime.call(tests.run, clauses), strict=True)
        met = [clause for clause, result in results if result.verdict == "tested"]
    if not met:
        return
    entry = encoded(_KEY, BEHAVIOUR_KEY.encode()) + encoded(
        _VALUE, json.dumps(to_document(met)).encode()
    )
    try:
        # Protobuf takes a repeated field wherever it stands, so no weight is written again.
        with state.graph.open("ab") as file:
            file.write(encoded(fields.MODEL_METADATA, entry))
    except OSError as error:
        raise cannot_write(job.destination, error) from None


def _usual(signature: Signature) -> Iterator[Clause]:
    """What a Hugging Face model is expected to meet."""
    shape = next(iter(signature.inputs.values())).shape or ()
    dims, names = [str(dim) for dim in shape], signature.inputs
    yield from (Clause(INDEPENDENT, dim) for dim in dims[:1])
    is_decoder = "past_key_values.0.key" in names
    for dim in dims[1:2] if len(dims) == 2 else ():
        yield from [Clause(CAUSAL, dim)] * is_decoder
        yield Clause(PADDING, dim, "attention_mask")
    if is_decoder:
        yield Clause(CACHE, "present.*", "past_key_values.*")

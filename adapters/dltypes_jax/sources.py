"""A JAX function, a Flax module or a `jax.export.Exported` as the source of a conversion."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import export

from dltypes.core.finding import Finding
from dltypes.errors import FileError, RunError, UsageError, failing_as, listing
from dltypes.files import read_signatures
from dltypes.protocols import Array, Feeds, Runnable, Tracing
from dltypes.symbolic.dim import Expr
from dltypes.symbolic.solve import simplify
from dltypes_jax.models import exported_signature
from dltypes_jax.tracing import Traced, trace

if TYPE_CHECKING:
    import onnx_ir as ir

    from dltypes_stablehlo import Translation

__all__ = ["open_file", "open_live", "to_numpy"]


def to_numpy(value: Any) -> Array:
    return np.asarray(value)


@contextmanager
def open_file(path: Path, trust: bool, tracing: Tracing) -> Iterator[JaxSource]:
    signature = read_signatures(path)[0]
    hint = "upgrade jax, or export a function that takes and returns only tuples, lists and dicts"
    with failing_as(FileError, f"{path}: JAX cannot load it", hint):
        exported = export.deserialize(bytearray(path.read_bytes()))
    yield JaxSource(Traced(exported, signature, _flat_call(exported)))


@contextmanager
def open_live(model: Any, tracing: Tracing) -> Iterator[JaxSource]:
    if not isinstance(model, export.Exported):
        # The function itself is the reference, so that a mistake in tracing shows too.
        yield JaxSource(trace(model, tracing))
    elif tracing.params is None:
        yield JaxSource(Traced(model, exported_signature(model), _flat_call(model)))
    else:
        raise UsageError("an Exported is traced already", "pass `params` with the function")


class JaxSource(Runnable):
    """It is translated at once, so that what cannot be is refused before anything runs."""

    # Tracing in JAX assumes nothing of the sizes that the function would not.
    is_eager = False

    def __init__(self, traced: Traced) -> None:
        self._traced, self._translation = traced, _translate(traced)
        stated = traced.signature.constraints
        limits = simplify(self._translation.limits, given=stated)
        self.signature = replace(traced.signature, constraints=(*stated, *limits))
        self.findings = list(traced.findings)
        # A change that no output can see, such as the count of an unused random stream, is no loss.
        read = self._translation.model.graph.initializers
        if written := [name for name in traced.written if name in read]:
            message = f"the model updates {listing(written)} on every call, which ONNX cannot do"
            hint = "pass the state in as an input, and return the new state"
            self.findings.append(Finding("lost-state", message, hint, written[0]))

    def samples(self) -> Feeds:
        return self._traced.samples

    def index_limits(self) -> Mapping[str, int]:
        return self._translation.index_limits

    def run(self, feeds: Feeds) -> list[Array]:
        with failing_as(RunError):
            with jax.default_matmul_precision("highest"):  # Not TF32, on a GPU.
                results = self._traced.call([feeds[name] for name in self.signature.inputs])
            return [to_numpy(result) for result in results]

    def export_onnx(self) -> ir.Model:
        return self._translation.model


def _translate(traced: Traced) -> Translation:
    from dltypes_stablehlo import Input, Weight, translate

    exported, inputs, outputs = traced.exported, traced.signature.inputs, traced.signature.outputs
    if not outputs:
        raise RunError("the function returns no array", "return what it computes")
    avals = exported.in_avals[len(traced.weights) :]
    for name, aval in zip([*inputs, *outputs], [*avals, *exported.out_avals], strict=True):
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
            raise RunError(
                f"`{name}` is a random key, which ONNX has no type for",
                "pass its uint32 words, with jax.random.key_data and wrap_key_data",
            )
    arguments: list[Input | Weight] = [Weight(n, to_numpy(w)) for n, w in traced.weights.items()]
    for (name, spec), aval in zip(inputs.items(), avals, strict=True):
        dims = [dim if isinstance(dim, int | Expr) else None for dim in spec.shape or ()]
        arguments.append(Input(name, aval.dtype, dims))
    return translate(
        exported.mlir_module_serialized,
        arguments,
        platforms=exported.platforms,
        kept=exported.module_kept_var_idx,
        output_names=list(outputs),
    )


def _flat_call(exported: Any) -> Callable[[Sequence[Array]], Sequence[Any]]:
    # What translates to ONNX has no kernel of any one platform, so it runs on any.
    checks = (*exported.disabled_safety_checks, export.DisabledSafetyCheck.platform())
    function = jax.jit(replace(exported, disabled_safety_checks=checks).call)

    def call(arrays: Sequence[Array]) -> Sequence[Any]:
        args, kwargs = exported.in_tree.unflatten(arrays)
        # The module's precision is fixed, and on a GPU the default one is TF32.
        with failing_as(UsageError, "an export is run on the CPU", "add cpu to JAX_PLATFORMS"):
            host = jax.local_devices(backend="cpu")[0]
        # Its types are fixed too, so all that x64 does is keep 64-bit arguments whole.
        with jax.enable_x64(True), jax.default_device(host):
            return list(jax.tree.leaves(function(*args, **kwargs)))

    return call

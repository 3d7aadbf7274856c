"""A JAX function, a Flax module or a `jax.export.Exported` as the source of a conversion."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import export

from dltypes.core.dim import Expr
from dltypes.core.errors import FileError, RunError, UsageError, root_cause
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.formats import read_signatures
from dltypes.protocols import Array, Feeds, Tracing
from dltypes_jax.models import exported_signature
from dltypes_jax.tracing import trace

if TYPE_CHECKING:
    from dltypes_onnx.stablehlo import Translation

__all__ = ["open_file", "open_live", "to_numpy"]


def to_numpy(value: Any) -> Array:
    return np.asarray(value)


@contextmanager
def open_file(path: Path, trust: bool, name: str | None) -> Iterator[JaxSource]:
    signature = read_signatures(path)[0]
    try:
        exported = export.deserialize(bytearray(path.read_bytes()))
    except Exception as error:
        hint = (
            "upgrade jax, or export a function that takes and returns only tuples, lists and dicts"
        )
        raise FileError(f"{path}: JAX cannot load it: {root_cause(error)}", hint) from error
    yield JaxSource(exported, signature, _flat_call(exported))


@contextmanager
def open_live(model: Any, tracing: Tracing) -> Iterator[JaxSource]:
    if isinstance(model, export.Exported):
        if tracing.params is not None:
            raise UsageError("an Exported is traced already", "pass `params` with the function")
        yield JaxSource(model, exported_signature(model), _flat_call(model))
        return
    traced = trace(model, tracing)
    # The function itself is the reference, so that a mistake in tracing shows too.
    yield JaxSource(
        traced.exported,
        traced.signature,
        traced.call,
        traced.weights,
        traced.samples,
        traced.findings,
    )


@dataclass
class JaxSource:
    """The export takes the weights, and then the inputs in signature order."""

    exported: Any
    signature: Signature
    call: Callable[[Sequence[Array]], Sequence[Any]]
    weights: Mapping[str, Any] = field(default_factory=dict)
    examples: Feeds = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    is_eager: bool = False

    def samples(self) -> Feeds:
        return self.examples

    def index_limits(self) -> Mapping[str, int]:
        return self._translation.index_limits

    def sorts_unstably(self) -> bool:
        return False

    def run(self, feeds: Feeds) -> list[Array]:
        try:
            with jax.default_matmul_precision("highest"):  # Not TF32, on a GPU.
                results = self.call([feeds[name] for name in self.signature.inputs])
            return [to_numpy(result) for result in results]
        except Exception as error:
            raise RunError(root_cause(error)) from error

    def export_onnx(self) -> Any:
        if not self.signature.outputs:
            raise RunError("the function returns no array", "return what it computes")
        return self._translation.model

    @cached_property
    def _translation(self) -> Translation:
        from dltypes_onnx.stablehlo import Input, Weight, translate

        exported, inputs = self.exported, self.signature.inputs
        avals = exported.in_avals[len(self.weights) :]
        ports = zip([*inputs, *self.signature.outputs], [*avals, *exported.out_avals], strict=True)
        for name, aval in ports:
            if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
                raise RunError(
                    f"`{name}` is a random key, which ONNX has no type for",
                    "pass its uint32 words, with jax.random.key_data and wrap_key_data",
                )
        arguments: list[Input | Weight] = [Weight(n, to_numpy(w)) for n, w in self.weights.items()]
        for (name, spec), aval in zip(inputs.items(), avals, strict=True):
            dims = [dim if isinstance(dim, int | Expr) else None for dim in spec.shape or ()]
            arguments.append(Input(name, aval.dtype, dims))
        return translate(
            exported.mlir_module_serialized,
            arguments,
            platforms=exported.platforms,
            kept=exported.module_kept_var_idx,
            output_names=list(self.signature.outputs),
        )


def _flat_call(exported: Any) -> Callable[[Sequence[Array]], Sequence[Any]]:
    # What translates to ONNX has no kernel of any one platform, so it runs on any.
    checks = (*exported.disabled_safety_checks, export.DisabledSafetyCheck.platform())
    function = jax.jit(replace(exported, disabled_safety_checks=checks).call)

    def call(arrays: Sequence[Array]) -> Sequence[Any]:
        args, kwargs = exported.in_tree.unflatten(arrays)
        # The module's types are fixed, so all that this does is keep 64-bit arguments whole.
        with jax.enable_x64(True):
            return list(jax.tree.leaves(function(*args, **kwargs)))

    return call

"""An ONNX graph as a JAX function, and as a serialized `jax.export.Exported`."""

from __future__ import annotations

import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import export
from jax._src import config

from dltypes.core.device import Device
from dltypes.core.dtype import DType
from dltypes.core.dtype_names import NARROWED_BY_JAX
from dltypes.core.finding import Finding
from dltypes.core.identifiers import identifiers, with_parameters
from dltypes.core.signature import Signature, substitute_symbols
from dltypes.errors import LossWarning, RunError, UsageError, listing
from dltypes.formats.jax.export import title_for
from dltypes.lowering.program import FLOAT8, ORDINARY, UNDER_8_BITS, Program, untraceable
from dltypes.protocols import Array
from dltypes.protocols.models import Call
from dltypes.symbolic.constraint import divisor_of, simple_bound
from dltypes.symbolic.dim import Dim, symbol
from dltypes_jax import constants
from dltypes_jax.exchange import native
from dltypes_jax.narrowing import Narrowed, is_traced, narrowed_input
from dltypes_jax.primitives import JaxPrimitives
from dltypes_jax.specs import flat_inputs

DTYPES = ORDINARY | FLOAT8 | UNDER_8_BITS

_PLATFORMS = ("cpu", "cuda")
_MAX_BYTES = 2000 << 20
_WIDEN = "export it in a wider dtype, or call convert_model with no destination"


class JaxModel:
    def __init__(self, program: Program, signature: Signature, device: Any, is_wide: bool) -> None:
        self._program, self._signature = program, signature
        self._device, self._is_wide = device, is_wide
        self.params: dict[str, Any] = {}
        self._tables: dict[str, Any] = {}
        self._narrowed = Narrowed(program, (spec.dtype for spec in signature.outputs.values()))
        program.store_kernels_as_hwio()
        with jax.enable_x64(True):
            for name, array, is_trained in program.weights():
                held = array if is_wide else self._narrowed.stored(name, array)
                (self.params if is_trained else self._tables)[name] = jax.device_put(held, device)
        self.findings: list[Finding] = self._fixed_key()

        def model(*inputs: Any, params: Any = None, key: Any = None) -> tuple[Any, ...]:
            return self._run(inputs, self.params if params is None else params, key)

        self.model = model
        self.untraceable = untraceable(program, self._trace, only_axes=False)
        self._jitted = model if self.untraceable else jax.jit(model)
        self.narrowed = {} if is_wide else self._narrowed_ports()
        if self.narrowed:
            ports = listing(f"{name}: {dtype}" for name, dtype in self.narrowed.items())
            message = f"JAX's default mode makes 32-bit tensors of {ports}"
            hint = "convert to jax-x64, or keep the inputs within 32 bits"
            self.findings.insert(0, Finding("narrowed", message, hint))

    def _mode(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(self._is_wide)  # type: ignore[no-any-return]

    def _run(
        self,
        inputs: Sequence[Any],
        params: Any,
        key: Any = None,
        observe: Callable[[str, Any], None] | None = None,
    ) -> tuple[Any, ...]:
        weights = {**self._tables, **params}
        if not self._is_wide:
            return self._narrowed(inputs, weights, key, observe)
        if not jax.config.jax_enable_x64 and is_traced((inputs, params)):
            raise UsageError(
                "this model has 64-bit types, which JAX narrows as it traces",
                "call it inside `with jax.enable_x64():`, or convert it to `jax`",
            )
        with self._mode(), jax.numpy_rank_promotion("allow"):
            given = jax.tree.map(jax.numpy.asarray, list(inputs))
            return JaxPrimitives(key).run(self._program, given, weights, observe)

    def _narrowed_ports(self) -> dict[str, DType]:
        """With the dtypes that they have in the source."""
        inputs, outputs = self._signature.inputs, self._signature.outputs
        fitting = itertools.compress(outputs.items(), self._narrowed.fitting)
        dtypes = {name: spec.dtype for name, spec in (*inputs.items(), *fitting)}
        dtypes |= {n: self._program.dtypes[n] for n, x in self.params.items() if x.itemsize < 8}
        return {name: dtype for name, dtype in dtypes.items() if dtype and dtype in NARROWED_BY_JAX}

    def _fixed_key(self) -> list[Finding]:
        message = "JAX has no hidden random state, so every call draws the same numbers"
        hint = "pass `key=` to the live function, or pass the random numbers in as an input"
        return [Finding("random-output", message, hint)] if self._program.is_random else []

    def _trace(self) -> None:
        """JAX reasons better of `16*n` than of a limit `n % 16 == 0`."""
        signature = self._signature
        steps = filter(None, map(divisor_of, signature.constraints))
        multiples: dict[str, Dim] = {n: step * symbol(f"{n}_over_{step}") for n, step in steps}
        # Its symbols start at 1, so a dim that may be empty is one less than a symbol.
        lowest = filter(None, map(simple_bound, signature.constraints))
        multiples |= {n: symbol(f"{n}_plus_1") - 1 for n, low, _ in lowest if low == 0}
        stated = substitute_symbols(replace(signature, assumed=()), multiples)
        with self._mode(), warnings.catch_warnings(record=True, action="always") as caught:
            structs = flat_inputs(stated, "jax-x64")
        lost = (str(warning.message) for warning in caught if warning.category is LossWarning)
        self.findings += [Finding("lost-limit", text, "keep callers within it") for text in lost]

        with self._mode(), self._narrowed.planning():
            self._function, self._structs = self._closed_over(self.params), structs
            self._function.trace(*structs)

    def _closed_over(self, params: Mapping[str, Any]) -> Any:
        def named(*inputs: Any) -> Any:
            results = self.model(*inputs, params=params)
            # A plain dict would come back sorted.
            return OrderedDict(zip(self._signature.outputs, results, strict=True))

        return jax.jit(with_parameters(named, identifiers(self._signature.inputs)))

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        if not self._is_wide:
            inputs = list(map(narrowed_input, self._signature.inputs, inputs))
        with self._mode(), jax.default_device(self._device):
            return list(map(np.asarray, self._jitted(*inputs, params=self.params)))

    def tensors(self, inputs: Sequence[Array]) -> dict[str, Array]:
        found: dict[str, Array] = {}
        with jax.default_device(self._device):
            self._run(inputs, self.params, observe=found.__setitem__)
        return found

    def save(self, path: Path) -> None:
        if sum(x.nbytes for x in (*self.params.values(), *self._tables.values())) > _MAX_BYTES:
            raise RunError(
                "a JAX export holds its weights in a flatbuffer, which cannot pass 2 GB",
                "call convert_model with no destination, and store `params` yourself",
            )
        for name, spec in (*self._signature.inputs.items(), *self._signature.outputs.items()):
            if spec.dtype and spec.dtype.bits == 2:
                raise RunError(f"a JAX export cannot have `{name}` in {spec.dtype}", _WIDEN)
        constants.save(self._exported, self.params, path)

    def _exported(self, params: Mapping[str, Any]) -> export.Exported:
        function = self._function if params is self.params else self._closed_over(params)
        # Each op's location would have the paths of the whole Python stack.
        with (
            self._mode(),
            config.include_full_tracebacks_in_locations(True),
            config.traceback_in_locations_limit(0),
        ):
            exported = export.export(function, platforms=_PLATFORMS)(*self._structs)
        return replace(exported, fun_name=title_for(self._signature.inputs))


def build(program: Program, signature: Signature, device: Device, mode: str) -> JaxModel:
    is_wide = mode == "jax-x64" or bool(jax.config.jax_enable_x64)
    return JaxModel(program, signature, native(device), is_wide)


def load(path: Path, signature: Signature, device: Device) -> Call:
    placed = native(device)
    exported, weights = constants.load(path, placed)
    is_wide = any(aval.dtype.itemsize == 8 for aval in exported.in_avals[: len(signature.inputs)])

    def call(inputs: Sequence[Array]) -> list[Array]:
        jax.clear_caches()  # What was compiled for other sizes has its own copy of the weights.
        with jax.enable_x64(is_wide), jax.default_device(placed):
            given = inputs if is_wide else map(narrowed_input, signature.inputs, inputs)
            return list(map(np.asarray, exported.call(*given, *weights).values()))

    return call

"""Whether a function or a Flax module takes inputs of some type, found without computing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from dltypes.core.dtype_names import NARROWED_BY_JAX
from dltypes.core.ports import Ports, nest
from dltypes.core.translate import one_dtype
from dltypes.errors import root_cause
from dltypes.protocols import Tracing
from dltypes_jax.callables import arguments, as_model
from dltypes_jax.trees import split_path


@contextmanager
def trying(model: Any, tracing: Tracing) -> Iterator[Callable[[Ports], str | None]]:
    called = as_model(model, tracing.params)

    def refusal(inputs: Ports) -> str | None:
        def call(*arrays: jax.Array) -> Any:
            paths = (split_path(port.path) for port in inputs.entries)
            args, kwargs = arguments(called.parameters, nest(zip(paths, arrays, strict=True)))
            return called.function(called.params, *args, **kwargs)

        structs = [
            jax.ShapeDtypeStruct(spec.sizes, one_dtype(spec, "tracing").to("jax"))
            for spec in inputs.values()
        ]
        is_wide = any(spec.dtype in NARROWED_BY_JAX for spec in inputs.values())
        try:
            with jax.enable_x64(is_wide or jax.config.jax_enable_x64):
                jax.eval_shape(call, *structs)
        except Exception as error:
            return root_cause(error)
        return None

    yield refusal

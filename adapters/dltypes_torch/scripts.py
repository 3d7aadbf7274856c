"""A TorchScript module as the source of a conversion. It stores no types, so the caller must."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dltypes.core.finding import Finding
from dltypes.core.ports import Port, Ports, leaves, ports_of, require_inputs
from dltypes.core.signature import Signature, input_domain, name_anonymous_dims
from dltypes.core.sizes import nearest_sizes
from dltypes.core.spec import TensorSpec, tensor_spec, with_symbols
from dltypes.errors import FileError, RunError, UsageError, listing, root_cause
from dltypes.formats.blob import untrusted
from dltypes.protocols import Array, Feeds, Runnable, Tracing
from dltypes.symbolic.dim import Expr
from dltypes_torch.isolation import own_random_state, quietly, restoring
from dltypes_torch.precise import InFloat64, widened
from dltypes_torch.tensors import from_numpy, spec_of, to_numpy
from dltypes_torch.tf32 import without_tf32

_EXAMPLE_SIZE = 32


def load_script(path: Path, trust: bool, tracing: Tracing) -> ScriptSource:
    if not trust:
        raise untrusted("TorchScript").at(path.name)
    try:
        with quietly():
            module = torch.jit.load(path, map_location="cpu").eval()
    except Exception as error:
        hint = "save it again with this version of torch, or export a .pt2"
        raise FileError(f"{path.name}: torch cannot load it: {root_cause(error)}", hint) from error
    return ScriptSource(module, tracing)


class ScriptSource(Runnable):
    is_eager = False

    def __init__(self, module: Any, tracing: Tracing) -> None:
        self._module = module
        self.findings: list[Finding] = []
        stated = name_anonymous_dims(Signature(_inputs(module, tracing), format="torch"))
        limits = [*input_domain(stated), *tracing.require, *_stated_limits(tracing)]
        sizes = nearest_sizes(dict.fromkeys(stated.symbols, _EXAMPLE_SIZE), limits) or {}
        self._examples = tuple(_example(spec, sizes) for spec in stated.inputs.values())
        try:
            results = self._call(self._examples)
        except RunError as error:
            hint = "check --input, and state the sizes that it takes with --require"
            raise RunError(f"the module fails at {sizes}: {error.message}", hint) from error
        self.signature = replace(stated, outputs=ports_of(results, "output", _without_sizes))

    def run(self, feeds: Feeds) -> list[Array]:
        given = (from_numpy(feeds[name], torch.device("cpu")) for name in self.signature.inputs)
        return [to_numpy(x) for _, x in leaves(self._call(tuple(given)))]

    def run_exactly(self, feeds: Feeds) -> list[Array]:
        given = [from_numpy(feeds[name], torch.device("cpu")) for name in self.signature.inputs]
        with InFloat64():
            results = self._call(tuple(map(widened, given)))
        return [to_numpy(x) for _, x in leaves(results)]

    def export_onnx(self) -> Any:
        from dltypes_torch.export.torchscript import export_script

        dynamic = {
            name: {i: str(dim) for i, dim in enumerate(spec.shape or ()) if isinstance(dim, Expr)}
            for name, spec in self.signature.inputs.items()
        }
        with own_random_state(), restoring(self._module, parameters=False):
            return export_script(self._module, self._examples, dynamic)

    def _call(self, tensors: tuple[Any, ...]) -> Any:
        try:
            with (
                torch.no_grad(),
                own_random_state(),
                without_tf32(on_gpu=False),
                restoring(self._module, parameters=False),
            ):
                return self._module(*tensors)
        except Exception as error:
            # TorchScript puts its own stack in front of the reason.
            raise RunError(str(error).strip().rpartition("\n")[2] or root_cause(error)) from error


def _stated_limits(tracing: Tracing) -> tuple[Any, ...]:
    return tracing.declared.constraints if tracing.declared else ()


def _inputs(module: Any, tracing: Tracing) -> Ports:
    """The declared specs, in the order of `forward`'s arguments."""
    arguments = module.forward.schema.arguments[1:]
    names = [argument.name for argument in arguments]
    hint = f"give a spec for each of {listing(names)} with --input (inputs=)"
    if tracing.declared is None:
        raise UsageError("TorchScript stores no dtypes or shapes", hint)
    ports = tracing.declared.inputs.entries
    given = {
        port.name if port.named else names[min(i, len(names) - 1)]: port.spec
        for i, port in enumerate(ports)
    }
    require_inputs(given, names)
    needed = sum(not argument.has_default_value() for argument in arguments)
    wanted = names[: max(needed, len(ports))]
    if len(given) != len(ports) or any(name not in given for name in wanted):
        raise UsageError(f"the module takes {listing(names)}, and {len(ports)} are declared", hint)
    if vague := [name for name, spec in given.items() if spec.rank is None or spec.dtype is None]:
        raise UsageError(f"{listing(vague)} needs one dtype and a rank", hint)
    return Ports(Port((name,), given[name]) for name in wanted)


def _example(spec: TensorSpec, sizes: Mapping[str, int]) -> Any:
    assert spec.dtype is not None
    return torch.ones(with_symbols(spec, sizes).shape, dtype=spec.dtype.to("torch"))


def _without_sizes(x: Any) -> TensorSpec:
    """One run does not tell which of a result's sizes are fixed."""
    if (spec := spec_of(x)) is None:
        raise RunError(f"the module returns a {type(x).__name__}", "return only tensors")
    return tensor_spec(spec.dtype, [None] * x.ndim)

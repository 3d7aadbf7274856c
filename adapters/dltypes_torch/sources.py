"""A torch model as the source of a conversion."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.errors import RunError, UsageError, failing_as, listing
from dltypes.files import read_signatures
from dltypes.files.detect import is_torchscript
from dltypes.protocols import Array, Feeds, Runnable, Tracing
from dltypes_torch import graphs
from dltypes_torch.isolation import evaluating, own_random_state, quietly, restoring
from dltypes_torch.loading import load_program
from dltypes_torch.models import program_signature
from dltypes_torch.precise import InFloat64, widened
from dltypes_torch.scripts import ScriptSource, load_script
from dltypes_torch.tensors import from_numpy, to_numpy
from dltypes_torch.tf32 import WithoutTF32
from dltypes_torch.tracing import trace

if TYPE_CHECKING:
    import onnx_ir as ir

__all__ = ["EVAL_MODE", "TorchSource", "open_file", "open_live", "to_numpy"]

EVAL_MODE = Finding(
    "eval-mode",
    "the module is in training mode, and was converted in eval mode",
    "call .eval() on it first",
)


@contextmanager
def open_file(path: Path, trust: bool, tracing: Tracing) -> Iterator[TorchSource | ScriptSource]:
    if is_torchscript(path):
        yield load_script(path, trust, tracing)
    else:
        yield TorchSource(load_program(path, trust), read_signatures(path)[0])


@contextmanager
def open_live(model: Any, tracing: Tracing) -> Iterator[TorchSource | ScriptSource]:
    if isinstance(model, torch.export.ExportedProgram):
        yield TorchSource(model, program_signature(model, tracing.dynamic_shapes))
        return
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"a {type(model).__name__} is not a model", "pass an nn.Module")
    if isinstance(model, torch.jit.ScriptModule):
        with evaluating(model):
            yield ScriptSource(model, tracing)
        return
    model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    with evaluating(model) as was_training:
        program = trace(model, tracing)
        signature = program_signature(program, tracing.dynamic_shapes)
        # The module itself is the reference, so that a mistake in tracing shows too.
        source = TorchSource(program, signature, model, real_examples=tracing.declared is None)
        if was_training:
            source.findings.append(EVAL_MODE)
        yield source


class TorchSource(Runnable):
    def __init__(
        self, program: Any, signature: Signature, module: Any = None, real_examples: bool = True
    ) -> None:
        self.signature = signature
        self._program = self._translated = program
        self.is_eager = module is not None
        self._written = graphs.written_parameters(program)
        self._real_examples = real_examples
        with quietly():
            self._module = program.module() if module is None else module
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        names = {port.alias: port.name for port in signature.inputs.entries}
        # For each flat argument: the input's name (None if it is fixed), and its traced value.
        self._arguments = [
            (None, spec.arg.value)
            if hasattr(spec.arg, "value")
            else (names.get(spec.arg.name), values[spec.arg.name])
            for spec in program.graph_signature.input_specs
            if spec.kind.name == "USER_INPUT"
        ]
        hint = "to keep it variable, pass it as a tensor and export again"
        self.findings = [Finding("fixed-argument", note, hint) for note in signature.notes]

    def samples(self) -> Feeds:
        examples = self._program.example_inputs
        if not examples or not self._real_examples:
            return {}
        args, kwargs = examples
        spec = self._program.call_spec.in_spec
        in_order = {key: kwargs[key] for key in spec.unflatten([None] * spec.num_leaves)[1]}
        return {
            name: to_numpy(value)
            for (name, _), value in zip(
                self._arguments, pytree.tree_leaves((args, in_order)), strict=False
            )
            if name is not None and not getattr(value, "is_meta", False)
        }

    def index_limits(self) -> Mapping[str, int]:
        limits = graphs.index_limits(self._program)
        return {p.name: limits[p.alias] for p in self.signature.inputs.entries if p.alias in limits}

    def sorts_unstably(self) -> bool:
        return graphs.sorts_unstably(self._program)

    def run(self, feeds: Feeds) -> list[Array]:
        return self._outputs(self._flat(feeds), nullcontext())

    def run_exactly(self, feeds: Feeds) -> list[Array]:
        return self._outputs(list(map(widened, self._flat(feeds))), InFloat64())

    def tensors(self, feeds: Feeds) -> Feeds:
        """Of the program that was translated, after whose nodes the graph's tensors are named."""
        program, flat = self._translated, iter(self._flat(feeds))
        stored = {**program.constants, **program.state_dict}
        arguments = [
            next(flat) if spec.kind.name == "USER_INPUT" else stored.get(spec.target)
            for spec in program.graph_signature.input_specs
        ]
        interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
        with self._running():
            results = interpreter.run(*arguments)
        kinds = (spec.kind.name for spec in program.graph_signature.output_specs)
        own = [x for x, kind in zip(results, kinds, strict=True) if kind == "USER_OUTPUT"]
        found = {
            node.name: value for node, value in interpreter.env.items() if node.op != "placeholder"
        }
        found |= zip(self.signature.outputs, (x for x in own if x is not None), strict=False)
        return {
            name: to_numpy(x)
            for name, x in found.items()
            if torch.is_tensor(x) and not x.is_complex()
        }

    def _outputs(self, flat: list[Any], mode: AbstractContextManager[Any]) -> list[Array]:
        args, kwargs = self._program.call_spec.in_spec.unflatten(flat)
        with self._running():
            with mode:
                results = pytree.tree_leaves(self._module(*args, **kwargs))
            outputs = [to_numpy(r) for r in results if r is not None and not isinstance(r, str)]
        if len(outputs) != len(self.signature.outputs):
            raise RunError(f"it returns {len(outputs)} tensors, not {len(self.signature.outputs)}")
        return outputs

    @contextmanager
    def _running(self) -> Iterator[None]:
        with (
            failing_as(RunError),
            torch.no_grad(),
            quietly(),
            own_random_state(),
            restoring(self._module, parameters=bool(self._written)),
            # As in tracing, a mode also turns off fused paths, which zero what is masked out.
            WithoutTF32(torch.cuda.is_initialized()),
        ):
            yield

    def export_onnx(self) -> ir.Model:
        from dltypes_torch.export import export_program

        if not self.signature.outputs:
            raise RunError("the model returns no tensor", "return what it computes from `forward`")
        hint = "export in eval mode, or pass the state in as an input and return the new state"
        try:
            exported = export_program(self._program)
        except RunError as error:
            if self._written:  # Older releases cannot export that, and say so obscurely.
                raise RunError(_updates(self._written), hint) from error
            raise
        self._translated = exported.exported_program
        buffers = exported.exported_program.graph_signature.buffers_to_mutate.values()
        if written := [*buffers, *self._written]:
            self.findings.append(Finding("lost-state", _updates(written), hint, written[0]))
        model: ir.Model = exported.model
        return model

    def _flat(self, feeds: Feeds) -> list[Any]:
        return [self._argument(name, traced, feeds) for name, traced in self._arguments]

    def _argument(self, name: str | None, traced: Any, feeds: Feeds) -> Any:
        if name is None:
            return traced
        is_tensor = isinstance(traced, torch.Tensor)
        return from_numpy(feeds[name], traced.device) if is_tensor else feeds[name].item()


def _updates(names: list[str]) -> str:
    return f"the model updates {listing(names)} on every call, which ONNX cannot do"

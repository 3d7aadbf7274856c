"""An ONNX graph as an `nn.Module` and as a `.pt2` file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from dltypes.core.device import Device
from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.core.identifiers import identifiers, with_parameters
from dltypes.core.signature import Signature, input_domain
from dltypes.core.sizes import nearest_sizes
from dltypes.core.spec import with_symbols
from dltypes.errors import RunError, root_cause
from dltypes.lowering.program import FLOAT8, ORDINARY, SMALL_INTEGERS, Program, untraceable
from dltypes.protocols import Array
from dltypes.protocols.models import Call
from dltypes_torch.exchange import find
from dltypes_torch.guards import state_limits
from dltypes_torch.isolation import quietly
from dltypes_torch.primitives import TorchPrimitives
from dltypes_torch.tensors import from_numpy, to_numpy
from dltypes_torch.tf32 import without_tf32

DTYPES = ORDINARY | FLOAT8 | SMALL_INTEGERS


class Interpreted(nn.Module):  # type: ignore[misc]
    """Runs the graph node by node. Exporting it leaves only torch's own ops."""

    def __init__(self, program: Program, signature: Signature, device: str) -> None:
        super().__init__()
        self._program, self._signature, self._device = program, signature, device
        self.forward = with_parameters(self._forward, identifiers(signature.inputs))
        self._places: dict[str, tuple[nn.Module, str]] = {}
        for name, array, is_trained in program.weights():
            owner, attribute = self._places[name] = self._place(name)
            tensor = from_numpy(array, device)
            if is_trained:
                owner.register_parameter(attribute, nn.Parameter(tensor))
            else:
                owner.register_buffer(attribute, tensor)

    def _place(self, name: str) -> tuple[nn.Module, str]:
        """A dotted name keeps its place in the state dict."""
        *path, last = (
            part if part.isdecimal() else identifiers([part])[0] for part in name.split(".")
        )
        owner: nn.Module = self
        for part in path:
            while hasattr(owner, part) and not isinstance(getattr(owner, part), nn.Module):
                part += "_"
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        while hasattr(owner, last):
            last += "_"
        return owner, last

    def _forward(self, *inputs: Any, observe: Callable[[str, Any], None] | None = None) -> Any:
        weights = {name: getattr(*place) for name, place in self._places.items()}
        tensors = (x for x in (*pytree.tree_leaves(inputs), *weights.values()) if x is not None)
        anchor = next(tensors, None)
        anchor = torch.zeros((), device=self._device) if anchor is None else anchor.detach()
        is_tracing = torch.compiler.is_exporting()
        if is_tracing:
            state_limits(self._signature, inputs)
        primitives = TorchPrimitives(anchor, is_tracing=is_tracing)
        return self._program.run(primitives, inputs, weights, observe)


def _export(module: Interpreted, signature: Signature, device: str) -> Any:
    # Sizes that differ, so that no two dims look equal.
    wanted = {name: 16 + 2 * index for index, name in enumerate(signature.symbols)}
    sizes = nearest_sizes(wanted, input_domain(signature, with_assumed=False)) or wanted
    examples, marks = [], torch.export.ShapesCollection()
    for name, spec in signature.inputs.items():
        shape = with_symbols(spec, sizes).sizes
        if shape is None or spec.dtype is None:
            raise RunError(f"the rank of `{name}` is not known", "state it with --input")
        examples.append(torch.empty(shape, dtype=spec.dtype.to("torch"), device=device))
        dynamic = (axis for axis, dim in enumerate(spec.shape or ()) if not isinstance(dim, int))
        marks[examples[-1]] = dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)
    # Without this, the tracer takes no size to be 1.
    with quietly(), shape_config.patch(backed_size_oblivious=True):
        program = torch.export.export(module, tuple(examples), dynamic_shapes=marks, strict=False)
    for part in program.graph_module.modules():
        # These would tie the graph to the device that it was traced on.
        for node in part.graph.find_nodes(
            op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
        ):
            part.graph.erase_node(node)
        for node in part.graph.nodes:
            node.meta.pop("stack_trace", None)
        part.recompile()
    # torch's shape rules guard on sizes of 1 and on strides. The graph's ops need none of that.
    program._guards_code = []
    program.example_inputs = None
    return program


class TorchModel:
    params = None
    findings: Sequence[Finding] = ()
    narrowed: Mapping[str, DType] = MappingProxyType({})

    def __init__(self, program: Program, signature: Signature, device: str) -> None:
        self._signature, self._device = signature, device
        self.model = self._interpreted = Interpreted(program, signature, device)
        self.untraceable = untraceable(program, self._trace, only_axes=True)

    def _trace(self) -> None:
        self._exported = _export(self._interpreted, self._signature, self._device)
        with quietly():
            unlifted = self._exported.module()
            # As a plain module, it can be put in train or eval mode.
            self.model = torch.fx.GraphModule(unlifted, unlifted.graph)

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        return _call(self.model, inputs, self._device)

    def tensors(self, inputs: Sequence[Array]) -> dict[str, Array]:
        found: dict[str, Array] = {}
        _call(
            lambda *xs: self._interpreted._forward(*xs, observe=found.__setitem__),
            inputs,
            self._device,
        )
        return found

    def save(self, path: Path) -> None:
        """A file returns a dict, which is where it can keep the outputs' names."""
        for name, spec in (*self._signature.inputs.items(), *self._signature.outputs.items()):
            if spec.dtype in SMALL_INTEGERS:
                hint = "export it in a wider dtype, or call convert_model with no destination"
                raise RunError(f"a .pt2 file cannot have `{name}` in {spec.dtype}", hint)
        named = pytree.tree_structure(dict.fromkeys(self._signature.outputs, 0))
        self._exported.module_call_graph[0].signature.out_spec = named
        try:
            with quietly(), path.open("wb") as file:
                torch.export.save(self._exported, file)
        except OSError:
            raise
        except Exception as error:
            raise RunError(f"torch cannot save the program: {root_cause(error)}") from error


def build(program: Program, signature: Signature, device: Device, mode: str) -> TorchModel:
    return TorchModel(program, signature, _name(device))


def load(path: Path, signature: Signature, device: Device) -> Call:
    with quietly(), path.open("rb") as file:
        module = torch.export.load(file).module()
    return lambda inputs: _call(module, inputs, _name(device))


def _name(device: Device) -> str:
    return "cpu" if device.kind == "cpu" else str(find(device))


def _call(model: Callable[..., Any], inputs: Sequence[Array], device: str) -> list[Array]:
    with torch.no_grad(), without_tf32(device != "cpu"):
        results = model(*(from_numpy(array, device) for array in inputs))
    return [to_numpy(result) for result in pytree.tree_leaves(results)]

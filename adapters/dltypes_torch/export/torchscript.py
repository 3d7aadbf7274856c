"""TorchScript to ONNX. torch's older exporter keeps its loops and branches, and takes none of our
translations, so a module with an op that it gets wrong is made an exported program instead."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from dltypes.errors import RunError, listing, root_cause
from dltypes.ir.nans import NAN_RULES
from dltypes.ir.rewriter import apply_rules
from dltypes_torch.export import OPSET, export_program
from dltypes_torch.export.mistranslated import mistranslated_ops
from dltypes_torch.isolation import quietly
from dltypes_torch.recurrence import dynamic_recurrence

_AS_A_PROGRAM = "export the original module as a .pt2"
_UPSAMPLE = re.compile(r"aten\.(upsample_\w+\dd)\.default")


def export_script(
    module: Any, examples: Sequence[Any], dynamic_axes: Mapping[str, Mapping[int, str]]
) -> ir.Model:
    """`dynamic_axes` has every input. Raises RunError."""
    with mistranslated_ops(module) as wrong:
        model = export_as_it_is(module, examples, dynamic_axes)
    return _through_a_program(module, examples, dynamic_axes, sorted(wrong)) if wrong else model


def export_as_it_is(
    module: Any, examples: Sequence[Any], dynamic_axes: Mapping[str, Mapping[int, str]]
) -> ir.Model:
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        try:
            # On a failure it logs the whole graph, from C++ to stdout.
            with quietly(), mock.patch.object(torch._C, "_jit_onnx_log"):
                torch.onnx.export(
                    module,
                    tuple(examples),
                    str(path),
                    input_names=list(dynamic_axes),
                    dynamic_axes=dynamic_axes,
                    opset_version=OPSET,
                    dynamo=False,
                )
        except Exception as error:
            message = f"torch's ONNX exporter failed: {root_cause(error)}"
            raise RunError(message, _AS_A_PROGRAM) from error
        model = ir.external_data.load_to_model(ir.load(path))
    # It drops the inputs that nothing reads.
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    model.graph.inputs.extend(kept.get(name) or ir.Value(name=name) for name in dynamic_axes)
    apply_rules(model, NAN_RULES)  # Those ops are too common in loops to give up this exporter.
    return model


def _through_a_program(
    module: Any,
    examples: Sequence[Any],
    dynamic_axes: Mapping[str, Mapping[int, str]],
    wrong: Sequence[str],
) -> ir.Model:
    from torch._export.converter import TS2EPConverter

    cause = f"torch's exporter for TorchScript gets {listing(wrong)} wrong"
    try:
        with quietly(), dynamic_recurrence():
            program = TS2EPConverter(module, tuple(examples)).convert()
    except Exception as error:
        message = f"{cause}, and the module cannot be traced again: {root_cause(error).rstrip('.')}"
        raise RunError(message, _AS_A_PROGRAM) from error
    inputs = program.graph.find_nodes(op="placeholder")[-len(examples) :]
    fixed = {
        dim: None
        for node, axes in zip(inputs, dynamic_axes.values(), strict=True)
        for axis, dim in axes.items()
        if is_concrete_int(node.meta["val"].shape[axis])
    }
    if fixed:
        message = f"{cause}, and tracing the module again fixes {listing(fixed)}"
        raise RunError(message, f"{_AS_A_PROGRAM}, or give that a size with --input")
    _resize_as_python_does(program.graph_module)
    model: ir.Model = export_program(program).model
    return model


def _resize_as_python_does(module: Any) -> None:
    """TorchScript has overloads that no decomposition reaches, with -1 for an absent factor."""
    for node in module.graph.nodes:
        if match := _UPSAMPLE.fullmatch(str(node.target)):
            x, sizes, *rest = node.args
            corners, factors = rest[: -len(sizes)], rest[-len(sizes) :]
            if len(factors) == len(sizes) and all(isinstance(by, float) for by in factors):
                by_size = factors[0] <= 0
                node.target = getattr(torch.ops.aten, match[1]).vec
                node.args = x, sizes if by_size else None, *corners, None if by_size else factors
    module.recompile()

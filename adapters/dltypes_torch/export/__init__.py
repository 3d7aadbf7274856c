"""torch's ONNX exporter, with our own translation of each op that it gets wrong.

Most are decompositions: the op written in simpler torch ops. The few that need ONNX's own ops are
in `translations.py`. `tests/sweeps` holds every op to torch's own result.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.onnx._internal.exporter import _dispatching

from dltypes.errors import RunError, root_cause
from dltypes_torch.export.decompositions import with_ours
from dltypes_torch.export.optimizing import optimize
from dltypes_torch.export.scalars import restore_python_numbers
from dltypes_torch.export.translations import TRANSLATIONS, grouped_matmul
from dltypes_torch.graphs import all_nodes, shape_env
from dltypes_torch.isolation import quietly
from dltypes_torch.recurrence import dynamic_recurrence

# With every release of torch. It is also the newest that the exporter for TorchScript writes.
OPSET = 20
_NO_FUNCTION = re.compile(r"No ONNX function found for <?(?:OpOverload\(op=')?([\w. -]+)")


def export_program(program: Any) -> Any:
    """An `ONNXProgram`. Raises RunError."""
    # The exporter takes no table of decompositions, and hands its own to this method.
    ours = copy.copy(program)
    ours.run_decompositions = lambda table: _only_tensors_out(
        _without_views(program.run_decompositions(with_ours(table)))
    )
    try:
        with quietly(), dynamic_recurrence(), _only_symbols_have_ranges(program), _ours_first():
            exported = torch.onnx.export(
                ours,
                dynamo=True,
                opset_version=OPSET,
                verbose=False,
                optimize=False,
                custom_translation_table=_translations(),
            )
            restore_python_numbers(exported.model)
            optimize(exported.model)
    except Exception as error:
        raise _refusal(error) from error
    return exported


def _without_views(program: Any) -> Any:
    """The exporter's passes disagree on the strides of an attention's result, and a view fails on
    the wrong ones. Nothing is written in place any more, so a reshape does the same."""
    aten = torch.ops.aten
    for node in all_nodes(program):
        if node.target is aten.view.default and not node.meta["val"].is_complex():
            node.target = aten.reshape.default
    return program


def _only_tensors_out(program: Any) -> Any:
    """A None or a string is no output, and older exporters fail on one."""
    node, specs = program.graph.output_node(), program.graph_signature.output_specs
    pairs = zip(node.args[0], specs, strict=True)
    kept = [(x, spec) for x, spec in pairs if x is not None and not isinstance(x, str)]
    node.args, specs[:] = (tuple(x for x, _ in kept),), [spec for _, spec in kept]
    return program


def _translations() -> dict[Any, Any]:
    """transformers has an op of its own for experts, once it has been imported."""
    experts = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return TRANSLATIONS | ({experts.default: grouped_matmul} if experts else {})


def _ours_first() -> AbstractContextManager[object]:
    """Older releases choose among translations by their parameters' names, and pass ours over."""

    def first(_: Any, translations: Any) -> tuple[Any, str]:
        return translations[0].onnx_function, ""

    return mock.patch.object(_dispatching, "get_matching_overload", first, create=True)


def _refusal(error: BaseException) -> RunError:
    innermost = error
    while innermost.__cause__ is not None and not isinstance(innermost, RunError):
        innermost = innermost.__cause__
    if isinstance(innermost, RunError):
        return RunError(innermost.message, innermost.hint)
    if missing := _NO_FUNCTION.search(cause := root_cause(error)):
        of = " of complex numbers" if "complex-valued" in cause else ""
        hint = "write it in other ops, or compute it outside the model"
        return RunError(f"`{missing[1]}`{of} has no translation to ONNX", hint)
    return RunError(f"torch's ONNX exporter failed: {cause}")


@contextmanager
def _only_symbols_have_ranges(program: Any) -> Iterator[None]:
    """Loading files a derived dim's range (`2*n`) among the symbols', where the exporter trips on
    it. The range follows from that of `n`, so nothing is lost by setting it aside."""
    ranges = env.var_to_range if (env := shape_env(program)) else {}
    derived = {key: ranges.pop(key) for key in list(ranges) if not key.is_Symbol}
    try:
        yield
    finally:
        ranges.update(derived)

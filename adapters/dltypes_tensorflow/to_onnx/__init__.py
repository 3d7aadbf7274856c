"""A TensorFlow function as the source of a conversion, for the TensorFlow and Keras adapters.

tf2onnx converts the plain ops. Calls, variables, control flow and the ops that it gets wrong are
done here, around it: see `region.py`.
"""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, name_anonymous_dims
from dltypes.errors import RunError, UsageError, listing, root_cause
from dltypes.inference.exported_dims import with_inferred_dims
from dltypes.ir.cleanup import clean_up, clear_value_info
from dltypes.ir.guards import guard_windows_and_slices
from dltypes.ir.outline import outline_in_place
from dltypes.ir.untranslatable import as_error
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.protocols.proofs import Translation
from dltypes.system.quiet import without_logging
from dltypes_tensorflow.to_onnx.origins import origins_of
from dltypes_tensorflow.to_onnx.programs import Library, replayed
from dltypes_tensorflow.to_onnx.refusals import for_dtype
from dltypes_tensorflow.to_onnx.region import Region, Shared, typed
from dltypes_tensorflow.to_onnx.translation import translate
from dltypes_tensorflow.to_onnx.values import Opaque, Weight
from dltypes_tensorflow.to_onnx.walk import walk

__all__ = ["FunctionSource", "quietly"]

_IR_VERSION = 10
_WRITES = re.compile(
    r"Assign\w*|Resource(Scatter|Apply|SparseApply|StridedSliceAssign|CountUpTo)\w*"
)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide what the frameworks say of their own internals; their errors are reported anyway."""
    with without_logging(logging.WARNING), warnings.catch_warnings(action="ignore"):
        yield


class FunctionSource(Runnable):
    """A concrete function that takes and returns flat tensors, in the signature's order.

    Only its ONNX graph says what the outputs' dims are, so asking for the signature converts it.
    """

    is_eager = False

    def __init__(self, function: Any, signature: Signature, samples: Feeds | None = None) -> None:
        if not signature.outputs:
            raise RunError("the model returns no tensor", "return what it computes")
        if unranked := [name for name, spec in signature.inputs.items() if spec.rank is None]:
            message = f"the rank of {listing(unranked)} is not known"
            raise UsageError(message, "trace or save the model with a shape for each input")
        self._function, self._samples = function, samples or {}
        self._declared = name_anonymous_dims(signature)
        with quietly():
            self._shared = Shared(Library(function), translate)

    @cached_property
    def _model(self) -> ir.Model:
        with quietly():
            model = _convert(self._shared, self._function, self._declared)
        self._names = [str(value.name) for value in self._shared.sites]
        return model

    @cached_property
    def signature(self) -> Signature:
        model, declared = self._model, self._declared
        limits = (*declared.constraints, *self._shared.limits)
        return with_inferred_dims(model, replace(declared, constraints=limits))

    @property
    def findings(self) -> Sequence[Finding]:
        writes = [n.name for n in self._shared.library.all_nodes() if _WRITES.fullmatch(n.op)]
        message = f"the model updates variables on every call, at {listing(writes)}"
        hint = "call it with training=False, or pass the state in and return the new state"
        return [Finding("lost-state", message, hint, writes[0])] if writes else []

    def samples(self) -> Feeds:
        return self._samples

    def index_limits(self) -> Mapping[str, int]:
        return self._shared.index_limits

    def runtime(self) -> str:
        return "TensorFlow"

    def translation(self) -> Translation:
        model, shared = self._model, self._shared
        sites = dict(zip(self._names, shared.sites.values(), strict=True))
        origins = origins_of(model.graph, sites, shared.origins)
        guard_windows_and_slices(model.graph, origins, "Slice")
        return Translation(
            outline_in_place(model), origins, [*self._declared.outputs], shared.limits
        )

    def load(self) -> None:
        """It is loaded already."""

    def dry_run(self, feeds: Feeds) -> list[Array]:
        if self.findings:  # A live model's variables are the caller's.
            raise UsageError("running it would change its variables")
        return self.run(feeds)

    def run(self, feeds: Feeds) -> list[Array]:
        return self._results(self._function, feeds)

    def tensors(self, feeds: Feeds) -> Feeds:
        sites, library = [*self._shared.sites.values()], self._shared.library
        found = self._results(partial(replayed, self._function, library, sites), feeds)
        arrays = [
            x.transpose(site.order) if site.order else x
            for site, x in zip(sites, found, strict=False)
        ]
        names = [*self._names, *self._declared.outputs]
        return dict(zip(names, [*arrays, *found[len(sites) :]], strict=True))

    def _results(self, function: Callable[..., Any], feeds: Feeds) -> list[Array]:
        pairs = zip(self._declared.inputs, self._function.inputs, strict=False)
        try:
            # A GPU would round float32 operands to TF32.
            with quietly(), tf.device("CPU:0"):
                results = function(*(tf.constant(feeds[name], x.dtype) for name, x in pairs))
                return [np.asarray(x.numpy()) for x in results]
        except Exception as error:
            raise RunError(_cause(error)) from error

    def export_onnx(self) -> ir.Model:
        return self._model


def _cause(error: Exception) -> str:
    """TensorFlow puts the Python stack that traced a node in front of the reason."""
    lines = str(getattr(error, "message", "")).split("[[{{node")[0].strip().splitlines()
    return lines[-1].strip() if lines else root_cause(error)


def _convert(shared: Shared, function: Any, signature: Signature) -> ir.Model:
    region, inputs, arguments = Region(shared), [], []
    for (name, spec), x in zip(signature.inputs.items(), function.inputs, strict=False):
        inputs.append(value := typed(x.dtype, x.shape, name))
        if value.dtype is None:
            raise as_error([for_dtype(x.dtype.name, name)])
        value.shape = ir.Shape([d if isinstance(d, int) else str(d) for d in spec.shape or ()])
        shared.dims[value] = spec.shape
        arguments.append(region.from_onnx(value, x.dtype, x.shape))
        region.origins[arguments[-1].name] = frozenset([name])
    arguments += _captures(region, function)
    results = walk(region, shared.library.main, arguments, calls=())
    named = zip(signature.outputs, results, strict=True)
    if opaque := [name for name, x in named if not tf.is_tensor(x)]:
        raise as_error([*shared.refusals, *(for_dtype("variant", name) for name in opaque)])
    graph = region.finish("main", inputs, results)
    if shared.refusals:
        raise as_error(shared.refusals)
    graph.opset_imports[""] = shared.opset
    for node in ir.traversal.RecursiveGraphIterator(graph):
        graph.opset_imports.setdefault(node.domain, 2 if node.domain == "ai.onnx.ml" else 1)
    model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="dltypes")
    shared.sites = clean_up(model, shared.initializers, shared.sites)
    # tf2onnx's shapes are at times wrong, and its names for dims mean nothing.
    clear_value_info(model)
    return model


def _captures(region: Region, function: Any) -> Sequence[Any]:
    variables = {id(variable.handle): variable for variable in function.variables}
    values: list[Any] = []
    for x in function.captured_inputs:
        if (variable := variables.get(id(x))) is not None:
            name = variable.name.removesuffix(":0")
            values.append(Weight(name, np.asarray(variable.value()), variable.dtype))
        elif x.dtype in Opaque.DTYPES:
            values.append(Opaque(x.dtype))
        else:
            values.append(Weight("constant", np.asarray(x), x.dtype).read(region))
    return values

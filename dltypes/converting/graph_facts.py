"""What inference knows of the values of a graph that is being rewritten."""

from __future__ import annotations

from functools import cache

import onnx_ir as ir

from dltypes.core.signature import Signature, input_domain
from dltypes.formats.onnx.graph import Model, read_graph_model
from dltypes.formats.protobuf import Message
from dltypes.inference.uses import Survey, Use, every
from dltypes.inference.values import Value
from dltypes.ir.dtypes import dtype_of
from dltypes.ir.nodes import nodes_of, values_of
from dltypes.ir.opsets.change import Known
from dltypes.ir.outline import outline_in_place
from dltypes.symbolic.constraint import at_least
from dltypes.symbolic.dim import Dim
from dltypes.symbolic.givens import Givens


def light_form(model: ir.Model) -> Model:
    return read_graph_model(Message(outline_in_place(model)), None)


class GraphFacts:
    """Facts go by a value's name, and the graph is inferred again when a new name is asked for."""

    def __init__(self, model: ir.Model, signature: Signature) -> None:
        self._model, self._signature = model, signature
        self._known: dict[str, Known] = {}
        domain, symbols = Givens(input_domain(signature, with_assumed=False)), {*signature.symbols}

        @cache
        def is_positive(dim: Dim) -> bool:
            if isinstance(dim, int):
                return dim > 0
            return dim.symbols <= symbols and domain.prove(at_least(dim, 1)).status == "proved"

        self._is_positive = is_positive

    def __call__(self, value: ir.Value) -> Known:
        if value.name not in self._known:
            self.uses()
        return self._known.get(str(value.name), Known())

    def uses(self) -> dict[ir.Node, Use]:
        """Every node that inference reaches, for the graph as it is now."""
        main = Survey(light_form(self._model), self._signature).uses
        outermost, values = set(main), values_of(self._model.graph)
        self._known |= {name: _stated(v) for name, v in values.items() if name not in self._known}
        by_output = {}
        # What the main graph knows of a value comes last, since that holds in a subgraph too.
        for use in sorted(every(main), key=outermost.__contains__):
            names, inferred = (*use.stored.inputs, *use.stored.outputs), (*use.inputs, *use.outputs)
            for name, value in zip(names, inferred, strict=False):
                if value and name in values:
                    self._known[name] = self._merged(values[name], value, use in outermost)
            by_output[tuple(use.stored.outputs)] = use
        nodes = {tuple(v.name or "" for v in n.outputs): n for n in nodes_of(self._model.graph)}
        return {nodes[names]: use for names, use in by_output.items() if names in nodes}

    def _merged(self, value: ir.Value, inferred: Value, is_outermost: bool) -> Known:
        """In a loop, inference leaves the sizes and elements of its last round, so only the dtype
        and the rank count there."""
        stated, dims = _stated(value), inferred.dims
        is_sequence = inferred.length is not None
        found = stated._replace(dtype=inferred.dtype or stated.dtype, is_sequence=is_sequence)
        if dims is None:
            return found
        if not is_outermost:
            return found._replace(dims=found.dims or (None,) * len(dims))
        items = inferred.items
        return found._replace(
            dims=tuple(dim if isinstance(dim, int) else None for dim in dims),
            integers=items if items is not None and all(type(x) is int for x in items) else None,
            is_never_empty=all(map(self._is_positive, dims)),
        )


def _stated(value: ir.Value) -> Known:
    """An exporter's note of a size may be of the example that it traced, so only ranks count."""
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        typed = ir.Value(type=ir.TensorType(tensor.dtype))
        return Known(dtype_of(typed), tuple(tensor.shape.numpy()), is_never_empty=tensor.size > 0)
    return Known(dtype_of(value), None if value.shape is None else (None,) * len(value.shape))

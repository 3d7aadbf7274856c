"""Run a graph on the target's primitives. A framework's tracer sees only its own ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dltypes.errors import DLTypesError, RunError, root_cause
from dltypes.lowering import functions
from dltypes.lowering.fusion import Fusion
from dltypes.lowering.graph import Graph, Node
from dltypes.lowering.primitives import Unsupported, target
from dltypes.lowering.ranges import NeedsAllBits
from dltypes.lowering.rules import RULES
from dltypes.lowering.subbyte import carrier
from dltypes.lowering.tensor import Tensor, constant, of_native

# A value is a Tensor, a list of them for a sequence, or None for one that is absent.
Scope = dict[str, Any]
_MAX_DEPTH = 64

OWN_LOWERING = "lower it with `dltypes.register_lowering` (not for TVM)"


class NodeError(RunError):
    def __init__(self, message: str, hint: str = "", node: str = "") -> None:
        super().__init__(message, hint)
        self.node = node


class Subgraph:
    """A graph attribute, with the values that it takes from outside."""

    def __init__(self, graph: Graph, scope: Mapping[str, Any], runner: Runner) -> None:
        self.graph = graph
        self.captured = [scope[name] for name in graph.free]
        self._runner = runner

    def __call__(self, inputs: Sequence[Any], captured: Sequence[Any] | None = None) -> list[Any]:
        outer = zip(self.graph.free, self.captured if captured is None else captured, strict=True)
        return self._runner.run(self.graph, inputs, dict(outer))


class Runner:
    def __init__(self, custom: Mapping[tuple[str, str], Callable[..., Any]]) -> None:
        self._custom = custom
        self._depth = 0

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        scope: Scope,
        observe: Callable[[str, Any], None] | None = None,
    ) -> list[Any]:
        scope |= {name: constant(array) for name, array in graph.constants.items()}
        scope |= dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, inputs, strict=False))
        for node, finished in zip(graph.nodes, graph.last_uses, strict=True):
            for name, value in zip(node.outputs, self._checked(node, scope), strict=False):
                if name:
                    scope[name] = value
                    if observe:
                        observe(name, value)
            for name in finished:
                scope.pop(name, None)
        return [scope[name] if name else None for name in graph.outputs]

    def _checked(self, node: Node, scope: Scope) -> Sequence[Any]:
        self._depth += 1
        try:
            if self._depth > _MAX_DEPTH:
                raise Unsupported(f"functions and subgraphs are nested over {_MAX_DEPTH} deep")
            return self._lower(node, scope)
        except NeedsAllBits:
            raise
        except NodeError as error:
            if node.graphs or isinstance(node, Fusion):
                raise
            cause = f"in its definition, {error.message}"
        except Unsupported as error:
            cause = str(error)
        except DLTypesError as error:
            cause = error.message
        except Exception as error:
            cause = f"{type(error).__name__}: {root_cause(error)}"
        finally:
            self._depth -= 1
        hint = f"replace the node, or {OWN_LOWERING}"
        raise NodeError(f"{node.title} at `{node.name}`: {cause}", hint, node.name)

    def _lower(self, node: Node, scope: Scope) -> Sequence[Any]:
        values = [scope[name] if name else None for name in node.inputs]
        if isinstance(node, Fusion):
            result = node.by_kernel(values)
            return [result] if result else self.run(node.body, values, {})
        if custom := self._custom.get((node.domain, node.op)):
            return _call_custom(custom, node, values)
        if body := functions.local_body(node):
            return self.run(body, values, {})
        if found := RULES.get(node.title):
            if gap := found.gap(node):
                raise Unsupported(f"there is no lowering for {gap}")
            graphs = {k: v for k, v in node.attributes.items() if isinstance(v, Graph)}
            bodies = {name: Subgraph(graph, scope, self) for name, graph in graphs.items()}
            result = found.lower(node, *values, **bodies)
            return result if isinstance(result, tuple) else (result,)
        if not functions.has_standard_body(node):
            raise Unsupported("dltypes has no lowering for it")
        body = functions.standard_body(node, values)
        return self.run(body, values, {name: scope[name] for name in body.free})


def _call_custom(function: Callable[..., Any], node: Node, values: list[Any]) -> list[Tensor]:
    """A user's function works on the target's own tensors."""
    primitives = target.get()
    results = function(*(None if x is None else x.native for x in values), **node.attributes)
    # Where the target narrows a dtype, a result of an input's dtype stands for the same one.
    stated = {primitives.dtype(x.native): carrier(x.dtype) for x in values if x is not None}
    return [
        of_native(result, stated.get(primitives.dtype(result), primitives.dtype(result)))
        for result in (results if isinstance(results, tuple | list) else [results])
    ]

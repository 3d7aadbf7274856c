"""Prove from a graph that its ops keep the rows along one dim apart.

Every tensor that the dim reaches must hold its rows along one axis. An op with no rule here, or one
that works across that axis, ends the proof. That shows no leak: runs then decide.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from dltypes.behaviour.row_rules import RULES, Rows, Step
from dltypes.core.spec import TensorSpec
from dltypes.formats.onnx.graph import Model, Node, names_read
from dltypes.inference.proof import Proof
from dltypes.symbolic.dim import Dim, Expr, substitute, symbol, symbols_of

# op: the places of the operands that only say what shape its result has
_SHAPE_OPERANDS = {"Reshape": (1,), "Expand": (1,), "ConstantOfShape": (0,), "Resize": (3,)}


class _Lost(Exception):
    pass


def keeps_apart(
    model: Model, proof: Proof, dims: Collection[str], outputs: Collection[str], is_causal: bool
) -> bool:
    """`dims` are the model's names for the one dim. With `is_causal`, earlier rows may count."""
    if len(proof.analysis.cases) != 1:
        return False
    try:
        walk = _Walk(model, proof, dims, is_causal)
        for node in model.graph.nodes:
            walk.visit(node)
    except _Lost:
        return False
    reached = [name for name in outputs if name in walk.rows or name in walk.sized]
    return bool(reached) and all(name in walk.rows for name in reached)


class _Walk:
    """A tensor that is in neither `rows` nor `sized` is the same whatever the dim holds."""

    def __init__(self, model: Model, proof: Proof, dims: Collection[str], is_causal: bool) -> None:
        (case,), signature = proof.analysis.cases, proof.signature
        self._name, self._is_causal, self._opset = min(dims), is_causal, model.opsets.get("", 1)
        self._renames = dict.fromkeys(dims, symbol(self._name))
        self._symbols = set(signature.symbols)
        self._specs: dict[str, TensorSpec] = {**case.tensors, **signature.inputs}
        self._weights = {w.name: w for w in model.graph.weights if w.name not in signature.inputs}
        self._elements: Mapping[str, tuple[object, ...]] = case.elements
        self.rows: dict[str, Rows] = {}
        # Those that follow from the dim's size, and from no row.
        self.sized: set[str] = set()
        for name, spec in signature.inputs.items():
            if self._renames.keys() & set(spec.symbols):
                self.rows[name] = rows = Rows(self._axis_of(self._shape(name)))
                self._require(self._shape(name)[rows.axis] == symbol(self._name))

    def visit(self, node: Node) -> None:
        read = [name for name in names_read(node) if name in self.rows or name in self.sized]
        results = [name for name in node.outputs if name]
        if not read:
            return
        is_standard = not node.domain and len(names_read(node)) == len(node.inputs)
        self._require(is_standard or node.op == "MatMulNBits")
        if node.op in ("Expand", "ConstantOfShape") and set(read) <= self.sized:
            self._require(node.op != "Expand" or node.inputs[0] not in self.sized)
            if any(self._name in symbols_of(dim) for dim in self._shape(results[0])):
                # Every row of it is the same.
                self.rows[results[0]] = Rows(self._axis_of(self._shape(results[0])))
        elif node.op in ("Shape", "Size") or set(read) <= self.sized:
            self.sized.update(name for name in results if not self._is_fixed(name))
        else:
            self._follow(node)

    def _follow(self, node: Node) -> None:
        places = _SHAPE_OPERANDS.get(node.op, ())
        names = ["" if place in places else name for place, name in enumerate(node.inputs)]
        self._require(node.op in RULES and self.sized.isdisjoint(names))
        step = Step(
            node,
            self._opset,
            symbol(self._name),
            [self._shape(name) if name else () for name in names],
            [self.rows.get(name) for name in names],
            [self._integers(name) for name in names],
            self._shape(next(filter(None, node.outputs))),
            self._is_causal,
        )
        found = RULES[node.op](step)
        for place, name in enumerate(node.outputs):
            if name:
                rows = found[place] if isinstance(found, list) else found
                if rows is None or self._axis_of(self._shape(name)) != rows.axis:
                    raise _Lost
                self.rows[name] = rows

    def _shape(self, name: str) -> tuple[Dim, ...]:
        if name in self._weights:
            return self._weights[name].dims
        spec = self._specs.get(name)
        shape = None if spec is None or spec.sequence else spec.shape
        dims = [dim for dim in shape or () if self._is_known(dim) and isinstance(dim, int | Expr)]
        self._require(shape is not None and len(dims) == len(shape))
        return tuple(substitute(dim, self._renames) for dim in dims)

    def _is_known(self, item: object) -> bool:
        """Any other symbol stands for a size that values decide, or that inference lost."""
        return isinstance(item, int | Expr) and symbols_of(item) <= self._symbols

    def _is_fixed(self, name: str) -> bool:
        items = self._elements.get(name, (None,))
        return all(
            self._is_known(x) and self._renames.keys().isdisjoint(symbols_of(x)) for x in items
        )

    def _integers(self, name: str) -> tuple[int, ...] | None:
        items = self._weights[name].values if name in self._weights else self._elements.get(name)
        found = tuple(item for item in items or () if isinstance(item, int))
        return found if items is not None and len(found) == len(items) else None

    def _axis_of(self, shape: tuple[Dim, ...]) -> int:
        axes = [axis for axis, dim in enumerate(shape) if self._name in symbols_of(dim)]
        self._require(len(axes) == 1)
        return axes[0]

    @staticmethod
    def _require(holds: bool) -> None:
        if not holds:
            raise _Lost

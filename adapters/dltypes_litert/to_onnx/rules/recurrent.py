"""The fused recurrent ops. Their state is a tensor of the graph, which starts at zero."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from dltypes.ir.dtypes import FLOAT32, data_type
from dltypes_litert.to_onnx.builder import ints
from dltypes_litert.to_onnx.op import Op, rule
from dltypes_litert.to_onnx.weights import Unsupported

# Takes one step's input and the state. Returns the new state, whose first part is the output.
Cell = Callable[..., list[ir.Value]]

_INPUT, _FORGET, _CANDIDATE, _OUTPUT = range(4)
# Where each group of an LSTM's weights starts, from the first.
_RECURRENT, _PEEPHOLES, _BIASES, _PROJECTION = 4, 8, 11, 15
_NORMS, _NORM_EPSILON = 20, 1e-8


def _lstm_cell(op: Op, first: int, has_norms: bool = True) -> Cell:
    if op.stored.options.get("is_diagonal") or op.stored.options.get("kernel_type"):
        raise Unsupported("it has diagonal weights, or the basic kernel")
    new = op.new

    def product(x: ir.Value, index: int) -> ir.Value:
        return new("MatMul", x, op.transposed(first + index, [1, 0]))

    def clipped(x: ir.Value, limit: float) -> ir.Value:
        return op.clipped(x, -limit, limit) if limit > 0 else x

    def cell(x: ir.Value, hidden: ir.Value, memory: ir.Value) -> list[ir.Value]:
        def gate(number: int, seen: ir.Value) -> ir.Value:
            total = new("Add", product(x, number), product(hidden, _RECURRENT + number))
            peephole = first + _PEEPHOLES + min(number, 2)
            if number != _CANDIDATE and op.has(peephole):
                total = new("Add", total, new("Mul", seen, op.x(peephole)))
            if has_norms and op.has(_NORMS + number):
                total = new(
                    "LayerNormalization", total, op.x(_NORMS + number), epsilon=_NORM_EPSILON
                )
            total = op.biased(total, first + _BIASES + number)
            return op.activated(total) if number == _CANDIDATE else new("Sigmoid", total)

        forget = gate(_FORGET, memory)
        admit = gate(_INPUT, memory) if op.has(first) else new("Sub", op.number(1), forget)
        kept = new("Add", new("Mul", forget, memory), new("Mul", admit, gate(_CANDIDATE, memory)))
        kept = clipped(kept, op["cell_clip"])
        result = new("Mul", gate(_OUTPUT, kept), op.activated(kept))
        if op.has(first + _PROJECTION):
            result = op.biased(product(result, _PROJECTION), first + _PROJECTION + 1)
            result = clipped(result, op["proj_clip"])
        return [result, kept]

    return cell


def _rnn_cell(op: Op) -> Cell:
    def cell(*operands: ir.Value) -> list[ir.Value]:
        terms = (op.new("MatMul", x, op.transposed(i, [1, 0])) for i, x in enumerate(operands, 1))
        return [op.activated(op.biased(op.new("Add", *terms), 3))]

    return cell


def _state(op: Op, indices: Sequence[int], rows: ir.Value) -> list[ir.Value]:
    """Each has the size that the file gives it, whatever the batch is."""
    new, found = op.new, []
    for index in indices:
        state = new("Reshape", op.x(index), ints(-1, op.tensor(index).sizes[-1]))
        new.require_equal(new.dim(state, 0), rows, "its state has a fixed batch")
        found.append(state)
    return found


def _scan(op: Op, cell: Cell, indices: Sequence[int], is_backward: bool = False) -> ir.Value:
    new, x, axis = op.new, op.x(), 0 if op["time_major"] else 1
    state = _state(op, indices, new.dim(x, 1 - axis))
    op.scope.shared.recurrent.append(op.stored.name)
    *carried, step = (new.result("step") for _ in range(len(state) + 1))
    with new.inside(ir.Graph([*carried, step], [], nodes=[], name=f"{step.name}s")) as body:
        results = cell(step, *carried)
        body.outputs.extend([*results, new("Identity", results[0])])
    for value in (*body.inputs, *body.outputs):
        value.dtype = data_type(FLOAT32)
    settings = {"axes": [axis], "directions": [int(is_backward)]}
    sides = {f"scan_{side}_{k}": v for side in ("input", "output") for k, v in settings.items()}
    return new.several("Scan", len(state) + 1, *state, x, body=body, num_scan_inputs=1, **sides)[-1]


@rule("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op: Op) -> ir.Value:
    return _scan(op, _lstm_cell(op, 1), (18, 19))


@rule("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(op: Op) -> list[ir.Value]:
    if op.has(39):
        raise Unsupported("it has an auxiliary input")
    forward = _scan(op, _lstm_cell(op, 1, has_norms=False), (35, 36))
    backward = _scan(op, _lstm_cell(op, 18, has_norms=False), (37, 38), is_backward=True)
    both = [forward, backward]
    return [op.new("Concat", *both, axis=-1)] if op["merge_outputs"] else both


@rule("UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(op: Op) -> ir.Value:
    return _scan(op, _rnn_cell(op), (4,))


@rule("LSTM RNN")
def one_step(op: Op) -> ir.Value:
    cell, indices = (_rnn_cell(op), (4,)) if op.op == "RNN" else (_lstm_cell(op, 1), (18, 19))
    op.scope.shared.stateful.append(op.stored.name)
    x = op.x()
    return cell(x, *_state(op, indices, op.new.dim(x, 0)))[0]


@rule("SVDF")
def svdf(op: Op) -> ir.Value:
    """Each filter weighs its own last results, and each unit sums `rank` filters."""
    new, x, (filters, memory) = op.new, op.x(), op.tensor(2).sizes
    op.scope.shared.stateful.append(op.stored.name)
    (state,) = _state(op, (4,), new.dim(x, 0))
    past = new("Slice", new("Reshape", state, ints(0, filters, memory)), *map(ints, (1, memory, 2)))
    latest = new("Unsqueeze", new("MatMul", x, op.transposed(1, [1, 0])), ints(-1))
    weighed = new("Mul", new("Concat", past, latest, axis=2), op.x(2))
    units = new("Reshape", weighed, ints(0, filters // op["rank"], -1))
    return op.activated(op.biased(new("ReduceSum", units, ints(-1), keepdims=0), 3))

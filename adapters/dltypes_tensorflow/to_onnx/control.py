"""If and While. A While that counts becomes a Loop with a trip count, which JAX and torch need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import tensorflow as tf

from dltypes_tensorflow.to_onnx.flat import ancestors
from dltypes_tensorflow.to_onnx.lists import Filled, Growing, Reserved, with_item, zeros_for
from dltypes_tensorflow.to_onnx.programs import shapes_of
from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import Region, known, typed
from dltypes_tensorflow.to_onnx.values import Call, Opaque

_SCALAR = tf.TensorShape([])


def _captured(inner: Region, outer: Region, value: Any) -> Any:
    if isinstance(value, Filled):
        return Filled(inner.capture(value.items, outer))
    if isinstance(value, Reserved):
        return Reserved(inner.capture(value.length, outer))
    return value if isinstance(value, Opaque) else inner.capture(value, outer)


def _tensor(value: Any) -> tf.Tensor:
    if isinstance(value, Opaque) and not isinstance(value, Filled):
        raise Unsupported("it passes on a resource, or a list that is not filled")
    return value.items if isinstance(value, Filled) else value


def _like(value: Any, x: tf.Tensor) -> Any:
    return Filled(x) if isinstance(value, Filled) else x


def _if(call: Call, condition: tf.Tensor, *arguments: Any) -> Sequence[Any]:
    if condition.shape.rank not in (0, None):
        raise Unsupported("its condition is not a scalar")
    if (flag := known(condition)) is not None:
        return call.run("then_branch" if flag else "else_branch", call.region, arguments)
    graphs, results = {}, []
    for key in ("then_branch", "else_branch"):
        inner = Region(call.region.shared)
        results.append(call.run(key, inner, [_captured(inner, call.region, x) for x in arguments]))
        graphs[key] = inner.finish(key, [], [*map(_tensor, results[-1])])
    specs = [
        tf.TensorSpec(a.shape.most_specific_compatible_shape(b.shape), a.dtype)
        for a, b in zip(*(map(_tensor, each) for each in results), strict=True)
    ]
    made = call.region.add("If", tf.cast(condition, tf.bool), like=specs, name=call.name, **graphs)
    return [*map(_like, results[0], made)]


class _While:
    def __init__(self, call: Call, start: Sequence[Any]) -> None:
        self.call, self.start, self.outer = call, start, call.region
        self.inner = Region(self.outer.shared)
        program, shapes = call.function("body"), shapes_of(call.node, "output_shapes")
        self.inputs = [typed(tf.int64, _SCALAR), typed(tf.bool, _SCALAR)]
        # The spec of each value that changes from step to step, by its place in the state.
        self.carried: dict[int, Any] = {}
        self.before: list[Any] = []
        for place, value in enumerate(start):
            if program.passes_on(place) or value.dtype == tf.resource:
                self.before.append(_captured(self.inner, self.outer, value))
            elif isinstance(value, Reserved):
                self.before.append(Growing(place))
            else:
                x = _tensor(value)
                shape = shapes[place] if shapes and x is value else x.shape
                self.carried[place] = tf.TensorSpec(shape, x.dtype)
                self.inputs.append(typed(x.dtype, shape))
                self.before.append(
                    _like(value, self.inner.from_onnx(self.inputs[-1], x.dtype, shape))
                )
        self.after = call.run("body", self.inner, self.before)

    def results(self) -> list[Any]:
        count, first = self._trip_count(), None
        going = self.inner.from_onnx(self.inputs[1], tf.bool, [])
        if count is None:
            (first,) = self.call.run("cond", self.outer, self.start)
            (going,) = self.call.run("cond", self.inner, self.after)
        written = {x.place: self._written(x.place) for x in self.before if isinstance(x, Growing)}
        rows = [item for _, item in written.values()]
        state = [_tensor(self.after[place]) for place in self.carried]
        body = self.inner.finish("body", self.inputs, [going, *state, *rows])
        steps = None if count is None else tf.get_static_value(count)
        stacked = [tf.TensorSpec(tf.TensorShape([steps]) + x.shape, x.dtype) for x in rows]
        bounds = [None, first] if count is None else [tf.cast(count, tf.int64), tf.constant(True)]
        inputs = [*bounds, *(_tensor(self.start[place]) for place in self.carried)]
        specs = [*self.carried.values(), *stacked]
        made = self.outer.add("Loop", *inputs, like=specs, name=self.call.name, body=body)
        final = list(self.start)
        for place, x in zip([*self.carried, *written], made, strict=True):
            if place in written:
                final[place] = Filled(self._placed(place, written[place][0], x, count))
            else:
                final[place] = _like(self.start[place], x)
        return final

    def _stride(self, place: int) -> int | None:
        """Return by how much an integer grows in each step."""
        old, new = self.before[place], self.after[place]
        if tf.is_tensor(new) and new.dtype.is_integer and new.op.type in ("Add", "AddV2"):
            for x, other in (new.op.inputs, new.op.inputs[::-1]):
                if x is old and (stride := known(other)) is not None and not stride.ndim:
                    return int(stride)
        return None

    def _trip_count(self) -> tf.Tensor | None:
        """Count the steps, if the condition keeps counters below limits that stay as they are."""
        probes, places = list(self.start), {}
        for place, spec in self.carried.items():
            x = self.outer.from_onnx(
                self.outer.to_onnx(_tensor(probes[place])), spec.dtype, spec.shape
            )
            probes[place], places[x.name] = _like(probes[place], x), place
        holes = len(self.outer.builder.pending)
        waiting, counts = self.call.run("cond", self.outer, probes), []
        while waiting:
            op = waiting.pop().op
            if op.type == "LogicalAnd":
                waiting += op.inputs
                continue
            if op.type not in ("Less", "LessEqual") or len(self.outer.builder.pending) > holes:
                return None
            counter, limit = places.get(op.inputs[0].name), op.inputs[1]
            is_fixed = places.keys().isdisjoint(f"{name}:0" for name in ancestors([limit]))
            if counter is None or limit.shape.rank != 0 or not is_fixed:
                return None
            if (stride := self._stride(counter) or 0) < 1:
                return None
            counts.append(_steps(self.start[counter], limit, stride, op.type == "LessEqual"))
        distinct = {x.name if known(x) is None else str(known(x)): x for x in counts}
        dtype = tf.int32 if all(x.dtype == tf.int32 for x in counts) else tf.int64
        return reduce(tf.minimum, [tf.cast(x, dtype) for x in distinct.values()])

    def _written(self, place: int) -> tuple[int | None, Any]:
        """Return the constant index that each step writes (None for its number), and the item."""
        after = self.after[place]
        if isinstance(after, Growing) and after.place == place and after.written:
            index, item = after.written
            if (fixed := known(index)) is not None:
                return int(fixed), item
            for counter in self.carried:
                is_counter = self.before[counter] is index and self._stride(counter) == 1
                if is_counter and known(self.start[counter]) == 0:
                    return None, item
        raise Unsupported("step i must write item i of each TensorArray that it fills")

    def _placed(
        self, place: int, index: int | None, rows: tf.Tensor, count: tf.Tensor | None
    ) -> tf.Tensor:
        length = self.start[place].length
        if index is not None:
            if known(length) == 1:
                return rows[-1:]
            return with_item(zeros_for(length, rows[-1]), index, rows[-1])
        number = None if count is None else known(count)
        if count is length or (number is not None and number == known(length)):
            return rows
        rest = tf.concat([[length - tf.shape(rows)[0]], tf.shape(rows)[1:]], 0)
        return tf.concat([rows, tf.zeros(rest, rows.dtype)], 0)


def _steps(first: tf.Tensor, limit: tf.Tensor, stride: int, is_inclusive: bool) -> tf.Tensor:
    if known(first) == 0 and stride == 1 and not is_inclusive:
        return limit
    return tf.maximum(limit - first + (stride if is_inclusive else stride - 1), 0) // stride


RULES: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(["If", "StatelessIf"], _if),
    **dict.fromkeys(["While", "StatelessWhile"], lambda call, *x: _While(call, x).results()),
}

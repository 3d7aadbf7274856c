"""What flows along a TensorFlow edge, besides tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from dltypes.ir.builder import store
from dltypes.protocols import Array
from dltypes_tensorflow.to_onnx.programs import Program
from dltypes_tensorflow.to_onnx.region import Region


class Opaque:
    """A resource or a variant that ONNX has no form for."""

    DTYPES = (tf.resource, tf.variant)
    dtype = tf.variant

    def __init__(self, dtype: tf.DType) -> None:
        self.dtype = dtype


class Weight(Opaque):
    """A variable or a captured constant. tf2onnx never sees a float one, so it copies none."""

    def __init__(self, name: str, array: Array, dtype: tf.DType) -> None:
        super().__init__(tf.resource)
        self._name, self._array, self._dtype = name, array, dtype
        self._value: ir.Value | None = None

    def read(self, region: Region) -> tf.Tensor:
        if not self._dtype.is_floating:
            with region.graph.as_default():
                return tf.constant(self._array, self._dtype)
        if self._value is None:
            self._value = store(ir.Value(name=self._name), np.asarray(self._array, order="C"))
            region.shared.initializers.append(self._value)
        return region.from_onnx(self._value, self._dtype, self._array.shape)


@dataclass(frozen=True)
class Call:
    """A node that is being copied, with its full name."""

    region: Region
    node: Any
    name: str
    walk: Callable[[Region, Program, Sequence[Any], str], list[Any]]
    # As in a `Site`. Inside control flow, it has none.
    path: tuple[str, ...] | None = None

    def function(self, key: str) -> Program:
        return self.region.shared.library[self.node.attr[key].func.name]

    def run(self, key: str, region: Region, arguments: Sequence[Any]) -> list[Any]:
        return self.walk(region, self.function(key), arguments, f"{self.name}/")

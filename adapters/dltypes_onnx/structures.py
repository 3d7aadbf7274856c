"""ONNX Runtime's sparse tensors, whose parts can be read only on the CPU."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from onnxruntime import OrtDevice, OrtValue, SparseTensor

from dltypes.core.dtype import DTYPES
from dltypes.core.dtype_names import ONNX_CODES, from_array_dtype
from dltypes.errors import ExchangeError
from dltypes.protocols import Array
from dltypes.protocols.tensors import Parts
from dltypes_onnx import exchange

INDEX_DTYPES = dict.fromkeys(("coo", "csr"), DTYPES["int64"])


def split(x: Any) -> Parts:
    tensor = x.as_sparse_tensor() if isinstance(x, OrtValue) else x
    name = tensor.format().name
    if tensor.device_name() != "cpu" or name not in ("ORT_SPARSE_COO", "ORT_SPARSE_CSRC"):
        raise ExchangeError("ONNX Runtime shows only COO and CSR tensors on the CPU")
    if (held := tensor.data_type()) in ("sparse_tensor(float16)", "sparse_tensor(bool)"):
        raise ExchangeError(
            f"ONNX Runtime cannot show the values of a {held}", "make it with float32 values"
        )
    shape, values = tuple(tensor.dense_shape()), tensor.values()
    if name == "ORT_SPARSE_CSRC":
        view = tensor.as_csrc_view()
        starts = view.outer() if values.size else np.zeros(shape[0] + 1, np.int64)
        kind, indices = "csr", [starts, view.inner()]
    else:
        flat = tensor.as_coo_view().indices()
        try:
            flat = np.ravel_multi_index(tuple(flat.T), shape) if flat.ndim == 2 else flat
            unique, order = np.unique(flat, return_index=True)
            kind, indices = "coo", [np.stack(np.unravel_index(unique, shape), axis=1)]
        except ValueError:
            raise ExchangeError("the sparse tensor has an index outside its shape") from None
        if unique.size < flat.size:
            raise ExchangeError(
                "the sparse tensor has an index twice", "sum or drop the duplicates"
            )
        values = values[order]
    rebuild = partial(build if x is tensor else _build_value, kind, shape)
    return Parts(kind, shape, _value(values), tuple(map(_value, indices)), rebuild)


def build(kind: str, shape: tuple[int, ...], values: Any, *indices: Any) -> Any:
    dtype = ONNX_CODES[values.element_type()]
    if values.device_name() != "cpu":
        raise ExchangeError("ONNX Runtime makes sparse tensors on the CPU", 'pass device="cpu"')
    data, *places = (
        exchange.to_host(part, ONNX_CODES[part.element_type()])[0] for part in (values, *indices)
    )
    if dtype.name == "string":
        raise ExchangeError("ONNX Runtime makes no sparse tensor of strings", "make it dense")
    if data.dtype.isbuiltin == 2:  # A type of ml_dtypes.
        raise ExchangeError(f"ONNX Runtime makes no sparse tensor of {dtype}", "use float32")
    sizes, host = np.array(shape, np.int64), OrtDevice.make("cpu", 0)
    if kind == "csr":
        starts, columns = places
        return SparseTensor.sparse_csr_from_numpy(
            sizes, data, columns, starts if data.size else starts[:0], host
        )
    # It takes coordinates for a matrix alone, and flat indices for any rank.
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
    where = places[0] if len(shape) == 2 else places[0] @ strides
    return SparseTensor.sparse_coo_from_numpy(sizes, data, where, host)


def _build_value(kind: str, shape: tuple[int, ...], *parts: Any) -> Any:
    return OrtValue.ort_value_from_sparse_tensor(build(kind, shape, *parts))


def _value(array: Array) -> Any:
    dtype = DTYPES["string"] if array.dtype.hasobject else from_array_dtype(array.dtype)
    return exchange.from_host(np.array(array, order="C"), dtype, None)


def how_to_densify(x: Any) -> str:
    return "convert it to torch and call `to_dense()`"

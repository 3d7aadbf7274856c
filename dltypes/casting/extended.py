"""Casts of NumPy's long double, which is too wide for `bitwise` and exists nowhere else."""

from __future__ import annotations

import numpy as np

from dltypes.casting.buffers import numpy_dtype
from dltypes.casting.rules import FLOAT64, Casting, scalar_of
from dltypes.casting.survey import unravel
from dltypes.casting.tensors import explain
from dltypes.core.dtype import DType
from dltypes.errors import CastError
from dltypes.protocols import Array


def cast(array: Array, source: DType, target: DType, casting: Casting) -> Array:
    array = np.asarray(array)
    if target.holds(source):
        if source.kind == "complex":
            array = array if (source.bits or 0) > 32 else array.astype(np.complex64)
        elif array.itemsize < 4:
            array = array.astype(np.float32)
        return array.astype(target.to("numpy"))
    if scalar_of(target) is not FLOAT64 or target.kind != source.kind:
        raise CastError(
            f"there is no checked cast from {source} to {target}",
            'go through float64 or complex128, or pass casting="native"',
        )
    parts = np.ascontiguousarray(array, source.to("numpy")).reshape(-1, 1).view(np.longdouble)
    with np.errstate(all="ignore"):
        result = parts.astype(np.float64)
    overflowed = np.isinf(result) & ~np.isinf(parts)
    refused = (result != parts) & ~np.isnan(parts) if casting == "exact" else overflowed
    if casting != "saturate" and (rows := refused.any(axis=1)).any():
        index = unravel(int(rows.argmax()), array.shape)
        only_rounds = not overflowed[rows.argmax()].any()
        raise explain(array[index], index, target, int(rows.sum()), only_rounds)
    result[overflowed] = np.copysign(np.finfo(np.float64).max, result[overflowed])
    result[np.isnan(result)] = np.nan
    return result.view(numpy_dtype(target)).reshape(array.shape)

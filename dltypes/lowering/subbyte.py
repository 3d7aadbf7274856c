"""The dtypes under 8 bits. Few kernels take them, so inside a model each is held in a wider one."""

from __future__ import annotations

from dltypes.core.dtype import DTYPES, DType

CARRIERS = {DTYPES[name]: DTYPES["int8"] for name in ("int2", "uint2", "int4", "uint4")}
CARRIERS[DTYPES["float4_e2m1fn"]] = DTYPES["float16"]


def carrier(dtype: DType) -> DType:
    return CARRIERS.get(dtype, dtype)

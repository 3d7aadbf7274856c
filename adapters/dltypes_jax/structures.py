from __future__ import annotations

from typing import Any

import jax
from jax.experimental import sparse

from dltypes.core.device import Device
from dltypes.core.dtype import DTYPES
from dltypes.errors import ExchangeError
from dltypes.protocols.tensors import Parts
from dltypes_jax import exchange, kernels

INDEX_DTYPES = dict.fromkeys(("coo", "csr"), DTYPES["int32"])


def split(x: Any) -> Parts:
    if isinstance(x, jax.Array):  # JAX's operations work on a sharded array as it is.
        return Parts("sharded", x.shape, x, (), lambda values: values)
    with kernels.computing_on(x.data):
        is_readable = all(map(kernels.is_readable, jax.tree.leaves(x)))
        if is_readable:
            x = _canonical(x)
    (values, *indices), tree = jax.tree.flatten(x)

    def rebuild(*leaves: Any) -> Any:
        return jax.tree.unflatten(tree, leaves)

    name = type(x).__name__
    if name not in ("BCOO", "BCSR") or x.n_batch or x.n_dense:
        return Parts(f"batched or block {name}", x.shape, values, tuple(indices), rebuild)
    if name == "BCOO":
        return Parts("coo", x.shape, values, (x.indices,), rebuild)
    return Parts(
        "csr", x.shape, values, (x.indptr, x.indices), lambda v, rows, at: rebuild(v, at, rows)
    )


def _canonical(x: Any) -> Any:
    """Sorted, with duplicates summed, and without the padding that lies out of bounds."""
    if isinstance(x, sparse.BCSR) and not (x.n_batch or x.n_dense):
        entries = x.to_bcoo()
        tidy = _canonical(entries)
        return x if tidy is entries else sparse.BCSR.from_bcoo(tidy)
    if not isinstance(x, sparse.BCOO) or x.n_batch or not x.nse or not x.n_sparse:
        return x
    sizes = jax.numpy.array([x.shape[: x.n_sparse]], x.indices.dtype)
    steps = x.indices[1:].astype(int) - x.indices[:-1].astype(int)
    leading = jax.numpy.take_along_axis(steps, (steps != 0).argmax(axis=1)[:, None], axis=1)
    if (leading > 0).all() and ((x.indices >= 0) & (x.indices < sizes)).all():
        return x
    wrapped = jax.numpy.where(x.indices < 0, x.indices + sizes, x.indices)
    kept = ((wrapped >= 0) & (wrapped < sizes)).all(axis=1)
    x = sparse.BCOO((x.data[kept], wrapped[kept]), shape=x.shape)
    if not x.nse:
        return x
    if x.dtype != bool:
        return x.sum_duplicates(remove_zeros=False)
    counts = _canonical(sparse.BCOO((x.data.astype("int32"), x.indices), shape=x.shape))
    return sparse.BCOO((counts.data != 0, counts.indices), shape=x.shape)


def build(kind: str, shape: tuple[int, ...], values: Any, *indices: Any) -> Any:
    flags = {"indices_sorted": True, "unique_indices": True}
    if kind == "coo":
        return sparse.BCOO((values, *indices), shape=shape, **flags)
    return sparse.BCSR((values, indices[1], indices[0]), shape=shape)


def how_to_densify(x: Any) -> str:
    return "call `x.todense()`"


def gather(x: Any, device: Device) -> Any:
    if not x.is_fully_addressable:
        raise ExchangeError(
            "some of its shards belong to other processes",
            "gather it with `jax.experimental.multihost_utils.process_allgather`",
        )
    return exchange.move(x, exchange.find(device), False)

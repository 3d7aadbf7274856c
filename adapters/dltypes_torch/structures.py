from __future__ import annotations

from functools import partial
from typing import Any

import torch

from dltypes.core.device import Device
from dltypes.core.dtype import DTYPES
from dltypes.errors import ExchangeError
from dltypes.protocols.tensors import Parts
from dltypes_torch import kernels

INDEX_DTYPES = dict.fromkeys(("coo", "csr", "ragged"), DTYPES["int64"])


def split(x: torch.Tensor) -> Parts:
    if hasattr(x, "full_tensor"):
        return _split_sharded(x)
    if x.is_nested:
        return _split_jagged(x) if x.layout == torch.jagged else _split_nested(x)
    shape, layout = tuple(x.shape), x.layout
    if layout == torch.sparse_coo:
        _require_in_bounds(x)
        # Duplicates add up, so they are summed before their range is judged.
        x = _coalesced(x)
        kind = "hybrid sparse" if x.dense_dim() else "coo"
        return Parts(kind, shape, x.values(), (x.indices().T,), partial(build, "coo", shape))
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = x.crow_indices(), x.col_indices()
    elif layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = x.ccol_indices(), x.row_indices()
    else:
        raise ExchangeError(f"dltypes cannot read a tensor of {layout}", how_to_densify(x))

    def rebuild(values: Any, starts: Any, others: Any) -> Any:
        return torch.sparse_compressed_tensor(
            starts,
            others,
            values,
            shape,
            layout=layout,
            device=values.device,
            check_invariants=False,
        )

    name = f"rank-{x.dim()} sparse {str(layout).removeprefix('torch.sparse_').upper()}"
    return Parts(
        "csr" if name == "rank-2 sparse CSR" else name, shape, x.values(), indices, rebuild
    )


def build(kind: str, shape: tuple[int, ...], values: Any, *indices: Any) -> Any:
    if kind == "ragged":
        return torch.nested.nested_tensor_from_jagged(values, *indices)
    # torch trusts its indices, and reads outside the tensor where one is wrong.
    options = {"device": values.device, "check_invariants": not values.is_meta}
    if kind == "csr":
        indices = tuple(map(_with_unit_stride, indices))
        return torch.sparse_csr_tensor(*indices, values, shape, **options)
    coordinates = indices[0].T.contiguous()
    return torch.sparse_coo_tensor(coordinates, values, shape, is_coalesced=True, **options)


def _with_unit_stride(x: torch.Tensor) -> torch.Tensor:
    """An empty array of NumPy has a stride of 0, which torch 2.8 refuses in an index."""
    return x if x.stride() == (1,) else x.clone(memory_format=torch.contiguous_format)


def how_to_densify(x: torch.Tensor) -> str:
    if x.is_quantized:
        return "call `x.dequantize()`, or convert `x.int_repr()` and keep its scale and zero point"
    return "pad it with `x.to_padded_tensor(0)`" if x.is_nested else "call `x.to_dense()`"


def gather(x: torch.Tensor, device: Device) -> torch.Tensor:
    return x.full_tensor()


def _require_in_bounds(x: torch.Tensor) -> None:
    if kernels.is_readable(x):
        indices = x._indices().T
        if ((indices < 0) | (indices >= indices.new_tensor(x.shape[: x.sparse_dim()]))).any():
            raise ExchangeError("the sparse tensor has an index outside its shape")


def _coalesced(x: torch.Tensor) -> torch.Tensor:
    try:
        return x.coalesce()
    except NotImplementedError:  # torch cannot add such values, but their bytes can be sorted.
        if x.requires_grad:
            raise
    values, options = x._values(), {"device": x.device, "check_invariants": False}
    positions = torch.arange(len(values), device=x.device)
    sizes = x.shape[: x.sparse_dim()]
    order = torch.sparse_coo_tensor(x._indices(), positions, sizes, **options).coalesce()
    if order._nnz() < len(values):
        raise ExchangeError(
            f"the sparse tensor has an index twice, and torch cannot add values of {x.dtype}",
            "sum or drop the duplicates",
        )
    codes = values.view(getattr(torch, f"int{8 * values.element_size()}"))
    values = codes[order.values()].view(x.dtype)
    return torch.sparse_coo_tensor(order.indices(), values, x.shape, is_coalesced=True, **options)


def _split_sharded(x: torch.Tensor) -> Parts:
    if any(placement.is_partial() for placement in x.placements):
        raise ExchangeError("its shards are partial sums", "`redistribute` it first")

    def rebuild(local: Any) -> Any:
        return type(x).from_local(
            local, x.device_mesh, x.placements, run_check=False, shape=x.shape, stride=x.stride()
        )

    return Parts("sharded", tuple(x.shape), x.to_local(), (), rebuild)


def _split_jagged(x: torch.Tensor) -> Parts:
    if x.lengths() is not None:  # What lies between its rows is not part of it.
        x = x.contiguous()
    axis = x._ragged_idx

    def rebuild(values: Any, offsets: Any) -> Any:
        return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=axis)

    kind = "ragged" if axis == 1 else "transposed jagged"
    return Parts(kind, (), x.values(), (x.offsets(),), rebuild)


def _split_nested(x: torch.Tensor) -> Parts:
    rows = x.unbind()
    shapes = [row.shape for row in rows]
    is_ragged = x.dim() > 1 and len({shape[1:] for shape in shapes}) == 1
    runs = rows if is_ragged else [row.reshape(-1) for row in rows]
    lengths = [len(run) for run in runs]

    def rebuild(values: Any, offsets: Any) -> Any:
        pairs = zip(values.split(lengths), shapes, strict=True)
        return torch.nested.as_nested_tensor([run.reshape(shape) for run, shape in pairs])

    offsets = torch.tensor([0, *lengths], device=x.device).cumsum(0)
    kind = "ragged" if is_ragged else "freely nested"
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):  # It has rules for `cat`.
        return Parts(kind, (), torch.cat(runs), (offsets,), rebuild)

"""Find the kernel for a node as ONNX Runtime does, and say what is missing where there is none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import nearest
from dltypes.formats.onnx.schemas import opsets_of, signature_of, variable_at
from dltypes.inference.uses import Use, type_name
from dltypes.inference.values import Value
from dltypes_onnx.providers.kernels import Kernel, Kernels

_FLOAT16, _FLOAT32 = DTYPES["float16"], DTYPES["float32"]


class Gap(NamedTuple):
    """What has no kernel, as in "Conv in float64 at opset 18", and what to do."""

    subject: str
    remedy: str


def has_kernel(kernels: Kernels, use: Use, *, widened: bool = False) -> bool:
    """A dtype that is not known fits any. With `widened`, float16 counts as float32."""
    return _fits_at(kernels, use, use.opset, widened)


def takes_float16(use: Use) -> bool:
    return any(value and value.dtype is _FLOAT16 and value.length is None for value in use.inputs)


def is_typed(kernels: Kernels, use: Use) -> bool:
    """Whether every dtype is known that the choice of a kernel depends on."""
    return all(
        value.dtype is not None
        for kernel in _at_opset(kernels, use, use.opset)
        for value in _bound(kernel, use).values()
    )


def output_dtypes(kernels: Kernels, use: Use) -> list[DType | None]:
    """For an op that only the runtime defines: as its inputs or its only kernel settle them."""
    found = _at_opset(kernels, use, use.opset)
    if not found or signature_of(use.stored.domain, use.op, use.opset):
        return []
    inputs = zip(found[0].inputs, use.inputs, strict=False)
    bound = {variable: value.dtype for variable, value in inputs if value and variable != "-"}
    dtypes = []
    for variable in found[0].outputs:
        admitted = {dtype for kernel in found for dtype, _ in kernel.types.get(variable, ())}
        dtypes.append(bound.get(variable) or (admitted.pop() if len(admitted) == 1 else None))
    return dtypes


def gap(kernels: Kernels, use: Use, newest: int) -> Gap:
    """`newest` is the last opset that the runtime loads."""
    domain, at = use.stored.domain, f"at opset {use.opset}"
    if (domain, use.op) not in kernels:
        return Gap(f"{use.title} {at}", "rewrite it with other ops")
    versions = (v for v in opsets_of(domain, use.op) if v <= newest)
    serving = [opset for opset in versions if _fits_at(kernels, use, opset, False)]
    later, earlier = [v for v in serving if v > use.opset], [v for v in serving if v < use.opset]
    remedies = [f"convert with `--opset {later[0]}`"] if later else []
    if earlier and not later:
        last = min(v for v in opsets_of(domain, use.op) if v > earlier[-1]) - 1
        remedies = [f"convert with `--opset {last}`"]
    current = _at_opset(kernels, use, use.opset)
    if not current:
        return Gap(f"{use.title} {at}", (remedies or ["rewrite it with other ops"])[0])
    # The kernel that is nearest to fitting says which tensors are at fault.
    mismatches = min((_mismatches(kernel, use, False) for kernel in current), key=len)
    variable, value = next(iter(mismatches.items()))
    admitted = {d for k in current for d, is_sequence in k.types[variable] if not is_sequence}
    others = [dtype for dtype in DTYPES.values() if dtype in admitted - {value.dtype}]
    if value.dtype and others and value.length is None:
        kin = [dtype for dtype in others if dtype.kind == value.dtype.kind] or others
        wider, names = nearest(value.dtype, kin), " or ".join(dtype.name for dtype in kin[:4])
        remedies.append(f"cast to {wider} around it" if wider else f"export that part in {names}")
    types = " and ".join(dict.fromkeys(map(type_name, mismatches.values())))
    remedy = ", or ".join(remedies) or "rewrite it with other ops"
    return Gap(f"{use.title} on {types} {at}", remedy)


def _fits_at(kernels: Kernels, use: Use, opset: int, widened: bool) -> bool:
    return any(not _mismatches(k, use, widened, opset) for k in _at_opset(kernels, use, opset))


def _at_opset(kernels: Kernels, use: Use, opset: int) -> list[Kernel]:
    found = kernels.get((use.stored.domain, use.op), [])
    versions = [v for v in opsets_of(use.stored.domain, use.op) if v <= opset]
    since = max(versions or [k.first for k in found if k.first <= opset], default=0)
    return [kernel for kernel in found if kernel.first <= since <= (kernel.last or kernel.first)]


def _bound(kernel: Kernel, use: Use, opset: int | None = None) -> dict[str, Value]:
    """For each of the kernel's type variables, the first value that has it."""
    sides: Sequence[tuple[str, ...]] = kernel.inputs, kernel.outputs
    if signature := signature_of(use.stored.domain, use.op, opset or use.opset):
        sides = [
            tuple(v.replace("+", "*") for v in s) for s in (signature.inputs, signature.outputs)
        ]
    bound: dict[str, Value] = {}
    for variables, values in zip(sides, (use.inputs, use.outputs), strict=True):
        for index, value in enumerate(values if variables else ()):
            if value and (variable := variable_at(variables, index) or "") in kernel.types:
                bound.setdefault(variable, value)
    return bound


def _mismatches(
    kernel: Kernel, use: Use, widened: bool, opset: int | None = None
) -> dict[str, Value]:
    def fits(variable: str, value: Value) -> bool:
        is_sequence = value.length is not None
        is_cast = widened and value.dtype is _FLOAT16 and not is_sequence
        dtype = _FLOAT32 if is_cast else value.dtype
        return dtype is None or (dtype, is_sequence) in kernel.types[variable]

    return {n: value for n, value in _bound(kernel, use, opset).items() if not fits(n, value)}

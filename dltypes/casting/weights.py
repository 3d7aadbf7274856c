"""Convert a checkpoint to another format or float type, a piece at a time on every core."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dltypes.casting import floats, writers
from dltypes.casting.floats import Loss, RefusedValue
from dltypes.casting.planning import Kept, Plan, destroyed, plan_cast
from dltypes.casting.rules import Casting
from dltypes.casting.sources import open_checkpoint
from dltypes.core.dtype import DType
from dltypes.core.finding import ConversionError, Finding, ModelResult, Report
from dltypes.errors import SpecError, UsageError, listing
from dltypes.files.destination import Destination, names_folder
from dltypes.files.model_files import files_of
from dltypes.formats import reading
from dltypes.formats.checkpoint import Checkpoint, Piece, Weight, packed_for_torch
from dltypes.formats.safetensors import INDEX_SUFFIX, is_index
from dltypes.system import packages
from dltypes.system.progress import progress

# Large enough that NumPy's calls outweigh the interpreter's; small enough to stay in the cache.
PIECE_ELEMENTS = 1 << 18
_MAX_THREADS = 32

_FORMATS = {
    ".safetensors": "safetensors",
    INDEX_SUFFIX: "safetensors",
    ".npz": "npz",
    ".npy": "npy",
    **dict.fromkeys((".pt", ".pth", ".bin"), "torch"),
}
_SUFFIXES = {"safetensors": ".safetensors", "npz": ".npz", "npy": ".npy", "torch": ".pt"}


@dataclass(frozen=True)
class Request:
    source: Path
    found: tuple[str, Path]
    destination: str | Path
    to: str | None = None
    dtype: DType | None = None
    casting: Casting = "checked"
    keep: Sequence[str] = ()
    force: bool = False
    key: str | None = None


@dataclass(frozen=True)
class Summary:
    """`losses` has an entry for each tensor that was cast, the one that lost most first."""

    destination: Path
    report: Report
    tensors: int
    bytes_before: int
    bytes_after: int
    losses: dict[str, Loss]
    kept: Sequence[Kept]
    # The nested parts of the source, each of which `--key` can take.
    subtrees: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "tensors": self.tensors,
            "bytes_before": self.bytes_before,
            "bytes_after": self.bytes_after,
            "cast": [
                {
                    "name": name,
                    "relative_error": loss.relative_error,
                    "underflowed": loss.underflowed,
                    "overflowed": loss.overflowed,
                }
                for name, loss in self.losses.items()
            ],
            "kept": [
                {"name": each.name, "dtype": each.dtype.name, "reason": each.reason}
                for each in self.kept
            ],
            "subtrees": list(self.subtrees),
        }


def convert_weights(request: Request) -> Summary:
    """Raises ConversionError, and writes nothing, if a value does not survive the cast."""
    destination = _destination(request)
    format = _target_format(destination.path, request.to)
    if request.dtype is not None:
        _check_target_dtype(request.dtype, format)
    destination.check()
    with open_checkpoint(request.source, *request.found, request.key) as source:
        plan = plan_cast(source, request.dtype, request.keep) if request.dtype else Plan()
        if plan.refusal:
            raise _refused(plan.refusal, request)
        result, losses, spared = _write(source, plan.cast, format, request, destination)
    findings = [replace(f, file=str(request.source)) for f in _findings(source, format, losses)]
    before, after = (sum(weight.nbytes for weight in each.weights) for each in (source, result))
    report = Report(tuple(findings), (ModelResult(str(destination.path), "proved"),))
    losses = dict(sorted(losses.items(), key=lambda item: -item[1].relative_error))
    count, kept = len(source.weights), [*spared, *plan.kept]
    return Summary(destination.path, report, count, before, after, losses, kept, source.subtrees)


def _write(
    source: Checkpoint,
    cast: frozenset[str],
    format: str,
    request: Request,
    destination: Destination,
) -> tuple[Checkpoint, dict[str, Loss], list[Kept]]:
    """The result, what it lost, and the tensors that the cast would have destroyed.

    Those are rare, so the result is written again without them, and no values are read ahead.
    """
    result = replace(source, weights=_retyped(source, cast, request.dtype, format))
    caster = _Caster(source, request, sum(weight.nbytes for weight in result.weights))
    with destination.staging_folder() as folder, caster.pool:
        staged = folder / destination.path.name
        writers.write(result, format, staged, caster.stream, destination.side_name)
        spared = [
            kept
            for name, loss in caster.losses.items()
            if request.dtype and request.casting != "native"
            if (kept := destroyed(caster.originals[name], request.dtype, loss))
        ]
        if not spared:
            destination.publish(staged)
            return result, caster.losses, []
    rest = cast - {kept.name for kept in spared}
    return *_write(source, rest, format, request, destination)[:2], spared


def _destination(request: Request) -> Destination:
    path, reads = Path(request.destination), files_of(request.source)
    if not os.fspath(request.destination):
        raise UsageError("the destination has no name", "name a file or a folder")
    if not names_folder(request.destination) and not os.path.isdir(path):  # noqa: PTH112
        return Destination(path, request.force, reads)
    if (suffix := _SUFFIXES.get(request.to or "safetensors", "")) != ".safetensors":
        return Destination(path / f"model{suffix}", request.force, reads, in_folder=True)
    # A loader would take an older single file in place of new shards.
    own, other = path / "model.safetensors", path / f"model.safetensors{INDEX_SUFFIX}"
    if is_index(request.found[1]):
        own, other = other, own
    return Destination(own, request.force, reads, in_folder=True, alternatives=[other])


def _target_format(destination: Path, to: str | None) -> str:
    name = destination.name.lower()
    by_suffix = next((format for end, format in _FORMATS.items() if name.endswith(end)), None)
    format = to or by_suffix
    if format not in _FORMATS.values() or format is None or name.endswith((".onnx", ".pt2")):
        raise UsageError(
            f"{destination}: weights have no graph, and can only become another checkpoint",
            "end the name in .safetensors, .npz, .npy or .pt",
        )
    if by_suffix not in (None, format):
        raise UsageError(f"{destination}: that is no name for a {format} file", "leave out --to")
    if format == "torch":
        packages.require(("torch",), "writing a torch state dict")
    return format


def _check_target_dtype(dtype: DType, format: str) -> None:
    if not floats.is_castable(dtype):
        raise UsageError(
            f"weights in {dtype} need scales, which a cast does not give them",
            "choose a signed float type of 8 to 64 bits",
        )
    writers.check_dtype(dtype, format)


def _retyped(
    source: Checkpoint, cast: Collection[str], dtype: DType | None, format: str
) -> list[Weight]:
    """The source's weights with the dtypes that they will have."""
    weights = [replace(w, dtype=dtype) if dtype and w.name in cast else w for w in source.weights]
    for weight in map(packed_for_torch, weights) if format == "torch" else weights:
        try:
            writers.check_dtype(weight.dtype, format)
        except SpecError as error:
            raise error.at(f"`{weight.name}`") from None
    return weights


def _refused(finding: Finding, request: Request) -> ConversionError:
    file = str(request.source)
    return ConversionError(Report((replace(finding, file=file),), (ModelResult(file, "failed"),)))


def _findings(source: Checkpoint, format: str, losses: dict[str, Loss]) -> Iterator[Finding]:
    if overflowed := [name for name, loss in losses.items() if loss.overflowed]:
        count = sum(loss.overflowed for loss in losses.values())
        message = f"{count:,} values were out of range, in {listing(overflowed)}"
        yield Finding(
            "out-of-range", message, "leave those tensors alone with --keep", overflowed[0]
        )
    # Only the source's own format holds its other values.
    holder = "torch" if source.tree is not None else "npz" if source.members else None
    if source.skipped and format != holder:
        message = f"entries that are not arrays of numbers were left out: {listing(source.skipped)}"
        hint = f"write {_SUFFIXES[holder]} to keep them" if holder else "keep the source for them"
        yield Finding("not-carried", message, hint)
    dropped = {key for key in source.metadata if key != "format"}
    if dropped and format != "safetensors":
        message = f"{format} has no place for the metadata {listing(sorted(dropped))}"
        yield Finding("not-carried", message, "write .safetensors to keep it")
    if source.aliases and format == "npz":
        message = f"npz cannot tie tensors, so {listing(source.aliases)} became copies"
        yield Finding("not-carried", message, "write .safetensors or .pt to keep them tied")


class _Caster:
    def __init__(self, source: Checkpoint, request: Request, total_bytes: int) -> None:
        self.request = request
        self.originals = {weight.name: weight for weight in source.weights}
        self.losses: dict[str, Loss] = {}
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.threads = min(cores or 1, _MAX_THREADS)
        self.pool = ThreadPoolExecutor(self.threads)
        self.total_bytes = total_bytes
        self.done_bytes = 0

    def stream(self, weights: Sequence[Weight]) -> Iterator[Any]:
        """The converted bytes in order, with a bounded number of pieces under way."""
        pending: deque[tuple[Weight, int, Future[tuple[Any, Loss | None]]]] = deque()
        with reading(self.request.source):
            for weight in weights:
                original = self.originals[weight.name]
                pieces = original.pieces(original.dtype.nbytes([PIECE_ELEMENTS]))
                for number, piece in enumerate(pieces):
                    task = self.pool.submit(self._convert, piece, original.dtype, weight.dtype)
                    pending.append((weight, number, task))
                    if len(pending) > 4 * self.threads:
                        yield self._finish(*pending.popleft())
            while pending:
                yield self._finish(*pending.popleft())

    def _convert(self, piece: Piece, source: DType, target: DType) -> tuple[Any, Loss | None]:
        if source is target:
            return piece(), None
        bits = np.frombuffer(piece(), floats.storage(source))
        return floats.cast(bits, source, target, self.request.casting)

    def _finish(self, weight: Weight, number: int, task: Future[tuple[Any, Loss | None]]) -> Any:
        try:
            data, loss = task.result()
        except RefusedValue as refused:
            raise self._refusal(weight, number * PIECE_ELEMENTS + refused.index, refused) from None
        if loss is not None:
            self.losses[weight.name] = self.losses[weight.name] + loss if number else loss
        self.done_bytes += memoryview(data).nbytes
        if number % 64 == 0:
            progress(f"{min(self.done_bytes / self.total_bytes, 1):4.0%} {weight.name}")
        return data

    def _refusal(self, weight: Weight, index: int, refused: RefusedValue) -> ConversionError:
        place = list(map(int, np.unravel_index(index, weight.shape)))
        found = f"`{weight.name}` has {refused.value:.9g} at {place}"
        keep = "leave the tensor alone with --keep"
        if refused.overflows:
            message = f"{found}, and the largest {weight.dtype} is {weight.dtype.max:.9g}"
            code = "overflow"
            hint = f"{keep}, choose a wider dtype, or clamp with --casting saturate"
        else:
            message = f"{found}, which {weight.dtype} would round"
            code, hint = "inexact", f"{keep}, or allow rounding with --casting checked"
        return _refused(Finding(code, message, hint, weight.name), self.request)

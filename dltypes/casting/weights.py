"""Convert a checkpoint to another format or float type."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dltypes.casting import floats, writers
from dltypes.casting.decoding import require_decoder
from dltypes.casting.decoding.scales import scale_findings
from dltypes.casting.floats import Loss
from dltypes.casting.folders import copy_companions, folder_destination, weights_stem
from dltypes.casting.planning import Kept, Plan, destroyed, plan_cast
from dltypes.casting.rules import Casting
from dltypes.casting.sources import open_checkpoint
from dltypes.casting.streaming import Caster, refused
from dltypes.core.dtype import DType
from dltypes.core.finding import Finding, ModelResult, Report
from dltypes.core.scheme import Scheme
from dltypes.errors import SpecError, UsageError, listing
from dltypes.files.destination import Destination, names_folder
from dltypes.files.detect import is_pretrained_folder
from dltypes.files.model_files import files_of
from dltypes.formats import reading
from dltypes.formats.checkpoint import Checkpoint, Weight, packed_for_torch
from dltypes.formats.quantized import Quantized
from dltypes.formats.safetensors import INDEX_SUFFIX, is_index
from dltypes.system import packages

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
    decoded: Mapping[str, Scheme]
    # The scales of activations and the like, which went with the quantization.
    dropped: Sequence[str]
    has_config: bool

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
            "decoded": [{"name": name, "scheme": each.name} for name, each in self.decoded.items()],
            "dropped": list(self.dropped),
        }


def convert_weights(request: Request) -> Summary:
    """Raises ConversionError, and writes nothing, if a value does not survive the cast."""
    destination, name = _destination(request)
    format = _target_format(
        destination.path / name if destination.marker else destination.path, request.to
    )
    if request.dtype is not None:
        _check_target_dtype(request.dtype, format)
    destination.check()
    with open_checkpoint(request.source, *request.found, request.key) as (source, quantized):
        plan = _plan(source, quantized, request)
        with reading(request.source):
            remarks = scale_findings(plan.decoded.values())
        if error := next((f for f in remarks if f.severity == "error"), None):
            raise refused(error, request.source)
        result, losses, spared = _write(plan, format, request, destination, name)
    found = (*remarks, *_findings(plan.source, format, losses))
    findings = [replace(finding, file=str(request.source)) for finding in found]
    before, after = (sum(weight.nbytes for weight in each.weights) for each in (source, result))
    written = destination.path / name if destination.marker else destination.path
    return Summary(
        written,
        Report(tuple(findings), (ModelResult(str(written), "proved"),)),
        len(result.weights),
        before,
        after,
        dict(sorted(losses.items(), key=lambda item: -item[1].relative_error)),
        [*spared, *plan.kept],
        source.subtrees,
        {name: weight.scheme for name, weight in plan.decoded.items()},
        plan.dropped,
        _is_whole_folder(request),
    )


def _plan(source: Checkpoint, quantized: Quantized, request: Request) -> Plan:
    plan = Plan(source, is_quantized=bool(quantized.weights or quantized.findings))
    if request.dtype:
        plan = plan_cast(source, quantized, request.dtype, request.keep)
    if plan.refusal:
        raise refused(plan.refusal, request.source)
    if plan.is_quantized and request.found[0] == "gguf":
        hint = "pass --dtype, such as --dtype bfloat16, and no --keep for a quantized tensor"
        raise UsageError(f"{request.source}: only GGUF can hold its quantized blocks", hint)
    if plan.is_quantized and plan.decoded and _is_whole_folder(request):
        message = "some weights would stay quantized and others not, which no config describes"
        raise UsageError(message, "keep all the quantized weights or none, or write a single file")
    for weight in plan.decoded.values():
        require_decoder(weight)
    return plan


def _write(
    plan: Plan, format: str, request: Request, destination: Destination, name: str
) -> tuple[Checkpoint, dict[str, Loss], list[Kept]]:
    """The result, what it lost, and the tensors that the cast would have destroyed.

    Those are rare, so the result is written again without them, and no values are read ahead.
    """
    source = plan.source
    result = replace(source, weights=_retyped(source, plan.cast, request.dtype, format))
    caster = Caster(plan, request.source, request.casting, sum(w.nbytes for w in result.weights))
    with destination.staging_folder() as folder, caster.pool:
        if destination.marker:
            (folder := folder / destination.path.name).mkdir()
        if _is_whole_folder(request):
            with reading(request.source):
                copy_companions(request.source, folder, request.dtype, bool(plan.decoded))
            # Older releases of transformers load no file without it.
            result = replace(result, metadata={"format": "pt", **result.metadata})
        free_name = str if destination.marker else destination.side_name
        writers.write(result, format, folder / name, caster.stream, free_name)
        spared = [
            kept
            for tensor, loss in caster.losses.items()
            if request.dtype and request.casting != "native"
            if (kept := destroyed(caster.originals[tensor], request.dtype, loss))
        ]
        if not spared:
            destination.publish(folder if destination.marker else folder / name)
            return result, caster.losses, []
    rest = replace(plan, cast=plan.cast - {kept.name for kept in spared})
    return *_write(rest, format, request, destination, name)[:2], spared


def _is_whole_folder(request: Request) -> bool:
    """Whether a model's folder becomes another, with its config and its tokenizer."""
    is_plain = request.to in (None, "safetensors") and request.key is None
    if not (is_plain and is_pretrained_folder(request.source)):
        return False
    name = Path(request.destination).name.lower()
    has_suffix = name.endswith((*_FORMATS, ".onnx", ".pt2", ".gguf"))
    return _names_a_folder(request) or not (has_suffix or os.path.lexists(request.destination))


def _names_a_folder(request: Request) -> bool:
    return names_folder(request.destination) or os.path.isdir(request.destination)  # noqa: PTH112


def _destination(request: Request) -> tuple[Destination, str]:
    """With the name of the weights' file or index."""
    path, reads = Path(request.destination), files_of(request.source)
    if not os.fspath(request.destination):
        raise UsageError("the destination has no name", "name a file or a folder")
    is_whole = _is_whole_folder(request)
    if not (is_whole or _names_a_folder(request)):
        return Destination(path, request.force, reads), path.name
    if (suffix := _SUFFIXES.get(request.to or "safetensors", "")) != ".safetensors":
        return Destination(
            path / f"model{suffix}", request.force, reads, in_folder=True
        ), f"model{suffix}"
    # A loader would take an older single file in place of new shards.
    stem = weights_stem(request.found[1]) if is_whole else "model"
    own, other = path / f"{stem}.safetensors", path / f"{stem}.safetensors{INDEX_SUFFIX}"
    if is_index(request.found[1]):
        own, other = other, own
    if is_whole and (
        whole := folder_destination(request.source, [own, other], request.force, reads)
    ):
        return whole, own.name
    return Destination(own, request.force, reads, in_folder=True, alternatives=[other]), own.name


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

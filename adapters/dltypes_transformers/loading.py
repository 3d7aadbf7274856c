"""Load a model from a folder, or take a live one, in float32 and without running its code."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from dltypes.casting.rules import FLOAT32
from dltypes.casting.weights import Request, convert_weights
from dltypes.core.finding import ConversionError, Finding
from dltypes.errors import DLTypesError, FileError, UsageError, listing, root_cause
from dltypes.files.detect import identify_checkpoint
from dltypes.formats import reading
from dltypes.formats.quantized.config import quantization_of, without_quantization
from dltypes.system.scratch import temporary_folder
from dltypes_torch.isolation import quietly
from dltypes_transformers.tasks import (
    FEATURE_EXTRACTION,
    OWN_CLASS,
    Task,
    find_task,
    is_class_for,
)

_PROCESSOR_KEYS = ("image_processor", "feature_extractor", "audio_processor")
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Pretrained:
    model: Any
    task: Task
    # The settings of its image or audio processor.
    processor: Mapping[str, Any] = field(default_factory=dict)
    # The weights that the checkpoint lacks. They are NaN, so the outputs that need them show.
    missing: tuple[str, ...] = ()
    # What its weights were stored in, if that is less than float32.
    widened_from: str | None = None
    findings: tuple[Finding, ...] = ()


def read_json(file: Path) -> Any:
    with reading(file):
        try:
            return json.loads(file.read_bytes())
        except ValueError as error:
            raise FileError(f"it is not valid JSON: {error}", "correct it") from None


def load_config(folder: Path, trust: bool, asked: str | None) -> tuple[Any, Task]:
    stored = read_json(folder / "config.json")
    if not isinstance(stored, dict) or not isinstance(kind := stored.get("model_type"), str):
        raise FileError("its config.json has no `model_type`", "name a transformers model")
    if kind not in transformers.CONFIG_MAPPING and not stored.get("auto_map"):
        message = f"transformers {transformers.__version__} has no architecture `{kind}`"
        raise UsageError(message, "upgrade transformers")
    if kind not in transformers.CONFIG_MAPPING and not trust:
        raise _needs_trust()
    stored = without_quantization(stored)
    if isinstance(stored.get("architectures"), str):
        raise FileError("`architectures` in its config.json is not a list", "put it in brackets")
    with _loading(), temporary_folder() as scratch:
        # transformers reads only plain UTF-8. Its own code has to be found beside the config.
        (plain := scratch / "config.json").write_text(json.dumps(stored))
        place = folder if stored.get("auto_map") else plain
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust)
    vars(config).pop("quantization_config", None)
    # These may name a kernel on the hub, which is code, or one that needs a GPU.
    config._attn_implementation = config._experts_implementation = None
    classes = config.architectures or ()
    # A model that names its own classes is not transformers' one of the same `model_type`.
    if not trust and stored.get("auto_map") and not all(hasattr(transformers, c) for c in classes):
        raise _needs_trust()
    task = find_task(config, classes, asked)
    is_plain = task.name == FEATURE_EXTRACTION.name or asked is not None
    if (folder / "modules.json").is_file() and not is_plain and "ForSequence" not in str(classes):
        task = find_task(config, classes, FEATURE_EXTRACTION.name)
    return config, task


def _needs_trust() -> UsageError:
    return UsageError("it is defined by Python code of its own", "pass --trust to run that code")


def load(folder: Path, trust: bool, asked: str | None) -> Pretrained:
    config, task = load_config(folder, trust, asked)
    stored_as = config.dtype
    names = config.architectures if task is OWN_CLASS else [task.auto_class]
    loader = next(getattr(transformers, name) for name in names if hasattr(transformers, name))
    with _with_plain_weights(folder) as (plain, decoded), _loading():
        model, about = loader.from_pretrained(
            plain,
            config=config,
            dtype=torch.float32,
            trust_remote_code=trust,
            weights_only=True,
            output_loading_info=True,
        )
    weights = model.state_dict()
    missing = [name for name in sorted(about["missing_keys"]) if name in weights]
    for name in missing:
        if weights[name].is_floating_point():
            weights[name].fill_(torch.nan)
    widened_from = _name(stored_as) if stored_as in _HALVES and not decoded else None
    findings = (*decoded, *_differences(model, task, about["unexpected_keys"], trust))
    return Pretrained(
        model.eval(), task, _processor(folder), tuple(missing), widened_from, findings
    )


@contextmanager
def _with_plain_weights(folder: Path) -> Iterator[tuple[Path, list[Finding]]]:
    """A quantized checkpoint is decoded into a temporary folder, with findings that say so."""
    if quantization_of(folder) is None or (found := identify_checkpoint(folder)) is None:
        yield folder, []
        return
    with temporary_folder() as scratch:
        try:
            summary = convert_weights(Request(folder, found, f"{scratch}/plain/", dtype=FLOAT32))
        except ConversionError as error:
            cause = error.report.errors[0]
            raise FileError(cause.message, "convert a float checkpoint of this model") from None
        schemes = listing(sorted({scheme.name for scheme in summary.decoded.values()}))
        message = f"its {schemes} weights were decoded, and the graph computes in float32"
        note = Finding("dequantized", message, "for a smaller file, pass --dtype")
        yield scratch / "plain", [*summary.report.findings, *([note] if summary.decoded else [])]


def _differences(model: Any, task: Task, unused: Iterable[str], trust: bool) -> Iterator[Finding]:
    """Signs that the class is not the one that the checkpoint was trained in."""
    name, prefix = type(model).__name__, f"{model.base_model_prefix}."
    # Another task's head, or a pooler, is left out on purpose.
    parts = {part for part, _ in model.base_model.named_children()}
    inner = (key for key in unused if key.removeprefix(prefix).partition(".")[0] in parts)
    if weights := sorted(key for key in inner if key.endswith("weight")):
        message = f"the checkpoint has {listing(weights, 3)}, which {name} does not use"
        yield Finding("unused-weights", message, "check that its config describes these weights")
    if not trust and (own := (getattr(model.config, "auto_map", None) or {}).get(task.auto_class)):
        message = f"transformers' own {name} was converted, and not the repository's `{own}`"
        yield Finding("unused-code", message, "pass --trust to run the repository's code")


def live_task(model: Any, asked: str | None) -> Task:
    classes = [cls.__name__ for cls in type(model).__mro__]
    task = find_task(model.config, classes, asked)
    if task != find_task(model.config, classes, None) and not is_class_for(
        task, model.config, classes
    ):
        hint = f"load it with {task.auto_class}, or leave out `task`"
        raise UsageError(f"a {classes[0]} is not for the task `{asked}`", hint)
    return task


def adopt(model: Any, asked: str | None) -> Pretrained:
    """A model in 16 bits is copied, since the caller's own must stay as it is."""
    task = live_task(model, asked)
    half = next((w.dtype for w in model.parameters() if w.dtype in _HALVES), None)
    processor = _processor(folder) if (folder := origin(model)) else {}
    wide = copy.deepcopy(model).float() if half else model
    return Pretrained(wide, task, processor, (), half and _name(half))


def origin(model: Any) -> Path | None:
    """The folder that a live model was loaded from, if it is on this machine."""
    from huggingface_hub import try_to_load_from_cache

    if not (name := model.config.name_or_path):
        return None
    if (Path(name) / "config.json").is_file():
        return Path(name)
    try:
        revision = getattr(model.config, "_commit_hash", None)
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # It is no repository's name.
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _processor(folder: Path) -> Mapping[str, Any]:
    def settings(name: str) -> dict[str, Any]:
        found = read_json(folder / name) if (folder / name).is_file() else None
        return found if isinstance(found, dict) else {}

    parts = settings("processor_config.json")
    nested = (parts[key] for key in _PROCESSOR_KEYS if isinstance(parts.get(key), dict))
    return next(nested, None) or settings("preprocessor_config.json")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def _loading() -> Iterator[None]:
    try:
        with quietly():
            yield
    except DLTypesError:
        raise
    except ImportError as error:
        message = f"the model needs another package: {root_cause(error)}"
        raise UsageError(message, "install it") from error
    except Exception as error:
        message = f"transformers cannot load it: {root_cause(error)}"
        raise FileError(message, "check that `from_pretrained` loads it") from error

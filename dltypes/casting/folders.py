"""What a model's folder has besides its weights: the config, the tokenizer and the processor."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from dltypes.core.dtype import DType
from dltypes.errors import FileError
from dltypes.files.destination import Destination, refuse_inputs
from dltypes.files.model_files import side_files_of
from dltypes.formats.quantized.config import (
    CONFIG,
    OWN_FILES,
    read_json,
    with_dtype,
    without_quantization,
)
from dltypes.formats.side_files import side_file

_TEXTS = re.compile(
    r"(?!\.).*\.(json|txt|model|spm|jinja|tiktoken|codes|py|md)|LICEN[SC]E.*|NOTICE.*"
)
# sentence-transformers keeps each module, with any weights of its own, in a numbered folder.
_SUBFOLDERS = re.compile(r"\d+_\w+|additional_chat_templates")
_OF_A_MODEL = re.compile(
    r"((generation|(pre)?processor|tokenizer)_config|tokenizer|vocab|merges|special_tokens_map"
    r"|added_tokens|chat_template|spiece)\.(json|txt|model|jinja)"
)
_WEIGHTS = ("model", "diffusion_pytorch_model")


def companions(folder: Path) -> list[str]:
    """By their paths within the folder."""

    def within(entry: Path) -> Iterator[Path]:
        if entry.is_dir() and _SUBFOLDERS.fullmatch(entry.name):
            yield from filter(Path.is_file, sorted(entry.iterdir()))
        elif (
            entry.is_file()
            and _TEXTS.fullmatch(entry.name)
            and not entry.name.endswith(".index.json")
        ):
            yield entry

    files = (file for entry in sorted(folder.iterdir()) for file in within(entry))
    return [file.relative_to(folder).as_posix() for file in files]


def weights_stem(entry: Path) -> str:
    """The name that a loader looks for. diffusers has its own."""
    return _WEIGHTS[entry.name.startswith(_WEIGHTS[1])]


def folder_destination(
    source: Path, weights: Sequence[Path], force: bool, reads: Sequence[Path]
) -> Destination | None:
    """`weights` are the names that they may have there. None for a folder of unrelated files."""
    path, names = weights[0].parent, companions(source)
    reads = [*reads, *(side_file(source / CONFIG, name) for name in names)]
    present = sorted(path.iterdir()) if path.is_dir() else []
    marker = next((file.name for file in (path / CONFIG, *weights) if file in present), None)
    if marker is None and (present or Path.cwd() == path.resolve()):
        if taken := [path / name for name in names if path / Path(name).parts[0] in present]:
            raise FileError(f"{taken[0]}: it already exists", "name an empty folder")
        return None
    # All of an earlier model goes, so that its tokenizer does not stay beside the new one.
    older = [file for file in present if _OF_A_MODEL.fullmatch(file.name) or file.name in OWN_FILES]
    older += [file for each in weights if each in present for file in (each, *side_files_of(each))]
    refuse_inputs([path, *older], reads)
    path = path.resolve() if path.name in ("", "..") else path
    return Destination(path, force, reads, marker or CONFIG, alternatives=older)


def copy_companions(source: Path, folder: Path, dtype: DType | None, is_decoded: bool) -> None:
    """With a config that describes the new weights."""
    for name in companions(source):
        if not (is_decoded and name in OWN_FILES):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(side_file(source / CONFIG, name), folder / name)
    config = changed = read_json(source / CONFIG)
    changed = without_quantization(changed) if is_decoded else changed
    # A loader builds the model in the config's dtype, which it cannot do in 8 bits.
    changed = with_dtype(changed, dtype.name) if dtype and dtype.bits != 8 else changed
    if changed != config:
        (folder / CONFIG).write_text(json.dumps(changed, indent=2) + "\n")

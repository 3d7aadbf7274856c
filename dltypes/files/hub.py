"""Download what `hf://ORG/NAME[@REVISION][/PATH]` names. Nothing else reaches the network."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from fnmatch import fnmatch
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from dltypes.errors import DLTypesError, FileError, UsageError, did_you_mean, root_cause
from dltypes.formats import reading, safetensors
from dltypes.formats.onnx import reader
from dltypes.formats.quantized.config import CONFIG, OWN_FILES
from dltypes.system import packages
from dltypes.system.quiet import without_logging

SCHEME = "hf://"
_ADDRESS = re.compile(r"([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(.*))?")
# The config, the tokenizer and the processor.
_SETTINGS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes")
# The first of these that a repository has. Most hold the same weights in several formats.
_WEIGHTS = (
    ("model.safetensors",),
    ("model-*.safetensors",),
    ("pytorch_model.bin", "pytorch_model-*.bin"),
    ("*.safetensors",),
)
# sentence-transformers keeps each module in a numbered folder.
_MODULE_FOLDER = re.compile(r"\d+_\w+/")


class Address(NamedTuple):
    repository: str
    revision: str | None
    path: str


def address_of(source: Any) -> Address | None:
    """None for anything but text that starts with `hf://`."""
    if not isinstance(source, str) or not source.startswith(SCHEME):
        return None
    found = _ADDRESS.fullmatch(source.removeprefix(SCHEME))
    if not found or ".." in (found[3] or "").split("/"):
        hint = "write hf://ORG/NAME, and after it @REVISION or /PATH if need be"
        raise UsageError(f"{source}: it does not name a repository", hint)
    return Address(found[1], found[2] and unquote(found[2]), (found[3] or "").strip("/"))


def local(source: Any, with_code: bool = False) -> Any:
    """Where an address is on this machine, once it is downloaded. Anything else stays as it is."""
    if (address := address_of(source)) is None:
        return source
    packages.require(["huggingface_hub"], f"reading {source}")
    with _explained(source, address):
        repository = _Repository(address)
        if address.path in repository.files:
            return repository.with_side_files(address.path)
        return repository.folder(with_code)


@contextmanager
def downloaded(source: Any, with_code: bool = False) -> Iterator[Any]:
    """`local`, with the address in place of the cache's path in any error."""
    place = local(source, with_code)
    try:
        yield place
    except DLTypesError as error:
        if place is not source:
            error.message = error.message.replace(str(place), source)
            error.args = (error.message, *error.args[1:])
        raise


class _Repository:
    def __init__(self, address: Address) -> None:
        import huggingface_hub as hub

        self._address, self._is_offline = address, False
        try:
            about = hub.model_info(address.repository, revision=address.revision)
            self.files = [file.rfilename for file in about.siblings or ()]
        except hub.errors.HfHubHTTPError:
            raise
        except Exception:  # The hub is out of reach, so only what is in the cache can serve.
            self._is_offline, cached = True, self._download([])
            self.files = [file.relative_to(cached).as_posix() for file in cached.rglob("*.*")]

    def with_side_files(self, name: str) -> Path:
        """A file, with the external weights or the shards that it names."""
        file, others = self._download([name]) / name, set()
        with suppress(DLTypesError), reading(file):  # Its reader reports a damaged one.
            if safetensors.is_index(file):
                others = set(safetensors.read_index(file)[0].values())
            elif file.suffix == ".onnx":
                others = set(reader.weights_files(file))
            elif file.suffix == ".gguf":
                from dltypes.formats import gguf

                others = {part.name for part in gguf.parts_of(file)}
        if safetensors.is_index(file) or file.suffix == ".safetensors":  # These name its scheme.
            beside = (Path(name).with_name(each) for each in (CONFIG, *OWN_FILES))
            others |= {each.name for each in beside if each.as_posix() in self.files}
        if others:
            self._download([Path(name).parent.joinpath(other).as_posix() for other in others])
        return file

    def folder(self, with_code: bool) -> Path:
        path = self._address.path
        prefix = f"{path}/" if path else ""
        names = [name.removeprefix(prefix) for name in self.files if name.startswith(prefix)]
        if not names:
            missing = "is not in the cache" if self._is_offline else "is not in the repository"
            raise FileError(f"`{path}` {missing}", did_you_mean(path, self.files, "check its name"))
        if "saved_model.pb" not in names:
            folders = {"", *(found[0] for name in names if (found := _MODULE_FOLDER.match(name)))}
            names = [each + name for each in folders for name in _needed(names, each, with_code)]
        if not names:
            raise FileError("it has no config and no weights", "name one of its files")
        return self._download([prefix + name for name in names]) / path

    def _download(self, names: Sequence[str]) -> Path:
        import huggingface_hub as hub

        address = self._address
        quiet = nullcontext() if sys.stderr.isatty() else _without_bars()
        with quiet:
            return Path(
                hub.snapshot_download(
                    address.repository,
                    revision=address.revision,
                    allow_patterns=[*map(escape, names)],
                    local_files_only=self._is_offline,
                )
            )


def _needed(names: Sequence[str], folder: str, with_code: bool) -> list[str]:
    inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]

    def matching(patterns: Sequence[str]) -> list[str]:
        return [n for n in inside if "/" not in n and any(fnmatch(n, p) for p in patterns)]

    weights = next(filter(None, map(matching, _WEIGHTS)), [])
    return [*matching([*_SETTINGS, "*.py"] if with_code else _SETTINGS), *weights]


@contextmanager
def _without_bars() -> Iterator[None]:
    from huggingface_hub import utils

    were_on = not utils.are_progress_bars_disabled()
    if were_on and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        with utils.disable_progress_bars():
            yield
    else:
        yield


@contextmanager
def _explained(source: str, address: Address) -> Iterator[None]:
    from huggingface_hub import errors, is_offline_mode

    sign_in = "run `hf auth login`, or set HF_TOKEN"
    try:
        with without_logging():
            yield
    except DLTypesError as error:
        raise error.at(source) from None
    except errors.GatedRepoError:
        hint = f"accept its terms on its page, and {sign_in}"
        raise FileError(f"{source}: the repository is gated", hint) from None
    except errors.RepositoryNotFoundError:
        hint = f"check its name; for a private one, {sign_in}"
        raise FileError(f"{source}: there is no such repository, or it is private", hint) from None
    except errors.RevisionNotFoundError:
        message = f"{source}: the repository has no revision `{address.revision}`"
        raise FileError(message, "name a branch, a tag or a commit") from None
    except errors.LocalEntryNotFoundError:
        cause, hint = "the hub cannot be reached", "check the network, or name a local folder"
        if is_offline_mode():
            cause, hint = "offline mode is on", "unset HF_HUB_OFFLINE"
        raise FileError(f"{source}: it is not in the cache, and {cause}", hint) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        hint = f"check its name, and {sign_in}" if status < 500 else "try again later"
        raise FileError(f"{source}: the hub answered with status {status}", hint) from None
    except Exception as error:
        raise FileError(f"{source}: it cannot be downloaded: {root_cause(error)}") from error

"""Where a checkpoint's folder says how it is quantized, and the config that says it no more."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dltypes.errors import DLTypesError, FileError
from dltypes.formats.blob import open_blob, parse_json
from dltypes.formats.quantized.tensors import Settings

CONFIG = "config.json"
# Files that hold nothing but the settings, and the method that each stands for.
OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_KEYS = ("quantization_config", "compression_config", "quantization")
_DTYPE_KEYS = ("dtype", "torch_dtype")


class Config(NamedTuple):
    file: str
    method: str
    settings: Settings


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not file.is_file():
        return {}
    try:
        with open_blob(file) as blob:
            found = parse_json(blob.read(), "it")
        if not isinstance(found, dict):
            raise FileError("it is not a JSON object")
    except DLTypesError as error:
        raise FileError(error.message, "correct it").at(file.name) from None
    return found


def quantization_of(folder: Path) -> Config | None:
    config = read_json(folder / CONFIG)
    for part in _parts(config):
        for settings in (
            part[key] for key in _KEYS if isinstance(part.get(key), dict) and part[key]
        ):
            method = _method(settings)
            if method == "modelopt":  # Its own file has more, such as the layers of a mixed model.
                settings = {**_in_own_file(folder, "hf_quant_config.json"), **settings}
            return Config(
                CONFIG, method, part["quantization"] if _is_mlx(part, method) else settings
            )
    for name, method in OWN_FILES.items():
        if settings := _in_own_file(folder, name):
            return Config(name, str(settings.get("quant_method") or method).lower(), settings)
    return None


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if _is_part(key, value) else value
        for key, value in config.items()
        if not (key in _KEYS and isinstance(value, dict))
    }


def with_dtype(config: dict[str, Any], dtype: str, is_top: bool = True) -> dict[str, Any]:
    """Under each name that it has for that. transformers has had two."""
    keys = [key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS[:is_top]
    parts = {k: with_dtype(v, dtype, False) for k, v in config.items() if _is_part(k, v)}
    return config | parts | dict.fromkeys(keys, dtype)


def _parts(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A model of several parts has a config for each."""
    yield config
    for key, value in config.items():
        if _is_part(key, value):
            yield from _parts(value)


def _is_part(key: str, value: object) -> bool:
    is_named = key.endswith("_config") or key in ("decoder", "encoder")
    return is_named and key not in _KEYS and isinstance(value, dict)


def _method(settings: Settings) -> str:
    if method := settings.get("quant_method"):
        return str(method).lower()
    if settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    return "mlx" if settings.keys() >= {"bits", "group_size"} else "unnamed"


def _is_mlx(config: Settings, method: str) -> bool:
    return method == "mlx" and isinstance(config.get("quantization"), dict)


def _in_own_file(folder: Path, name: str) -> Settings:
    found = read_json(folder / name)
    return found["quantization"] if isinstance(found.get("quantization"), dict) else found

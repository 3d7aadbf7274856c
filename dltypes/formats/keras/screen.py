"""Decide whether a Keras model can be loaded without running code that it brings along.

Keras imports the modules that config.json names, and builds the classes and functions in it. Some
of its own layers unmarshal bytecode, unpickle, load another model or read a file.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dltypes.errors import excerpt
from dltypes.formats import reading
from dltypes.formats.archive import open_archive
from dltypes.formats.blob import open_blob, parse_json, untrusted

_MEMBER = re.compile(r"(config|metadata)\.json|model\.weights\.h5|assets/((?!\.\.)[\w./-])*")
_CLASS_MODULE = re.compile(
    r"keras|keras\.(src\.)?(layers|models|initializers|regularizers|constraints|activations|ops"
    r"|dtype_policies|optimizers|losses|metrics|quantizers)(\.[a-z]\w*)*"
)
_FUNCTION_MODULE = re.compile(r"builtins|keras\.(src\.)?(activations|ops|losses|metrics)(\.\w+)*")
_WRAPPERS = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_VALUES = re.compile(r"__(tuple|keras_tensor|tensor|numpy|bytes|slice|ellipsis)__")


def screen(path: Path) -> None:
    """Raise unless the model is made of Keras's own layers, and of none that holds code."""
    with reading(path):
        if path.is_dir():
            members = [file.name for file in path.glob("model.weights.*")]
            with open_blob(path / "config.json") as blob:
                config = parse_json(blob.read(), "config.json")
        else:
            with open_archive(path) as archive:
                members, config = archive.names, archive.json("config.json")
        odd = (n for n, count in Counter(members).items() if count > 1 or not _MEMBER.fullmatch(n))
        risks = (*(f"the member `{excerpt(name)}`" for name in odd), *_risks(config))
        if risks:
            own = "for your own class, load the model and pass it to convert_model"
            raise untrusted(risks[0], own if "not one of Keras's" in risks[0] else "")


def _risks(tree: Any) -> Iterator[str]:
    if isinstance(tree, dict):
        if "class_name" in tree:
            yield from _object_risks(tree)
        if isinstance(tree.get("vocabulary"), str):
            yield f"a vocabulary that is read from `{excerpt(tree['vocabulary'])}`"
        tree = list(tree.values())
    for child in tree if isinstance(tree, list) else ():
        yield from _risks(child)


def _object_risks(entry: dict[str, Any]) -> Iterator[str]:
    name, module = str(entry["class_name"]), str(entry.get("module"))
    if name in _WRAPPERS:
        yield f"a {name.strip('_')} layer" if name[0] != "_" else "a Python lambda"
        return
    if _VALUES.fullmatch(name):
        return
    modules = _FUNCTION_MODULE if name == "function" else _CLASS_MODULE
    name = str(entry.get("config")) if name == "function" else name
    if not (modules.fullmatch(module) and name.isidentifier() and not name.startswith("_")):
        where = f"{module}.{name}" if entry.get("module") else name
        yield f"`{excerpt(where)}`, which is not one of Keras's layers or functions"

"""Read a contract, or a signature that was stored as JSON."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path as FilePath
from typing import Any

from dltypes.core import clauses, signature_json
from dltypes.core.declare import check_limits
from dltypes.core.parse import parse_spec
from dltypes.core.ports import MAX_NESTING, UNKNOWN_PORTS, Path, Port, Ports
from dltypes.core.signature import Signature
from dltypes.core.spec import with_extra_fields
from dltypes.errors import DLTypesError, FileError, did_you_mean, excerpt, listing
from dltypes.formats import reading
from dltypes.formats.document import load_document
from dltypes.symbolic.expression import parse_limits

_SECTIONS = ("inputs", "outputs", "parameters")
_SETTINGS = ("version", "signature", "require", *clauses.KINDS)
_ENTRY_KEYS = ("spec", "optional", "sequence", "scale", "zero_point", "axis")
_ENTRY_EXAMPLE = 'write `x = "float32[batch, 4]"`, or `x = {spec = "...", optional = true}`'


def read_document(path: FilePath) -> Signature:
    with reading(path):
        if path.suffix.lower() == ".pbtxt":
            from dltypes.formats.triton import read_config

            return read_config(path)
        document = load_document(path, "contract")
        if "format" in document and isinstance(document.get("inputs"), list):
            return signature_json.from_dict(document)
        return _contract(document)


def _contract(document: Mapping[str, Any]) -> Signature:
    # A later version may have keys that this one does not, so a stated version is judged first.
    if "version" in document:
        signature_json.check_version(document["version"], "contract")
    _refuse_unknown_keys(document, (*_SETTINGS, *_SECTIONS), "the contract")
    inputs, outputs, parameters = (_section(document, key) for key in _SECTIONS)
    signature_json.check_version(document.get("version"), "contract")
    behaviour = clauses.from_document(document)
    if fault := next(filter(None, (clauses.fault_in(c, inputs, outputs) for c in behaviour)), None):
        raise fault
    if not (inputs.known or outputs.known or parameters.known or behaviour):
        raise FileError("the contract promises nothing", "add [inputs], [outputs] or [parameters]")
    require, name = document.get("require", []), document.get("signature")
    require = [require] if isinstance(require, str) else require
    if not isinstance(require, list) or not all(isinstance(text, str) for text in require):
        raise FileError("`require` is not a list of strings", 'write `require = ["seq <= 512"]`')
    if not isinstance(name, str | None):
        raise FileError("`signature` is not a string", 'write `signature = "serving_default"`')
    limits = parse_limits(require)
    contract = Signature(inputs, outputs, parameters, limits, format="contract", name=name)
    check_limits(contract)
    return replace(contract, behaviour=behaviour)


def _refuse_unknown_keys(table: Mapping[str, Any], known: tuple[str, ...], owner: str) -> None:
    for key in table:
        if key not in known:
            hint = did_you_mean(key, known, f"the keys are {listing(known)}")
            raise FileError(f"{owner} has the unknown key `{excerpt(key)}`", hint)


def _section(document: Mapping[str, Any], key: str) -> Ports:
    if key not in document:
        return UNKNOWN_PORTS
    if not isinstance(document[key], dict):
        raise FileError(f"`{key}` is not a table", f"write [{key}], then one line for each tensor")
    for setting in _SETTINGS:
        value = document[key].get(setting, "")
        is_limit = isinstance(value, str) and re.search("[<=>]", value)
        if is_limit or not isinstance(value, str | dict):
            raise FileError(f"`{setting}` is inside [{key}]", "move it above the first table")
    return Ports(_entries(document[key], key, ()))


def _entries(table: Mapping[str, Any], section: str, path: Path) -> Iterator[Port]:
    if len(path) > MAX_NESTING:
        raise FileError(f"[{section}] is nested more than {MAX_NESTING} levels deep")
    for key, value in table.items():
        if isinstance(value, dict) and value and not _is_entry(value):
            yield from _entries(value, section, (*path, key))
            continue
        try:
            yield _entry((*path, key), value)
        except DLTypesError as error:
            raise error.at(excerpt(".".join(map(str, (section, *path, key))))) from None


def _is_entry(table: Mapping[str, Any]) -> bool:
    """Whether a table describes one tensor, perhaps with a mistake, and not a group of them."""
    return any(
        not isinstance(value, str | dict) or (isinstance(value, str) and _reads_as_spec_key(key))
        for key, value in table.items()
    )


def _reads_as_spec_key(key: str) -> bool:
    similar = (
        abs(len(key) - 4) <= 1 and difflib.SequenceMatcher(a=key.lower(), b="spec").ratio() >= 0.75
    )
    return similar or key == "dtype"


def _entry(path: Path, value: object) -> Port:
    fields = {"spec": value} if isinstance(value, str) else value
    if not isinstance(fields, dict):
        raise FileError("it is not a spec", _ENTRY_EXAMPLE)
    _refuse_unknown_keys(fields, _ENTRY_KEYS, "it")
    if not isinstance(fields.get("spec"), str):
        raise FileError("it has no `spec`", _ENTRY_EXAMPLE)
    return Port(path, with_extra_fields(parse_spec(fields["spec"]), fields))

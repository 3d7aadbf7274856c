"""A signature as JSON: what `inspect --format json` prints and `check --against` reads back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dltypes.core import clauses
from dltypes.core.parse import parse_axis, parse_spec
from dltypes.core.ports import UNKNOWN_PORTS, Port, Ports
from dltypes.core.scheme import Scheme
from dltypes.core.signature import Provenance, Signature, symbol_places
from dltypes.core.spec import Variadic, extra_fields, with_extra_fields
from dltypes.errors import FileError, SpecError
from dltypes.symbolic.constraint import describe
from dltypes.symbolic.dim import Expr
from dltypes.symbolic.expression import parse_limits

VERSION = 1


def check_version(version: object, what: str) -> None:
    if type(version) is not int or version < 1:
        found = "has no `version`" if version is None else f"has `version = {version!r}`"
        raise FileError(f"the {what} {found}", f"start it with `version = {VERSION}`")
    if version > VERSION:
        raise FileError(
            f"the {what} is of version {version}, and this dltypes reads up to version {VERSION}",
            "upgrade dltypes",
        )


def to_dict(signature: Signature) -> dict[str, Any]:
    sections = {"inputs": signature.inputs, "outputs": signature.outputs}
    tied = signature.provenance.tied
    entries = [
        _port_to_dict(port) | ({"tied": True} if port.name in tied else {})
        for port in signature.parameters.entries
    ]
    totals = parameter_totals(signature)
    return {
        "version": VERSION,
        "format": signature.format,
        "signature": signature.name,
        "signatures": list(signature.available),
        **{key: list(map(_port_to_dict, ports.entries)) for key, ports in sections.items()},
        "unknown": [key for key, ports in sections.items() if not ports.known],
        "constraints": describe(signature.constraints),
        "assumed": describe(signature.assumed),
        "behaviour": clauses.to_document(signature.behaviour),
        "symbols": symbol_places(signature),
        "notes": [*signature.notes, *signature.provenance.missing_weights],
        "parameters": None if totals is None else {**totals, "entries": entries},
    }


def from_dict(document: Mapping[str, Any]) -> Signature:
    check_version(document.get("version"), "signature")
    try:
        inputs, outputs = (
            UNKNOWN_PORTS
            if key in document.get("unknown", ())
            else Ports(map(_port_from_dict, document[key]))
            for key in ("inputs", "outputs")
        )
        weights = (document.get("parameters") or {}).get("entries")
        symbols = document.get("symbols", {})
        return Signature(
            inputs,
            outputs,
            UNKNOWN_PORTS if weights is None else Ports(map(_port_from_dict, weights)),
            parse_limits(document.get("constraints", ())),
            parse_limits(document.get("assumed", ())),
            format=str(document["format"] or "signature"),
            name=document.get("signature") and str(document["signature"]),
            available=tuple(map(str, document.get("signatures", ()))),
            notes=tuple(map(str, document.get("notes", ()))),
            behaviour=clauses.from_document(document.get("behaviour", {})),
            provenance=Provenance(
                stored_names={name: str(place["text"]) for name, place in symbols.items()},
                tied=frozenset(entry["name"] for entry in weights or () if entry.get("tied")),
            ),
        )
    except SpecError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError):
        raise FileError(
            "it is not a signature as `dltypes inspect --format json` writes one"
        ) from None


def parameter_totals(signature: Signature) -> dict[str, Any] | None:
    """Tensors, elements and bytes, in all and by dtype. Tied tensors count once."""
    if not signature.parameters.known:
        return None
    whole: dict[str, Any] = {"tensors": 0, "count": 0, "bytes": 0}
    by_dtype: dict[str, dict[str, Any]] = {}
    for name, spec in signature.parameters.items():
        if name in signature.provenance.tied:
            continue
        dtype, sizes = spec.dtype, spec.sizes
        sized = sizes is not None and dtype is not None and dtype.bits is not None
        size = dtype.nbytes(sizes or ()) if dtype and sized else None
        size = spec.scheme.nbytes if spec.scheme else size
        entry = by_dtype.setdefault(spec.dtype_text, dict.fromkeys(whole, 0))
        for totals in (whole, entry):
            totals["tensors"] += 1
            totals["count"] += 0 if sizes is None else math.prod(sizes)
        whole["bytes"] += size or 0
        entry["bytes"] = None if size is None or entry["bytes"] is None else entry["bytes"] + size
    return {**whole, "by_dtype": dict(sorted(by_dtype.items(), key=lambda e: -e[1]["count"]))}


def _port_to_dict(port: Port) -> dict[str, Any]:
    spec = port.spec
    axes = [str(axis) if isinstance(axis, Expr | Variadic) else axis for axis in spec.shape or ()]
    return {
        "name": port.name,
        "dtype": spec.dtype_text,
        "shape": None if spec.shape is None else axes,
        **extra_fields(spec),
        **({"scheme": spec.scheme.to_dict(math.prod(spec.sizes or ()))} if spec.scheme else {}),
        **({} if port.named else {"named": False}),
        **({"alias": port.alias} if port.alias not in (None, port.name) else {}),
    }


def _port_from_dict(entry: Mapping[str, Any]) -> Port:
    axes = entry["shape"]
    shape = None if axes is None else tuple(parse_axis(str(axis)) for axis in axes)
    spec = with_extra_fields(replace(parse_spec(entry["dtype"]), shape=shape), entry)
    if entry.get("scheme"):
        spec = replace(spec, scheme=Scheme.from_dict(entry["scheme"]))
    alias = entry.get("alias")
    return Port((str(entry["name"]),), spec, bool(entry.get("named", True)), alias and str(alias))

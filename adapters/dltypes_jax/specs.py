"""Specs to and from `jax.ShapeDtypeStruct` with symbolic shapes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import export

from dltypes.core.ports import nest
from dltypes.core.signature import Signature, limits_on_inputs, name_anonymous_dims
from dltypes.core.spec import TensorSpec
from dltypes.core.translate import check_extras, one_dtype, ranked_dims, warn_lost_limits
from dltypes.errors import SpecError, warn_lost
from dltypes.formats.jax.export import read_dim
from dltypes.symbolic.constraint import Comparison, Constraint, compare, simple_bound
from dltypes.symbolic.dim import Atom, Call, Dim, terms_of
from dltypes.symbolic.solve import simplify

_TARGET = "jax.ShapeDtypeStruct"
_FUNCTIONS = {"//": "floordiv", "%": "mod", "min": "min", "max": "max"}

# JAX refuses to mix dims of different scopes, so specs that are translated one by one share one.
_SHARED_SCOPE = export.SymbolicScope()
_anonymous = itertools.count()


def spec_to_native(spec: TensorSpec, name: str | None, mode: str) -> Any:
    return _struct(spec, _SHARED_SCOPE, mode)


def inputs_to_native(signature: Signature, mode: str) -> Any:
    signature = name_anonymous_dims(signature)
    limits = limits_on_inputs(signature, [*signature.constraints, *signature.assumed])
    warn_lost_limits((limit for limit in limits if not _constraint_texts(limit)), _TARGET)
    paths = (port.path for port in signature.inputs.entries)
    return nest(zip(paths, flat_inputs(signature, mode), strict=True))


def flat_inputs(signature: Signature, mode: str) -> list[Any]:
    """In the signature's order, with those of its limits that JAX can state."""
    signature = name_anonymous_dims(signature)
    limits = limits_on_inputs(signature, [*signature.constraints, *signature.assumed])
    texts = dict.fromkeys(text for limit in limits for text in _constraint_texts(limit))
    try:
        scope = export.SymbolicScope(list(texts))
    except ValueError as error:
        raise SpecError(f"JAX refuses these limits: {error}") from None
    return [_struct(spec, scope, mode) for spec in signature.inputs.values()]


def limits_of(value: Any) -> Sequence[Constraint]:
    dims = [dim for dim in getattr(value, "shape", ()) if export.is_symbolic_dim(dim)]
    found = []
    for limit in dims[0].scope._explicit_constraints if dims else ():
        if (difference := read_dim(str(limit.diff))) is not None:
            found.append(compare(difference, "==" if limit.cmp.name == "EQ" else ">="))
    return simplify(found)  # JAX adds `h == 4*(h//4)` to `h % 4 == 0`.


def _struct(spec: TensorSpec, scope: Any, mode: str) -> Any:
    check_extras(spec, _TARGET)
    dtype = one_dtype(spec, _TARGET)
    native = dtype.to("jax")
    narrowed = jax.dtypes.canonicalize_dtype(native, allow_extended_dtype=True)
    if mode != "jax-x64" and narrowed != native:
        warn_lost(f"{dtype}: it computes in {narrowed} unless jax_enable_x64 is set", "32-bit JAX")
    dims = [
        f"_dim{next(_anonymous)}" if d is None else _text(d) for d in ranked_dims(spec, _TARGET)
    ]
    try:
        return jax.ShapeDtypeStruct(export.symbolic_shape(", ".join(dims), scope=scope), native)
    except ValueError as error:
        raise SpecError(f"JAX refuses the shape of `{spec}`: {error}") from None


def _constraint_texts(limit: Constraint) -> list[str]:
    """The limit in JAX's syntax. JAX has no `or`, no `!=` and no dim of size 0."""
    _, low, _ = simple_bound(limit) or (None, None, None)
    if not isinstance(limit, Comparison) or limit.relation == "!=" or (low is not None and low < 1):
        return []
    if limit.relation == ">=":
        return [f"{_text(limit.expr)} >= 0"]
    # JAX uses an equation to rewrite its left side, which must be a single term.
    if len(limit.expr.terms) == 1:
        return [f"{_text(limit.expr)} == 0"]
    return [f"{_text(limit.expr)} >= 0", f"{_text(limit.expr)} <= 0"]


def _text(dim: Dim) -> str:
    def atom_text(atom: Atom) -> str:
        if not isinstance(atom, Call):
            return atom
        *firsts, text = map(_text, atom.args)
        for first in reversed(firsts):  # JAX's min and max take two arguments.
            text = f"{_FUNCTIONS[atom.op]}({first}, {text})"
        return text

    text = ""
    for monomial, value in terms_of(dim).items():
        factors = [str(abs(value))] if abs(value) != 1 or not monomial else []
        sign = " - " if value < 0 else " + " if text else ""
        text += sign + "*".join([*factors, *map(atom_text, monomial)])
    return text.strip() or "0"

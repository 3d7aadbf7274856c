"""Specs to and from ONNX value infos."""

from __future__ import annotations

from typing import Any

from onnx import helper

from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.core.translate import check_extras, dims_or_unranked, one_dtype, warn_lost_limits
from dltypes.symbolic.dim import Expr

_TARGET = "an ONNX value info"


def spec_to_native(spec: TensorSpec, name: str | None, mode: str) -> Any:
    check_extras(spec, _TARGET, supported=["optional", "sequence"])
    dtype, dims = one_dtype(spec, _TARGET).to("onnx"), dims_or_unranked(spec, _TARGET)
    shape = None if dims is None else [str(dim) if isinstance(dim, Expr) else dim for dim in dims]
    kind = helper.make_tensor_type_proto(dtype, shape)
    kind = helper.make_sequence_type_proto(kind) if spec.sequence else kind
    kind = helper.make_optional_type_proto(kind) if spec.optional else kind
    return helper.make_value_info(name or "input", kind)


def inputs_to_native(signature: Signature, mode: str) -> Any:
    warn_lost_limits(signature.constraints, _TARGET)
    return [spec_to_native(spec, name, mode) for name, spec in signature.inputs.items()]

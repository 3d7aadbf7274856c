"""A type checker and type-safe converter for deep learning.

The names in `__all__` are the public interface. Each is imported when it is first used.
"""

TYPE_CHECKING = False  # Importing it from `typing` would cost more than this whole module.

__version__ = "0.1.0"

if TYPE_CHECKING:
    from dltypes import testing
    from dltypes.annotations import typed
    from dltypes.casting.survey import CastReport
    from dltypes.converting.request import Conversion
    from dltypes.core.dtype import DType
    from dltypes.core.finding import ConversionError, Finding, Report
    from dltypes.core.signature import Signature
    from dltypes.core.spec import Quantization, TensorSpec
    from dltypes.errors import DLTypesError, LossWarning
    from dltypes.exchange.converter import cast_report, convert
    from dltypes.exchange.quantizing import dequantize, quantize
    from dltypes.exchange.specs import dtype, spec_of
    from dltypes.lowering.custom import register_lowering
    from dltypes.models import check, compare, convert_model, signature
    from dltypes.promotion.audit import audit
    from dltypes.promotion.diff import PromotionDiff, promote, promotion_diff
    from dltypes.tensors import spec

__all__ = [
    "CastReport",
    "Conversion",
    "ConversionError",
    "DLTypesError",
    "DType",
    "Finding",
    "LossWarning",
    "PromotionDiff",
    "Quantization",
    "Report",
    "Signature",
    "TensorSpec",
    "audit",
    "cast_report",
    "check",
    "compare",
    "convert",
    "convert_model",
    "dequantize",
    "dtype",
    "promote",
    "promotion_diff",
    "quantize",
    "register_lowering",
    "signature",
    "spec",
    "spec_of",
    "testing",
    "typed",
]

_HOMES = {
    "annotations": ("typed",),
    "casting.survey": ("CastReport",),
    "converting.request": ("Conversion",),
    "lowering.custom": ("register_lowering",),
    "core.dtype": ("DType",),
    "errors": ("DLTypesError", "LossWarning"),
    "core.finding": ("ConversionError", "Finding", "Report"),
    "core.signature": ("Signature",),
    "core.spec": ("Quantization", "TensorSpec"),
    "exchange.converter": ("cast_report", "convert"),
    "exchange.quantizing": ("dequantize", "quantize"),
    "models": ("check", "compare", "convert_model", "signature"),
    "promotion.audit": ("audit",),
    "promotion.diff": ("PromotionDiff", "promote", "promotion_diff"),
    "exchange.specs": ("dtype", "spec_of"),
    "tensors": ("spec",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "testing":
            return import_module(f"{__name__}.testing")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

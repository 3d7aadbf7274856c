"""A type checker and type-safe converter for deep learning.

The names in `__all__` are the public interface. Each is imported when it is first used.
"""

TYPE_CHECKING = False  # Importing it from `typing` would cost more than this whole module.

__version__ = "0.1.0"

if TYPE_CHECKING:
    from dltypes import testing
    from dltypes.annotations import typed
    from dltypes.casting.survey import CastReport
    from dltypes.checking import check
    from dltypes.converting import Conversion, convert_model
    from dltypes.converting.custom import register_lowering
    from dltypes.core.dtype import DType
    from dltypes.core.errors import ConversionError, DLTypesError, LossWarning
    from dltypes.core.finding import Finding, Report
    from dltypes.core.signature import Signature
    from dltypes.core.spec import Quantization, TensorSpec
    from dltypes.exchange import cast_report, convert
    from dltypes.exchange.quantizing import dequantize, quantize
    from dltypes.models import signature
    from dltypes.promotion.audit import audit
    from dltypes.promotion.diff import PromotionDiff, promote, promotion_diff
    from dltypes.tensors import dtype, spec, spec_of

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
    "checking": ("check",),
    "converting": ("Conversion", "convert_model"),
    "converting.custom": ("register_lowering",),
    "core.dtype": ("DType",),
    "core.errors": ("ConversionError", "DLTypesError", "LossWarning"),
    "core.finding": ("Finding", "Report"),
    "core.signature": ("Signature",),
    "core.spec": ("Quantization", "TensorSpec"),
    "exchange": ("cast_report", "convert"),
    "exchange.quantizing": ("dequantize", "quantize"),
    "models": ("signature",),
    "promotion.audit": ("audit",),
    "promotion.diff": ("PromotionDiff", "promote", "promotion_diff"),
    "tensors": ("dtype", "spec", "spec_of"),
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

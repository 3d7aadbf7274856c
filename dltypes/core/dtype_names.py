"""What each framework calls each dtype. This is data, so it answers with nothing installed."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from dltypes.core.dtype import DTYPES, DType
from dltypes.errors import AmbiguousDTypeError, SpecError, did_you_mean, excerpt


def numbered(names: str, start: int = 0) -> dict[int, DType]:
    """A file format's dtype codes, from canonical names in code order. `-` skips a code."""
    return {code: DTYPES[name] for code, name in enumerate(names.split(), start) if name != "-"}


def _spelled(prefix: str, names: str) -> dict[DType, str]:
    return {DTYPES[name]: prefix + name for name in names.split()}


ONNX_CODES = numbered(
    """float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64
    complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    uint4 int4 float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn""",
    start=1,
)
TENSORFLOW_CODES = numbered(
    """float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32
    bfloat16 qint16 quint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2
    float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2
    float4_e2m1fn""",
    start=1,
)

_STANDARD = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64
    complex64 complex128 """
_SHARED_FLOAT8 = "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu "
_ML_DTYPES_IN_JAX = (
    _SHARED_FLOAT8
    + """bfloat16 int1 int2 int4 uint1 uint2 uint4 float4_e2m1fn float6_e2m3fn float6_e3m2fn
    float8_e3m4 float8_e4m3 float8_e4m3b11fnuz """
)
_TORCH_ONLY = """float4_e2m1fn_x2 qint8 quint8 qint32 quint4x2 quint2x4
    bits1x8 bits2x4 bits4x2 bits8 bits16 """
# torch has these names, but cannot fill a tensor of them with values.
_TORCH_SHELLS = " ".join(f"int{bits} uint{bits}" for bits in range(1, 8))

_ONNX_IRREGULAR = {
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "float4_e2m1fn": "FLOAT4E2M1",
    "float6_e2m3fn": "FLOAT6E2M3",
    "float6_e3m2fn": "FLOAT6E3M2",
    "float8_e8m0fnu": "FLOAT8E8M0",
}
_SAFETENSORS = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float4_e2m1fn": "F4",
    "float6_e2m3fn": "F6_E2M3",
    "float6_e3m2fn": "F6_E3M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}

SPELLINGS: dict[str, dict[DType, str]] = {
    "numpy": {
        **_spelled("np.", _STANDARD + "float128 complex256 datetime64 timedelta64 void"),
        **_spelled("ml_dtypes.", _ML_DTYPES_IN_JAX + "float8_e5m3fnu complex32 bcomplex32"),
        DTYPES["string"]: "np.dtypes.StringDType()",
        DTYPES["object"]: "np.object_",
    },
    "torch": _spelled(
        "torch.", _STANDARD + _SHARED_FLOAT8 + "bfloat16 complex32 " + _TORCH_ONLY + _TORCH_SHELLS
    ),
    "jax": {
        **_spelled("jnp.", _STANDARD + _ML_DTYPES_IN_JAX),
        DTYPES["string"]: "np.dtypes.StringDType()",
        DTYPES["float0"]: "jax.dtypes.float0",
        DTYPES["key_fry"]: "key<fry>",
        DTYPES["key_rbg"]: "key<rbg>",
        DTYPES["key_unsafe_rbg"]: "key<urbg>",
    },
    "tensorflow": {
        dtype: f"tf.dtypes.experimental.{dtype}" if code >= 24 else f"tf.{dtype}"
        for code, dtype in TENSORFLOW_CODES.items()
    },
    "onnx": {
        dtype: "TensorProto." + _ONNX_IRREGULAR.get(dtype.name, dtype.name.replace("_", "").upper())
        for dtype in ONNX_CODES.values()
    },
    "cupy": {
        **_spelled("cupy.", _STANDARD),
        DTYPES["bool"]: "cupy.bool_",
        DTYPES["bfloat16"]: "ml_dtypes.bfloat16",
    },
    "safetensors": {DTYPES[name]: spelling for name, spelling in _SAFETENSORS.items()},
}

# A mode shares its framework's dtypes.
MODES = {
    "jax-x64": "jax",
    "jax-strict": "jax",
    "tensorflow-numpy": "tensorflow",
    "keras": "tensorflow",
}

# In its default mode.
NARROWED_BY_JAX = {
    DTYPES["int64"]: DTYPES["int32"],
    DTYPES["uint64"]: DTYPES["uint32"],
    DTYPES["float64"]: DTYPES["float32"],
    DTYPES["complex128"]: DTYPES["complex64"],
}

_PREFIXES = {"np": "numpy", "ml_dtypes": "numpy", "jnp": "jax", "tf": "tensorflow", "cp": "cupy"}
_WIDE_BY_DEFAULT = ("numpy", "cupy", "jax-x64", "tensorflow-numpy")
# name: (its reading in NumPy, its reading elsewhere)
_AMBIGUOUS = {
    "float": ("float64", "float32"),
    "int": ("int64", "int32"),
    "uint": ("uint64", "uint32"),
    "complex": ("complex128", "complex64"),
    "cfloat": ("complex128", "complex64"),
}
_NICKNAMES = {
    "half": "float16",
    "single": "float32",
    "double": "float64",
    "short": "int16",
    "long": "int64",
    "chalf": "complex32",
    "cdouble": "complex128",
    "bool_": "bool",
    "boolean": "bool",
    "str": "string",
}
_SHORT_STEMS = {
    "f": "float",
    "fp": "float",
    "bf": "bfloat",
    "i": "int",
    "u": "uint",
    "c": "complex",
}

_BY_NAME = {
    **{
        spelling.rpartition(".")[2].lower(): dtype
        for spellings in SPELLINGS.values()
        for dtype, spelling in spellings.items()
    },
    **{nickname: DTYPES[name] for nickname, name in _NICKNAMES.items()},
    **DTYPES,
}


def base_framework(framework: str) -> str:
    """`jax` for `jax-x64`, and so on. Refuses a name that is not a built-in framework."""
    base = MODES.get(framework, framework)
    if base not in SPELLINGS:
        known = [*SPELLINGS, *MODES]
        hint = did_you_mean(str(framework), known, "use one of " + ", ".join(known))
        raise SpecError(f"unknown framework `{framework}`", hint)
    return base


# Compiled here, since the `torch.compile` of 2.8 stumbles over the cache of `re`.
_SHORT, _RUNTIME_TYPE = re.compile(r"([a-z]+)(\d.*)"), re.compile(r"tensor\((\w+)\)")


def parse_dtype(text: str, framework: str | None = None) -> DType:
    """The dtype that a name stands for, in any framework's spelling and any letter case."""
    if framework is not None:
        base_framework(framework)
    name, spelled_for = _strip_framework(text.strip().lower())
    framework = spelled_for or framework
    if name in _AMBIGUOUS:
        wide, narrow = _AMBIGUOUS[name]
        if framework is None:
            raise AmbiguousDTypeError(
                f"`{text.strip()}` is ambiguous: {wide} in NumPy, "
                f"{narrow} in torch, JAX, TensorFlow and ONNX",
                f"write {narrow} or {wide}",
            )
        return DTYPES[wide if framework in _WIDE_BY_DEFAULT else narrow]
    if name not in _BY_NAME and (short := _SHORT.fullmatch(name)):
        name = _SHORT_STEMS.get(short[1], short[1]) + short[2]
    if name not in _BY_NAME:
        hint = did_you_mean(name, DTYPES, "dtypes have names such as float32, bf16 and int64")
        if family := [f"`{each}`" for each in DTYPES if each.startswith(f"{name}_")]:
            raise SpecError(f"there are several {name} dtypes", f"name one: {', '.join(family)}")
        raise SpecError(f"unknown dtype `{excerpt(text.strip())}`", hint)
    return _BY_NAME[name]


def _strip_framework(name: str) -> tuple[str, str | None]:
    if runtime_type := _RUNTIME_TYPE.fullmatch(name):
        return runtime_type[1], "onnx"
    if name.startswith("dt_"):
        return name[3:], "tensorflow"
    head, _, rest = name.partition(".")
    framework = "onnx" if head == "tensorproto" else _PREFIXES.get(head, head)
    if rest and framework in SPELLINGS:
        return rest.rpartition(".")[2], framework
    return name, None


def from_array_dtype(dtype: Any) -> DType:
    """The dtype behind a `numpy.dtype`, or behind one of JAX's key types."""
    if getattr(dtype, "names", None) == ("float0",):
        return DTYPES["float0"]
    if dtype.name in _BY_NAME:
        return _BY_NAME[dtype.name]
    family = {"U": "string", "S": "string", "T": "string", "M": "datetime64", "m": "timedelta64"}
    kind = getattr(dtype, "kind", None)
    if kind in family or dtype.name.startswith("void"):
        return DTYPES[family.get(kind or "", "void")]
    raise SpecError(f"dltypes does not know the dtype {dtype.name}", "upgrade dltypes")


def from_code(code: int, codes: dict[int, DType], framework: str) -> DType:
    if code not in codes:
        raise SpecError(
            f"{code} is not a dtype code of {framework} that dltypes knows",
            "if the code is newer than this release, upgrade dltypes",
        )
    return codes[code]


def code_of(dtype: DType, codes: dict[int, DType], framework: str) -> int:
    spelling(dtype, framework)
    return next(code for code, coded in codes.items() if coded is dtype)


def installed(module: Any, dtype: DType, attribute: str | None = None) -> Any:
    """The module's own object for the dtype, which another release or platform may lack."""
    if not hasattr(module, attribute or dtype.name):
        raise too_old(module.__name__, dtype)
    return getattr(module, attribute or dtype.name)


def too_old(package: str, dtype: DType) -> SpecError:
    return SpecError(f"the installed {package} has no {dtype}", "upgrade it")


def nearest(dtype: DType, candidates: Iterable[DType]) -> DType | None:
    """The smallest candidate that holds every value of `dtype`; one of the same kind if any."""
    kind = "integer" if dtype.kind == "quantized" else dtype.kind
    allowed = set(candidates)
    return min(
        (held for held in DTYPES.values() if held in allowed and held.holds(dtype)),
        key=lambda held: (held.kind != kind, held.bits, held.signed != dtype.signed),
        default=None,
    )


def substitute_in(framework: str, dtype: DType) -> DType | None:
    """What to use in a framework that lacks `dtype`."""
    shells = _TORCH_SHELLS.split() if framework == "torch" else []
    return nearest(dtype, (held for held in SPELLINGS[framework] if held.name not in shells))


def spelling(dtype: DType, framework: str) -> str:
    """The framework's name for `dtype`, or an error that names the nearest dtype it has."""
    if dtype not in SPELLINGS[framework]:
        raise lacks(framework, dtype, substitute_in(framework, dtype))
    return SPELLINGS[framework][dtype]


def lacks(framework: str, dtype: DType, substitute: DType | None) -> SpecError:
    if substitute is None:
        hint = "none of its dtypes holds every value"
        if dtype.kind == "complex" and dtype.element:
            hint += f", so keep the real and imaginary parts as two {dtype.element} tensors"
        elif dtype.name.startswith("key_"):
            hint = "`jax.random.key_data` gives a key's integers"
        elif dtype.name == "float128":
            hint += ", and float64 is the nearest that rounds"
    elif dtype.kind == "quantized":
        hint = f"{substitute} holds its integers, but the scale and zero point must be kept apart"
    else:
        hint = f"the nearest that holds every value is {substitute}"
    if framework == "torch" and dtype.name == "float4_e2m1fn":
        hint += ", and float4_e2m1fn_x2 packs it in pairs"
    return SpecError(f"{framework} has no {dtype}", hint)

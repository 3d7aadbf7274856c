"""Calls that have one name in several frameworks, and compute something else by default."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from dltypes.core.dtype import DType
from dltypes.promotion.rules import framework_of

Setting: TypeAlias = str | float


class Namesake(NamedTuple):
    """`spellings` has the code for each setting that the framework can be given."""

    default: Setting
    spellings: Mapping[Setting, str]


class Topic(NamedTuple):
    """`text` describes a setting. A layer is a user's own choice, also where a library calls it."""

    text: str
    frameworks: Mapping[str, Namesake]
    is_layer: bool = False
    applies: Callable[[DType], bool] = lambda _: True


def _by_argument(code: str, default: Setting, arguments: Mapping[Setting, object]) -> Namesake:
    return Namesake(default, {each: code.format(repr(given)) for each, given in arguments.items()})


def _by_number(text: str, **frameworks: tuple[str, float]) -> Topic:
    numbers: dict[Setting, object] = {number: number for _, number in frameworks.values()}
    found = {name: _by_argument(code, own, numbers) for name, (code, own) in frameworks.items()}
    return Topic(text, {"tensorflow": found["keras"], **found}, is_layer=True)


def _spread(op: str, long: str, factor: str) -> Topic:
    by_n: dict[Setting, object] = {"n": 0, "n - 1": 1}

    def scaled(code: str) -> Namesake:
        return Namesake("n", {"n": code, "n - 1": f"{code} * {factor}"})

    frameworks = {
        "torch": _by_argument(f"torch.{op}(x, correction={{}})", "n - 1", by_n),
        "jax": _by_argument(f"jnp.{op}(x, ddof={{}})", "n", by_n),
        "numpy": _by_argument(f"np.{op}(x, ddof={{}})", "n", by_n),
        "tensorflow": scaled(f"tf.math.reduce_{long}(x)"),
        "keras": scaled(f"keras.ops.{op}(x)"),
    }
    return Topic("divides by {}", frameworks)


EXACT, TANH = "the exact form", "the tanh approximation"
LOWER, MIDDLE = "the lower", "the mean"
SIZE, COUNT = "the size of each part", "the number of parts"
SHARP, SMOOTH = "without", "with"
FLOOR, CENTRE = "the first", "the middle"
_GELU: dict[Setting, object] = {EXACT: False, TANH: True}
_ANTIALIAS: dict[Setting, object] = {SHARP: False, SMOOTH: True}


def _median(module: str) -> Namesake:
    lower = f'{module}.quantile(x, 0.5, method="lower")'
    return Namesake(MIDDLE, {MIDDLE: f"{module}.median(x)", LOWER: lower})


def _split(module: str) -> Namesake:
    by_size = f"{module}.split(x, list(range(k, len(x), k)))"
    return Namesake(COUNT, {COUNT: f"{module}.split(x, k)", SIZE: by_size})


TOPICS: dict[str, Topic] = {
    "gelu": Topic(
        "is {}",
        {
            "torch": _by_argument(
                "F.gelu(x, approximate={})", EXACT, {EXACT: "none", TANH: "tanh"}
            ),
            "jax": _by_argument("jax.nn.gelu(x, approximate={})", TANH, _GELU),
            "tensorflow": _by_argument("tf.nn.gelu(x, approximate={})", EXACT, _GELU),
            "keras": _by_argument("keras.ops.gelu(x, approximate={})", TANH, _GELU),
        },
        is_layer=True,
    ),
    "var": _spread("var", "variance", "(n / (n - 1))"),
    "std": _spread("std", "std", "(n / (n - 1)) ** 0.5"),
    "median": Topic(
        "takes {} of two middle values",
        {
            "torch": Namesake(LOWER, {LOWER: "torch.median(x)", MIDDLE: "torch.quantile(x, 0.5)"}),
            "jax": _median("jnp"),
            "numpy": _median("np"),
            "keras": _median("keras.ops"),
        },
    ),
    "split": Topic(
        "takes a number as {}",
        {
            "torch": Namesake(SIZE, {SIZE: "torch.split(x, k)", COUNT: "torch.chunk(x, k)"}),
            "jax": _split("jnp"),
            "numpy": _split("np"),
            "keras": _split("keras.ops"),
            "tensorflow": Namesake(
                COUNT, {COUNT: "tf.split(x, k)", SIZE: "tf.split(x, len(x) // k)"}
            ),
        },
    ),
    "leaky_relu": _by_number(
        "has a slope of {}",
        torch=("F.leaky_relu(x, {})", 0.01),
        jax=("jax.nn.leaky_relu(x, {})", 0.01),
        tensorflow=("tf.nn.leaky_relu(x, {})", 0.2),
        keras=("keras.ops.leaky_relu(x, {})", 0.2),
    ),
    "layer_norm": _by_number(
        "has an epsilon of {}",
        torch=("torch.nn.LayerNorm(channels, eps={})", 1e-5),
        jax=("flax.linen.LayerNorm(epsilon={})", 1e-6),
        keras=("keras.layers.LayerNormalization(epsilon={})", 1e-3),
    ),
    "batch_norm": _by_number(
        "has an epsilon of {}",
        torch=("torch.nn.BatchNorm1d(channels, eps={})", 1e-5),
        jax=("flax.linen.BatchNorm(epsilon={})", 1e-5),
        keras=("keras.layers.BatchNormalization(epsilon={})", 1e-3),
    ),
    "group_norm": _by_number(
        "has an epsilon of {}",
        torch=("torch.nn.GroupNorm(groups, channels, eps={})", 1e-5),
        jax=("flax.linen.GroupNorm(groups, epsilon={})", 1e-6),
        keras=("keras.layers.GroupNormalization(groups, epsilon={})", 1e-3),
    ),
    "bilinear resize": Topic(
        "shrinks {} antialiasing",
        {
            "torch": _by_argument(
                'F.interpolate(x, size, mode="bilinear", antialias={})', SHARP, _ANTIALIAS
            ),
            "jax": _by_argument(
                'jax.image.resize(x, shape, "bilinear", antialias={})', SMOOTH, _ANTIALIAS
            ),
            "tensorflow": _by_argument("tf.image.resize(x, size, antialias={})", SHARP, _ANTIALIAS),
        },
        is_layer=True,
    ),
    "nearest resize": Topic(
        "takes {} pixel of those that it covers",
        {
            "torch": _by_argument(
                "F.interpolate(x, size, mode={})",
                FLOOR,
                {FLOOR: "nearest", CENTRE: "nearest-exact"},
            ),
            "jax": Namesake(
                CENTRE,
                {
                    CENTRE: 'jax.image.resize(x, shape, "nearest")',
                    FLOOR: "x[:, jnp.arange(h) * x.shape[1] // h]"
                    "[:, :, jnp.arange(w) * x.shape[2] // w]",
                },
            ),
            "tensorflow": Namesake(
                CENTRE,
                {
                    CENTRE: 'tf.image.resize(x, size, "nearest")',
                    FLOOR: "tf.compat.v1.image.resize_nearest_neighbor(x, size)",
                },
            ),
        },
        is_layer=True,
    ),
}


DIVISOR, DIVIDEND = "the divisor", "the dividend"
DOWN, TO_ZERO, UNROUNDED = "rounds down", "rounds toward zero", "keeps the fraction"
EVEN, AWAY = "to even", "away from zero"
EVERY_TIME, ONCE = "each time", "once"
_SIGN = "takes the sign of {}"
_MODULES = {"torch": "torch", "jax": "jnp", "numpy": "np", "tensorflow": "tf", "keras": "keras.ops"}
_REMAINDERS: dict[str, dict[Setting, str]] = {
    **{
        name: {DIVISOR: f"{module}.remainder(x, y)", DIVIDEND: f"{module}.fmod(x, y)"}
        for name, module in _MODULES.items()
    },
    "tensorflow": {DIVISOR: "tf.math.mod(x, y)", DIVIDEND: "tf.truncatemod(x, y)"},
    "keras": {
        DIVISOR: "keras.ops.mod(x, y)",
        DIVIDEND: "keras.ops.sign(x) * keras.ops.mod(abs(x), abs(y))",
    },
    "onnx": {DIVISOR: "Mod(x, y)", DIVIDEND: "Mod<fmod=1>(x, y)"},
}
_FLOORED = {name: Namesake(DIVISOR, spellings) for name, spellings in _REMAINDERS.items()}


def _rounding(module: str) -> Namesake:
    away = f"{module}.sign(x) * {module}.floor(abs(x) + 0.5)"
    return Namesake(EVEN, {EVEN: f"{module}.round(x)", AWAY: away})


def _quotient(module: str) -> Namesake:
    whole = f"{module}.sign(x) * {module}.sign(y) * (abs(x) // abs(y))"
    return Namesake(UNROUNDED, {UNROUNDED: f"{module}.divide(x, y)", TO_ZERO: whole})


# These part only on some values, and are named only if the call had such values.
VALUE_TOPICS: dict[str, Topic] = {
    "remainder": Topic(
        _SIGN,
        {
            **_FLOORED,
            # For floats, ONNX has only C's remainder.
            "onnx": Namesake(
                DIVIDEND,
                {
                    DIVIDEND: "Mod<fmod=1>(x, y)",
                    DIVISOR: "Mod<fmod=1>(Add(Mod<fmod=1>(x, y), y), y)",
                },
            ),
        },
        applies=lambda dtype: dtype.kind == "floating",
    ),
    "floor_divide": Topic(
        "{}",
        {
            **{name: Namesake(DOWN, {DOWN: "x // y"}) for name in _MODULES},
            "onnx": Namesake(TO_ZERO, {TO_ZERO: "Div(x, y)", DOWN: "Div(Sub(x, Mod(x, y)), y)"}),
        },
        applies=lambda dtype: dtype.kind == "integer" and bool(dtype.signed),
    ),
    "fmod": Topic(
        _SIGN,
        {
            **_FLOORED,
            **{
                name: Namesake(DIVIDEND, {DIVIDEND: _REMAINDERS[name][DIVIDEND]})
                for name in ("torch", "jax", "numpy")
            },
        },
    ),
    "lax.rem": Topic(
        _SIGN, {**_FLOORED, "jax": Namesake(DIVIDEND, {DIVIDEND: "jax.lax.rem(x, y)"})}
    ),
    "lax.div": Topic(
        "{}",
        {
            **{name: _quotient(module) for name, module in _MODULES.items()},
            "torch": Namesake(
                UNROUNDED,
                {UNROUNDED: "torch.div(x, y)", TO_ZERO: 'torch.div(x, y, rounding_mode="trunc")'},
            ),
            "jax": Namesake(TO_ZERO, {TO_ZERO: "jax.lax.div(x, y)"}),
        },
    ),
    "lax.round": Topic(
        "rounds a half {}",
        {
            **{name: _rounding(module) for name, module in _MODULES.items()},
            "jax": Namesake(AWAY, {AWAY: "jax.lax.round(x)"}),
            "onnx": Namesake(
                EVEN, {EVEN: "Round(x)", AWAY: "Mul(Sign(x), Floor(Add(Abs(x), 0.5)))"}
            ),
        },
    ),
    "at[].add": Topic(
        "adds {} at an index that repeats",
        {
            "jax": Namesake(EVERY_TIME, {EVERY_TIME: "x.at[i].add(y)"}),
            "numpy": Namesake(ONCE, {ONCE: "x[i] += y", EVERY_TIME: "np.add.at(x, i, y)"}),
            "torch": Namesake(
                ONCE, {ONCE: "x[i] += y", EVERY_TIME: "x.index_put_((i,), y, accumulate=True)"}
            ),
        },
    ),
}
_STRIDED = {
    "torch": "pads both sides alike",
    "keras": 'with a stride and "same", may pad the end more than the beginning',
}


def defaults_of(op: str, modes: Iterable[str], dtypes: Iterable[DType]) -> dict[str, str]:
    """What the op does in each of these frameworks on such dtypes, if they disagree."""
    topic = TOPICS.get(op) or VALUE_TOPICS.get(op) or Topic("", {})
    known = {name: topic.text.format(own.default) for name, own in topic.frameworks.items()}
    known = _STRIDED if op in ("conv", "max_pool") else known
    texts = {name: known[name] for name in map(framework_of, modes) if name in known}
    return texts if len(set(texts.values())) > 1 and any(map(topic.applies, dtypes)) else {}

"""Products, windows and transforms, and the layers that are made of them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from tests.sweeps.jax_cases.table import (
    FLOAT32,
    FLOATS,
    NUMBERS,
    WIDE,
    finite,
    finite_weights,
    summing,
)
from tests.sweeps.operands import EVERY, channels, data, mask, weights

X, IMAGE = data(6, 5), channels(2, 4, 7, 6, axis=1)

summing("matmul", "dot_general", (*NUMBERS, "bool"), lambda a, b: (a @ b.T, a @ b[0]), X, X)
summing(
    "batched matmul",
    "dot_general",
    WIDE,
    lambda a, b: jnp.einsum("bij,bkj->bki", a, b),
    data(2, 6, 5),
    data(2, 3, 5),
)
summing("outer product", "dot_general", FLOATS, lambda a: jnp.einsum("i,j->ij", a, a), EVERY)
summing(
    "wider products",
    "dot_general",
    ("int8", "uint8", "int16"),
    lambda a, b: jnp.matmul(a, b.T, preferred_element_type="int32"),
    X,
    X,
)
summing(
    "float32 products",
    "dot_general",
    ("float16", "int8"),
    lambda a, b: jnp.matmul(a, b.T, preferred_element_type="float32"),
    X,
    X,
)


def convolutions(x, kernel):
    dilated = lax.conv_general_dilated(x, kernel, (1, 2), [(2, -1), (0, 3)], rhs_dilation=(2, 1))
    grouped = lax.conv_general_dilated(x, kernel[:, :2], (1, 1), "VALID", feature_group_count=2)
    return lax.conv(x, kernel, (2, 2), "SAME"), dilated, grouped


def transposed(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), [(2, 1), (1, 3)], lhs_dilation=(2, 3))


KERNEL = weights(2, 4, 3, 2)
summing(
    "conv",
    "convolution dynamic_conv",
    (*FLOATS, "int32", "int64", "int8"),
    convolutions,
    IMAGE,
    KERNEL,
    defined=finite_weights,
)
summing(
    "transposed conv",
    "convolution",
    (*FLOATS, "int32"),
    transposed,
    IMAGE,
    KERNEL,
    defined=finite_weights,
)


def pools(combine, start):
    def call(x):
        initial = np.array(start(x.dtype), x.dtype)
        window = (x, initial, combine, (1, 1, 3, 2))
        return (
            lax.reduce_window(*window, (1, 1, 2, 2), "SAME"),
            lax.reduce_window(*window, (1, 1, 1, 1), "VALID", window_dilation=(1, 1, 2, 1)),
            lax.reduce_window(*window, (1, 1, 1, 2), [(0, 0), (0, 0), (3, 0), (1, 1)]),
        )

    return call


def lowest(dtype):
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


def highest(dtype):
    return np.inf if dtype.kind == "f" else np.iinfo(dtype).max


POOLED = (*FLOATS, "int32", "uint64", "int8")
summing("max pool", "reduce_window", POOLED, pools(lax.max, lowest), IMAGE)
summing("min pool", "reduce_window", POOLED, pools(lax.min, highest), IMAGE)
summing("sum pool", "reduce_window", POOLED, pools(lax.add, lambda _: 0), IMAGE)
summing("product pool", "reduce_window", WIDE, pools(lax.mul, lambda _: 1), IMAGE)


def spectra(x):
    found = [jnp.fft.fft(x), jnp.fft.rfft(x, 8), jnp.fft.ifft2(x)]
    return [abs(z) + abs(z).max() for z in found], jnp.fft.irfft(x) + abs(x).max()


# A transform's error goes by its largest value, and which parts an infinity spoils is open.
summing("fft", "fft", WIDE, spectra, weights(6, 5), defined=finite)


def attention(q, k, v, allowed):
    return nn.dot_product_attention(q, k, v, mask=allowed[None, None])


for name in ("softmax", "log_softmax"):
    function = getattr(nn, name)
    summing(name, "", FLOATS, lambda x, f=function: (f(x), f(x, 0)), X)
    summing(
        f"{name} of edges",
        "",
        FLOATS,
        lambda a, b, f=function: f(jnp.stack([a, b], 1)),
        EVERY,
        EVERY,
    )
    summing(
        f"masked {name}",
        "",
        FLOATS,
        lambda x, m, f=function: (
            f(x, where=m),
            f(jnp.where(m, x, -np.inf)),
            f(jnp.where(m, x, jnp.finfo(x.dtype).min)),
        ),
        X,
        mask(6, 5),
    )
summing(
    "attention",
    "",
    FLOAT32,
    attention,
    *[weights(1, 6, 2, 4)] * 3,
    mask(6, 6),
    may_be_dynamic=False,
)
summing("logsumexp", "", FLOATS, lambda x: nn.logsumexp(x, 1), X)
summing("standardize", "", WIDE, nn.standardize, X)
summing("norm", "", FLOATS, lambda x: jnp.linalg.norm(x, axis=1), X)
summing(
    "resize",
    "",
    FLOAT32,
    lambda x: [jax.image.resize(x, (9, 3), how) for how in ("nearest", "linear", "cubic")],
    X,
)
summing("gradients", "", WIDE, jax.grad(lambda x: nn.log_softmax(nn.gelu(x))[::2, 1].sum()), X)

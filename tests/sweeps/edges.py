"""The values at which an op's translation goes wrong, and what counts as its right result."""

import numpy as np

RELATIVE = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-10}
# A result may be off by this many times what rounding alone does to the framework's own.
NOISES = 16

_MAGNITUDES = """0 1e-30 1e-20 1e-10 1e-7 1e-5 1e-3 0.1 0.3 0.5 0.999 1 1.001 1.5 2 2.5 3 5 6 8 10
    14 17 20 30 50 88 100 1e3 1e4 16777216 3e9 1e10 1e20 1e30 inf""".split()
_WHOLE = [0, 1, 2, 3, 5, 7, 31, 64, 100, 2**24 + 1, 1700000000, 1700000050, 2**31 + 5, 2**53 + 1]
_TIES = [-2, -1, -0.5, -0.0, 0, 0, 0.5, 1, 1, 1.5, 2.5]

FLOAT_KINDS = ("wide", "large", "tiny", "offset", "ties", "zeros", "nan", "inf", "-inf")
WHOLE_KINDS = ("ties", "zeros", "negative", "2^24", "2^31", "2^53")


def every_edge(dtype):
    """For an elementwise op. The lowest integer is left out: divided by -1, it ends the process."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        sizes = np.array(_MAGNITUDES, float)
        tiny, huge = float(np.finfo(dtype).tiny), float(np.finfo(dtype).max)
        sizes = sizes[(sizes == 0) | np.isinf(sizes) | ((sizes >= tiny) & (sizes <= huge))]
        return np.array([*sizes, *-sizes, np.nan], dtype)
    limits = np.iinfo(dtype)
    both = {sign * size for size in (*_WHOLE, limits.max) for sign in (1, -1)}
    return np.array(sorted(n for n in both if limits.min <= n <= limits.max), dtype)


def filled(like, kind, random):
    """An array of that shape and dtype, with values of one kind. One of bools is a mask."""
    shape, dtype = like.shape, like.dtype
    if dtype.kind == "b":
        return _mask(shape, kind, random)
    values = (_floats if dtype.kind == "f" else _integers)(shape, dtype, kind, random)
    return np.asarray(values).astype(dtype)


def _mask(shape, kind, random):
    if kind in ("zeros", "large"):
        return np.full(shape, kind == "large")
    rows = random.random((*shape[:-1], 1)[: len(shape)]) < 0.7  # Some rows are wholly masked.
    return np.asarray((random.random(shape) < 0.5) & rows)


def _floats(shape, dtype, kind, random):
    normal, is_half = random.standard_normal(shape), dtype.itemsize == 2
    match kind:
        case "wide":
            return normal * 10 ** random.uniform(-2, 1 if is_half else 2, shape)
        case "large":
            return normal * (30 if is_half else 1e5)
        case "tiny":
            return normal * (1e-2 if is_half else 1e-9)
        case "offset":
            return normal + (10 if is_half else 1000)
        case "ties":
            return random.choice(_TIES, shape)
        case "zeros":
            return np.zeros(shape)
        case "-inf":
            return np.where(_mask(shape, kind, random), normal, -np.inf)
    few = random.random(shape) < min(0.3, 3 / max(np.size(normal), 1))
    return np.where(few, np.nan if kind == "nan" else np.inf * normal, normal)


def _integers(shape, dtype, kind, random):
    small, limits = random.integers(-3, 4, shape), np.iinfo(dtype)
    signs = random.choice([1, 1, -1] if limits.min else [1], shape)
    if kind.startswith("2^"):
        return signs * (min(2 ** int(kind[2:]), limits.max - 8, 2**62) + small)
    if kind == "negative":
        return signs * random.integers(1, 100, shape)
    return np.zeros(shape) if kind == "zeros" else signs * np.abs(small)


def rounding_noise(run, arrays, results):
    """For each float result, how far rounding alone moves it: the framework's error against its own
    float64, and the change when each input moves by one rounding. Also the float64 results.

    `run` takes and returns lists of arrays. A jump, as of `floor` at a whole number, is no noise,
    so only the lesser change of two opposite moves counts.
    """
    random = np.random.default_rng(0)
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    exact = run(wide)

    def change(moves, sign):
        pairs = zip(wide, moves, strict=True)
        moved = run([np.asarray(x * (1 + sign * by)) if by is not None else x for x, by in pairs])
        return list(map(_distance, exact, moved))

    noises = list(map(_distance, exact, results))
    for _ in range(3):
        moves = [
            float(np.finfo(x.dtype).eps) * random.choice([-2, -1, 1, 2], x.shape)
            if x.dtype.kind == "f"
            else None
            for x in arrays
        ]
        noises = list(map(np.maximum, noises, map(np.minimum, change(moves, 1), change(moves, -1))))
    return noises, exact


def _distance(a, b):
    if a.shape != b.shape or a.dtype.kind != "f":
        return 0.0
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(a.astype(np.float64) - b), nan=0, posinf=0)


def with_nan_for_infinity(expected, actual):
    """The result, with NaN where it is infinite and NaN is expected."""
    if expected.shape != actual.shape or actual.dtype.kind != "f":
        return actual
    return np.where(np.isnan(expected) & np.isinf(actual), expected, actual)


def fault(expected, actual, noise=0.0, exact=None):
    """What is wrong with a result, if anything. The tolerance is relative to each value alone, so
    a tail that is right only in absolute terms fails. `exact` is the result in float64."""
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"{actual.dtype}{list(actual.shape)} for {expected.dtype}{list(expected.shape)}"
    right = expected == actual
    if expected.dtype.kind == "f":
        with np.errstate(all="ignore"):
            # Kernels may flush what is near the least normal value.
            floor = 64 * float(np.finfo(expected.dtype).tiny) + NOISES * noise
            for each in (expected, expected if exact is None else exact.astype(expected.dtype)):
                if each.shape == actual.shape:
                    want, have = each.astype(np.float64), actual.astype(np.float64)
                    allowed = RELATIVE[expected.dtype.name] * np.abs(want) + floor
                    right = right | (np.abs(have - want) <= allowed) & np.isfinite(want)
                    right = right | (want == have) | (np.isnan(want) & np.isnan(have))
    if np.all(right):
        return None
    at = tuple(map(int, np.argwhere(~right)[0]))
    return f"{int(np.sum(~right))} of {expected.size}; at {at} {actual[at]} for {expected[at]}"

"""For each clause, models that leak at the node `bad`, and their twins that do not."""

import numpy as np

from tests.precision.nets import model_of, normal

INDEPENDENT, CAUSAL = 'independent = ["batch"]', 'causal = ["seq"]'
PADDING, CACHE = 'padding = { mask = "seq" }', 'cache = { "past.*" = "present.*" }'
X, Y = "float[batch, seq, 8] x", "float[batch, seq, 8] y"
CONSTANTS = {
    **{f"i{n}".replace("-", "m"): [n] for n in range(-1, 4)},
    **{f"s{n}": np.array(n) for n in range(3)},
    "end": [1 << 62],
    "low": -1e9,
    "zero": 0.0,
    "one": 1.0,
    "w": (8, 8),
    "v": (8, 8),
    "kernel": (8, 8, 3),
    "cell": normal(1, 8, 8) / 3,
    "cells": normal(2, 8, 8) / 3,
    "table": normal(100, 8),
    "flat": [-1, 8],
}


def net(inputs, outputs, body):
    """`h` is the input after one harmless layer, and `z` goes through another to `y`."""
    text = (
        f"g ({inputs}) => ({outputs}) {{ p = MatMul(x, w)  h = Tanh(p)  {body}  y = MatMul(z, v) }}"
    )
    words = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    model = model_of(text, **{name: x for name, x in CONSTANTS.items() if name in words})
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def pairs(inputs, outputs, **bodies):
    """In a body, `{a|b}` is `a` in the one that leaks, and `b` in its twin."""

    def chosen(body, side):
        head, *rest = body.split("{")
        ends = (part.split("}") for part in rest)
        return head + "".join(choice.split("|")[side] + tail for choice, tail in ends)

    return {
        n: [net(inputs, outputs, chosen(b, side)) for side in (0, 1)] for n, b in bodies.items()
    }


SCORES = "k = Transpose<perm = [0, 2, 1]>(h)  scores = MatMul(h, k)"
# The position of each query, and of each key.
PLACES = """shape = Shape(x)  n = Gather(shape, s1)  keys = Range(s0, n, s1)
    queries = Unsqueeze(keys, i1)"""
ROWS = pairs(
    X,
    Y,
    softmax="bad = Softmax<axis = {0|2}>(h)  z = Relu(bad)",
    mean="bad = ReduceMean(h, {i0|i1})  z = Sub(h, bad)",
    scale="""{q, bad, point = DynamicQuantizeLinear(h)  z = DequantizeLinear(q, bad, point)|
        a = Abs(h)  peak = ReduceMax(a, im1)  z = Div(h, peak)}""",
    reshape="""shape = Shape(h)  t = Transpose<perm = [{1, 0, 2|0, 1, 2}]>(h)  f = Reshape(t, flat)
        g = MatMul(f, w)  bad = Reshape(g, shape)  z = Relu(bad)""",
    recurrent="""t = Transpose<perm = [{0, 1, 2|1, 0, 2}]>(h)
        bad = RNN<hidden_size = 8>(t, cell, cell)
        s = Squeeze(bad, i1)  z = Transpose<perm = [{0, 1, 2|1, 0, 2}]>(s)""",
    first_row="""shape = Shape(h)  n = Gather(shape, s0)  rows = Range(s0, n, s1)
        first = {Equal|GreaterOrEqual}(rows, s0)  a = Unsqueeze(first, i1)  b = Unsqueeze(a, i1)
        bad = Where(b, h, zero)  z = Relu(bad)""",
    count="""shape = Shape(h)  n = Gather(shape, {s0|s1})  f = Cast<to = 1>(n)  bad = Div(h, f)
        z = Relu(bad)""",
)
POSITIONS = pairs(
    X,
    Y,
    no_mask=f"""{SCORES}  {PLACES}  seen = LessOrEqual(keys, queries)
        masked = Where(seen, scores, {{scores|low}})  bad = Softmax(masked)  z = MatMul(bad, h)""",
    one_ahead=f"""{SCORES}  {PLACES}  reach = Add(queries, {{s1|s0}})
        seen = LessOrEqual(keys, reach)
        masked = Where(seen, scores, low)  bad = Softmax(masked)  z = MatMul(bad, h)""",
    convolution="""t = Transpose<perm = [0, 2, 1]>(h)  bad = Conv<pads = [{1, 1|2, 0}]>(t, kernel)
        z = Transpose<perm = [0, 2, 1]>(bad)""",
    mean="bad = ReduceMean(h, {i1|i2})  z = Sub(h, bad)",
    reverse_sum="bad = CumSum<reverse = {1|0}>(h, s1)  z = Tanh(bad)",
    both_ways="""t = Transpose<perm = [1, 0, 2]>(h)
        bad = RNN<hidden_size = 8{, direction = "bidirectional"|}>(t, {cells, cells|cell, cell})
        s = ReduceSum<keepdims = 0>(bad, i1)  z = Transpose<perm = [1, 0, 2]>(s)""",
)
MASKED = f"{X}, int64[batch, seq] mask"
SHOWN = "m = Cast<to = 1>(mask)  shown = Unsqueeze(m, i2)  hidden = Mul(h, shown)"
PADDED = pairs(
    MASKED,
    Y,
    no_mask=f"""{SCORES}  b = Cast<to = 9>(mask)  seen = Unsqueeze(b, i1)
        masked = Where(seen, scores, {{scores|low}})  bad = Softmax(masked)  z = MatMul(bad, h)""",
    mask_times=f"""{SCORES}  b = Cast<to = 9>(mask)  seen = Unsqueeze(b, i1)
        masked = Where(seen, scores, {{zero|low}})  weights = Softmax(masked)
        bad = MatMul(weights, h)  z = Relu(bad)""",
    convolution=f"""{SHOWN}  t = Transpose<perm = [0, 2, 1]>({{h|hidden}})
        bad = Conv<pads = [1, 1]>(t, kernel)  z = Transpose<perm = [0, 2, 1]>(bad)""",
) | pairs(
    MASKED,
    "float[batch, 8] y",
    mean=f"""{SHOWN}  {{bad = ReduceMean<keepdims = 0>(hidden, i1)  z = Relu(bad)|
        s = ReduceSum<keepdims = 0>(hidden, i1)  n = ReduceSum(m, i1)  z = Div(s, n)}}""",
    maximum=f"""{SHOWN}  b = Cast<to = 9>(shown)  masked = Where(b, h, low)
        bad = ReduceMax<keepdims = 0>({{h|masked}}, i1)  z = Relu(bad)""",
)


def decoder(start="n_past", reach="queries", joined='"past.k", e', kept="all", scale="one"):
    body = f"""shape = Shape(x)  n = Gather(shape, s1)  cached = Shape("past.k")
        n_past = Gather(cached, s1)  total = Add(n, n_past)  stop = Add({start}, n)
        places = Range({start}, stop, s1)  rows = Gather(table, places)  e = Add(h, rows)
        all = Concat<axis = 1>({joined})  doubled = Add(all, all)  "present.k" = Identity({kept})
        k = Transpose<perm = [0, 2, 1]>(all)  raw = MatMul(e, k)  f = Cast<to = 1>(n)
        scores = Div(raw, {scale})  keys = Range(s0, total, s1)  own = Range(n_past, total, s1)
        queries = Unsqueeze(own, i1)  local = Sub(queries, n_past)
        seen = LessOrEqual(keys, {reach})
        masked = Where(seen, scores, low)  weights = Softmax(masked)  z = MatMul(weights, all)"""
    outputs = f'{Y}, float[batch, ?, 8] "present.k"'
    return net(f'{X}, float[batch, past, 8] "past.k"', outputs, body)


# name: the model, and the node where it first parts from the whole sequence
DRIFTING = {
    "positions restart": (decoder(start="s0"), "e"),
    "the mask ignores the cache": (decoder(reach="local"), "masked"),
    "new keys come first": (decoder(joined='e, "past.k"'), "all"),
    "the cache is scaled": (decoder(kept="doubled"), "all"),
    "scaled by the step's length": (decoder(scale="f"), "scores"),
}

"""Seeded random graphs against ONNX Runtime, over a grid of sizes."""

import random

import pytest

from tests.support.graphs import parsed
from tests.support.proofs import assert_exact
from tests.support.releases import since

INPUTS = {"x": "float[1, n, m]", "y": "float[1, m, k]"}


def step(pick, a, b, out):
    """One operation, from tensors of rank 3 to another. `{t}` is a prefix for temporaries."""
    axis, small = pick([1, 2]), pick([1, 2, 3])
    start, end = pick([0, 1, 2, -1, -3]), pick([2, 4, -1, -2, 2**63 - 1])
    pads = [0, pick([0, 1, 2]), pick([0, -1, 1]), 0, pick([0, 1]), pick([0, 2])]
    size = f"{{t}}s = Shape<start={axis}, end={axis + 1}>({b})"
    return pick([
        f"{out} = Add({a}, {b})",
        f"{out} = Mul({a}, W(1, {pick([1, 4])}, {pick([1, 3])}))",
        f"{out} = MatMul({a}, {b})",
        f"{out} = Concat<axis={axis}>({a}, {b})",
        f"{out} = Transpose<perm=[0, 2, 1]>({a})",
        f"{out} = Slice({a}, [{start}], [{end}], [{axis}], [{small}])",
        f"{out} = Slice({a}, [-1], [{-(2**63)}], [{axis}], [-{small}])",
        f"{size} {out} = Slice({a}, [0], {{t}}s, [{pick([1, 2])}])",
        f"{size} {{t}}d = Div({{t}}s, {small}) {out} = Slice({a}, {{t}}d, [99], [{axis}])",
        f"{size} {{t}}r = Concat<axis=0>([1], {{t}}s, [-1]) {out} = Reshape({a}, {{t}}r)",
        f"{size} {{t}}e = Concat<axis=0>([1, 1], {{t}}s) {out} = Expand({a}, {{t}}e)",
        f"{size} {{t}}q = Squeeze({{t}}s) {{t}}i = Range(0, {{t}}q, {small}) "
        f"{out} = Gather<axis={axis}>({a}, {{t}}i)",
        f"{out} = Reshape({a}, {pick([[1, -1, 2], [0, 0, -1], [1, 3, -1], [0, 1, -1]])})",
        f"{out} = Pad({a}, {pads})",
        f"{out} = Tile({a}, [1, {small}, {pick([1, 2])}])",
        f"{out} = ReduceSum({a}, [{axis}])",
        f"{out} = MaxPool<kernel_shape=[{small}], strides=[2], ceil_mode={pick([0, 1])}>({a})",
        f"{{t}}c = ReduceSum({a}, [1]) "
        f"{out} = Conv<strides=[{small}], pads=[{pick([0, 1])}, 1]>({{t}}c, W(2, 1, 3))",
        f"{{t}}c = ReduceSum({a}, [1]) "
        f"{out} = ConvTranspose<strides=[2]>({{t}}c, W(1, 1, {small}))",
        f"{out} = Resize({a}, , [1.0, 1.0, {pick([2.0, 0.5, 1.5])}])",
        f"{out}, {{t}}o = Split<axis={axis}, num_outputs=2>({a})",
        f"{out}, {{t}}o = TopK<axis={axis}>({a}, [{small}])",
    ]).replace("{t}", f"{out}_")  # fmt: skip


def random_graph(seed):
    pick, names, lines = random.Random(seed).choice, list(INPUTS), []
    for index in range(pick([2, 3, 4, 5])):
        lines.append(step(pick, pick(names[-2:]), pick(names), f"v{index}"))
        names.append(f"v{index}")
    return parsed(", ".join(f"{spec} {name}" for name, spec in INPUTS.items()), " ".join(lines))


@pytest.mark.parametrize("part", range(4))
@since("onnxruntime", "1.32", "its ops and its checks of their shapes")
def test_constraints_and_shapes_are_those_of_the_runtime(part, sample_size):
    failures = {}
    for seed in range(part, sample_size(100, 3000), 4):
        try:
            assert_exact(random_graph(seed), [1, 2, 3, 4, 6], whole=True)
        except AssertionError as error:
            failures[seed] = str(error)[:900]
    assert "\n".join(f"seed {seed}: {error}" for seed, error in failures.items()) == ""

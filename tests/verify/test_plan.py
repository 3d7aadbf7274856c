import numpy as np
import pytest
import torch

from dltypes import signature
from dltypes.inference.signatures import tracing_from
from dltypes.verify.inputs import InputGenerator
from dltypes.verify.plan import plan
from dltypes_torch.sources import open_live
from tests.support.expressions import python_value
from tests.support.models import module


@pytest.mark.parametrize(
    ("require", "edges"),
    [
        ([], {1}),
        (["n <= 512"], {1, 512}),
        (["32 <= n <= 100", "n % 16 == 0"], {32, 96}),
        (["n >= b + 5", "n*b <= 60"], {6}),
        (["n == 8 or n == 224"], {8, 224}),
    ],
)
def test_sizes_stay_within_the_limits_and_reach_their_edges(require, edges):
    cases = [case.sizes for case in plan(signature(inputs=["f32[b, n]"], require=require), {})]
    assert all(python_value(limit, sizes) for limit in require for sizes in cases)
    assert edges <= {sizes["n"] for sizes in cases}
    assert 1 in {sizes["b"] for sizes in cases}
    assert min(len({sizes[name] for sizes in cases}) for name in "bn") >= 2


def test_a_huge_limit_is_not_run():
    cases = plan(signature(inputs=["f32[a, b, 4096]"], require=["a <= 1000000", "b <= 2000"]), {})
    assert max(case.sizes["a"] * case.sizes["b"] for case in cases) * 4096 <= 1 << 25


def test_made_up_values_are_valid_for_the_tables_and_masks_that_they_feed():
    def forward(self, ids, kinds, picks, attention_mask):
        rows = self.words(ids.view(-1)) + self.kinds(kinds.long().flatten())
        return rows[:, picks].sum() * attention_mask

    model = module(forward, words=torch.nn.Embedding(1000, 3), kinds=torch.nn.Embedding(2, 3))
    inputs = {
        "ids": "i64[b, n]",
        "kinds": "i8[b, n]",
        "picks": "i64[n]",
        "attention_mask": "f32[b, n]",
    }
    with open_live(model, tracing_from(inputs, (), None)) as source:
        feeds = InputGenerator(signature(inputs=inputs), source).make({"b": 50, "n": 200})
    ranges = {name: (array.min(), array.max()) for name, array in feeds.items()}
    assert ranges == {"ids": (0, 999), "kinds": (0, 1), "picks": (0, 2), "attention_mask": (0, 1)}
    mask = feeds["attention_mask"]
    assert mask[:, 0].all()
    assert (np.diff(mask) <= 0).all()

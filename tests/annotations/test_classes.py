from __future__ import annotations

from typing import Annotated, NamedTuple

import pytest
import torch

from dltypes import DLTypesError, typed


def test_a_named_tuple_is_checked_when_it_is_made():
    @typed
    class Batch(NamedTuple):
        x: Annotated[torch.Tensor, "float32[n, 2]"]
        y: Annotated[torch.Tensor, "float32[n]"]

    assert Batch(torch.ones(3, 2), y=torch.ones(3)).y.shape == (3,)
    with pytest.raises(TypeError, match="axis 0 is 4, not 3"):
        Batch(torch.ones(3, 2), torch.ones(4))


def test_a_class_has_its_methods_checked():
    @typed
    class Double(torch.nn.Module):
        def forward(self, x: Annotated[torch.Tensor, "float32[n]"]):
            return x * 2

    assert Double()(torch.ones(1)) == 2
    with pytest.raises(TypeError, match=r"Double.forward\(\): x is float32\[1, 1\]"):
        Double()(torch.ones(1, 1))


def test_the_result_gives_the_symbols_of_an_argument():
    @typed
    def grid(
        x: Annotated[torch.Tensor, "float32[h*w]"],
    ) -> Annotated[torch.Tensor, "float32[h, w]"]:
        return x[:4].reshape(2, 2)

    for run in (grid, torch.compile(grid, backend="eager", fullgraph=True)):
        assert run(torch.ones(4)).shape == (2, 2)
    with pytest.raises(TypeError, match="axis 0 is 5, not 4; h = 2 from axis 0 of the result"):
        grid(torch.ones(5))


def test_a_spec_on_a_container_is_refused_and_not_ignored():
    def join(parts: Annotated[list[torch.Tensor], "float32[n]"]): ...

    with pytest.raises(DLTypesError, match="put it on the members"):
        typed(join)

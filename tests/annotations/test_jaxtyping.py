"""jaxtyping's hints, held to jaxtyping's own checks, and as the inputs of an export or an audit."""
# ruff: noqa: F722, F821

import itertools
import json
import re
import subprocess
import sys
from typing import TYPE_CHECKING, Annotated, Optional

import jax
import jax.numpy as jnp
import jaxtyping
import ml_dtypes
import numpy as np
import pytest
from beartype import beartype
from flax import linen, nnx
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree, Shaped, jaxtyped
from torch import Tensor, nn

import dltypes
from dltypes.errors import DLTypesError, MismatchError
from dltypes.promotion.audit.entry import Request, audit_entry

if TYPE_CHECKING:
    pass

SHAPES = [shape for rank in range(4) for shape in itertools.product((1, 2, 3), repeat=rank)]


def function_of(*hints, **more):
    def function(x, y=None):
        return x

    function.__annotations__ = dict(zip("xy", hints, strict=False)) | more
    return function


def accepts(function, *arrays):
    try:
        function(*arrays)
    except MismatchError:
        return False
    return True


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a b", "b a"),
        ("*batch d", "*batch"),
        ("... d", "d ..."),
        ("_ n", "_rows cols=n"),
        ("d=2 n", "n+1"),
        ("in out", "out in"),
        ("a b", "2*a-b"),
        ("a b", "min(a,b) a*b//2"),
        ("#a b", "a #b"),
        ("#a #3", "#a"),
        ("*#batch", "*#batch"),
        ("*batch d", "#*batch d"),
        ("*#batch", "*batch 2"),
        ("", "*_"),
        ("n *n", "*n"),
    ],
)
def test_shapes_pass_where_jaxtyping_passes_them(first, second):
    hints = Float[np.ndarray, first], Float[np.ndarray, second]
    checked, verdicts = dltypes.typed(function_of(*hints)), set()
    for arrays in itertools.product(map(np.ones, SHAPES), repeat=2):
        with jaxtyped("context"):
            verdicts.add(theirs := all(map(isinstance, arrays, hints)))
        assert accepts(checked, *arrays) == theirs, [x.shape for x in arrays]
    assert verdicts == {True, False}


class Narrow(jaxtyping.AbstractDtype):
    dtypes = ("uint8", re.compile("b?float16"))


def test_dtypes_pass_where_jaxtyping_passes_them():
    families = [getattr(jaxtyping, name) for name in vars(jaxtyping._array_types)
                if name[0].isupper() and hasattr(jaxtyping, name)]  # fmt: skip
    families = [f for f in families if isinstance(f, type) and hasattr(f, "dtypes")]
    hints = [family[np.ndarray, "n"] for family in (*families, Narrow)]
    hints.append(Shaped[Narrow[np.ndarray, ""], "n"])
    kinds = [*"?bhilBHILefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
    assert len(hints) > 30
    for hint, kind in itertools.product(hints, kinds):
        x = np.ones(2, kind)
        assert accepts(dltypes.typed(function_of(hint)), x) == isinstance(x, hint), (hint, kind)


@pytest.mark.parametrize(
    ("hint", "spec"),
    [
        (Float[Tensor, "*batch heads=4 _ n+1"], "floating[*batch, 4, ?, n + 1]"),
        (Float32[Array | np.ndarray, "#b"], "float32[b]"),
        (Float32[Tensor, "n"] | Bool[Tensor, "n"], "bool|float32[n]"),
        (Shaped[Float32[Tensor, "d"], "b"], "float32[b, d]"),
        (Float[jaxtyping.ArrayLike, "..."], "floating"),
        ("Float32[Tensor, 'n']", "float32[n]"),
        ("absent.Float32[absent.Array, 'n 3']", "float32[n, 3]"),
    ],
)
def test_a_hint_is_a_spec(hint, spec):
    function = function_of(hint)
    for each in (function, jaxtyped(typechecker=None)(function)):
        assert dltypes.signature(each).inputs["x"] == dltypes.spec(spec)


def test_optional_is_kept_and_a_result_that_broadcasts_promises_no_size():
    hint = Float32[Tensor, "#b d"]
    found = dltypes.signature(function_of(Optional[hint], **{"return": hint}))  # noqa: UP045
    assert found.inputs["x"].optional
    assert str(found.outputs["output_0"]) == "float32[?, d]"


@pytest.mark.parametrize(
    ("hint", "cause"),
    [
        (Float[Tensor, "{y}"], "known only during a call"),
        (Float[Tensor, "n n**0.5"], r"`n\*\*0.5` cannot be a dim"),
        (Float[Tensor, "n"] | Float[Tensor, "n m"], "more than a signature holds"),
        (PyTree[Float[Array, "?n"]], "more than a signature holds"),
    ],
)
def test_what_no_spec_can_say_is_named(hint, cause):
    with pytest.raises(DLTypesError, match=f"hint of `x`.*{cause}"):
        dltypes.signature(function_of(hint))
    dltypes.typed(function_of(hint))


def test_jaxtyping_is_never_imported():
    code = """import sys, dltypes
def f(x: "Int[Tensor, 'n']"): ...
assert dltypes.signature(f).inputs["x"].symbols == ("n",) and "jaxtyping" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.out, self.width = nn.Embedding(16, 6), nn.Linear(6, 5), 5

    @jaxtyped(typechecker=beartype)
    def forward(
        self,
        x: Float[Tensor, "*batch seq d"],
        places: Int[Tensor, "seq"],
        mask: Bool[Tensor, "*batch seq"] | None = None,
    ) -> Float[Tensor, "*batch seq {self.width}"]:
        return self.out(x + self.positions(places))


@pytest.mark.full
def test_the_hints_drive_an_export_and_are_its_contract():
    model = Block().eval()
    conversion = dltypes.convert_model(model, to="onnx")
    specs = {name: str(spec) for name, spec in conversion.signature.inputs.items()}
    assert specs == {"x": "float32[batch, seq, 6]", "places": "int64[seq]"}
    notes = [f.message for f in conversion.report.findings if f.code == "narrowed-annotation"]
    assert "`x` is annotated as floating[*batch, seq, d], and was traced as float32" in notes[0]
    assert dltypes.check(conversion.model, against=model.forward).ok
    model.width = 7
    assert not dltypes.check(conversion.model, against=model.forward).ok


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)

    def forward(self, x: Float[Tensor, "b c h w"], gain: Float[Tensor, "#b 1 1 1"]):
        return self.conv(x) * gain


def test_the_weights_give_the_dtype_and_only_the_dims_that_they_fix():
    found = dltypes.signature(Image().half())
    assert list(map(str, found.inputs.values())) == ["float16[b, 1, h, w]", "float16[b, 1, 1, 1]"]


def test_our_own_families_get_a_dtype_too():
    class Ours(nn.Linear):
        def forward(self, x: Annotated[Tensor, "floating[*lead, 3]"]):
            return super().forward(x)

    assert str(dltypes.signature(Ours(3, 2).double()).inputs["x"]) == "float64[lead, 3]"


def test_a_model_that_never_runs_gives_its_own_error():
    class Wrong(nn.Linear):
        def forward(self, x: Int[Tensor, "n d"]):
            return super().forward(x)

    with pytest.raises(DLTypesError, match=r"sizes tried for `x = int64\[n, d\]`: .*mat1"):
        dltypes.convert_model(Wrong(3, 2), to="onnx")


def test_a_hint_with_no_dims_needs_data():
    class Open(nn.Linear):
        def forward(self, x: Float[Tensor, "..."]):
            return super().forward(x)

    with pytest.raises(DLTypesError, match="`x` does not give its dims"):
        dltypes.convert_model(Open(3, 2), to="onnx")
    found = dltypes.convert_model(Open(3, 2).eval(), to="onnx", data={"x": np.ones((4, 3))})
    assert str(found.signature.inputs["x"]) == "float32[batch, 3]"


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x: Float[Array, "batch d"]):
        return linen.Dense(2)(x)


class Nnx(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(5, 2, rngs=nnx.Rngs(0))

    def __call__(self, x: Float[Array, "batch d"]):
        return self.layer(x)


def product(weights: PyTree[Float[Array, "..."]], x: Float[Array, "batch d"]):
    return x @ weights["w"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: (Linen(), {"params": {"Dense_0": {"kernel": np.ones((5, 2)), "bias": np.ones(2)}}}),
        lambda: (Nnx(), None),
        lambda: (jax.jit(product), {"w": jnp.ones((5, 2))}),
    ],
)
def test_the_hints_drive_an_export_from_jax(make):
    model, params = make()
    found = dltypes.convert_model(model, to="onnx", params=params, verify=False).signature
    assert str(found.inputs["x"]) == "float32[batch, 5]"


def spread(x: Annotated[Tensor, "floating[*lead, 3]"], counts: Annotated[Tensor, "integer"]):
    return x.var(), counts.sum()


@pytest.mark.parametrize("inputs", [{}, {"x": "floating[..., 3]", "counts": "integer[n]"}])
def test_an_audit_takes_one_dtype_of_a_family(inputs, monkeypatch):
    monkeypatch.setitem(sys.modules, "hinted", sys.modules[__name__])
    (finding,) = audit_entry(Request("hinted:spread", "jax", inputs, None, None)).findings
    assert "`sum(int64)`" in finding.message and "`var` divides" in finding.message


PROJECT = """
from __future__ import annotations
import torch
from jaxtyping import Float, Int

class Model(torch.nn.Linear):
    def forward(self, x: Float[torch.Tensor, "... d"], counts: Int[torch.Tensor, "..."]):
        return super().forward(x).var(-1) / counts.sum()

class Head(torch.nn.Linear):
    def forward(self, x: Float[torch.Tensor, "... d"]):
        return super().forward(x)

model, head = Model(7, 3).eval(), Head(7, 3).eval()
"""


@pytest.mark.full
def test_the_hints_drive_the_commands(run, tmp_path):
    (file := tmp_path / "project.py").write_text(PROJECT)
    result = run("audit", f"{file}:model", "--to", "jax", "--format", "json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert "`sum(int64)` is int64 in torch" in finding["message"]
    assert "`var` divides by n - 1" in finding["message"]
    result = run("convert", f"{file}:head", str(tmp_path / "head.onnx"), "--format", "json")
    assert result.exit_code == 0, result.stdout
    assert str(dltypes.signature(tmp_path / "head.onnx").inputs["x"]) == "float32[batch, 7]"

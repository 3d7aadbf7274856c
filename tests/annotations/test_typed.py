"""`@typed`, with every hint a string, as `from __future__ import annotations` makes them."""

from __future__ import annotations

import asyncio
import itertools
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NotRequired, Required, TypedDict

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.typing import NDArray
from torch import Tensor

from dltypes import DLTypesError, check, convert_model, signature, spec, typed
from tests.support.tensors import FRAMEWORKS, make

if TYPE_CHECKING:
    import absent

Rows = Annotated[Any, "float32[n, d]"]
Vector = Annotated[Tensor, "float32[n]"]
ones = torch.ones


@typed
def project(x: Rows, w: Annotated[Any, "float32|float16[d, 2*k + 1]"]) -> Rows:
    return x


def refused(message):
    return pytest.raises(DLTypesError, match=message)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FRAMEWORKS, repeat=2)))
def test_symbols_bind_across_any_frameworks(first, second):
    x = make(first, np.ones((2, 3), "f4"))
    for _ in range(2):  # The second time it is remembered.
        assert project(x, w=make(second, np.ones((3, 5), "f2"))) is x
        with refused(r"w is float32\[4, 5\].* axis 0 is 4, not 3; d = 3 from axis 1 of x"):
            project(x, make(second, np.ones((4, 5), "f4")))
        with refused(r"axis 1 is 4, which `2\*k \+ 1` never is"):
            project(x, make(second, np.ones((3, 4), "f4")))
        with refused("its dtype differs"):
            project(x, make(second, np.ones((3, 5), "i4")))
        with refused("it has 1 dims"):
            project(x, make(second, np.ones(3, "f4")))


@given(st.permutations(range(4)), st.lists(st.integers(0, 5), min_size=4, max_size=4))
def test_it_passes_exactly_where_some_sizes_fit_in_any_order(order, sizes):
    dims = ["a + b", "2*a", "b + 1", "a//2 + b"]

    def function(w, x, y, z):
        return True

    function.__annotations__ = {
        name: Annotated[Any, f"any[{dims[i]}]"] for name, i in zip("wxyz", order, strict=True)
    }
    for sent in (sizes, [eval(dim, {"a": sizes[0], "b": sizes[1]}) for dim in dims]):
        points = itertools.product(range(6), repeat=2)
        fits = any([eval(dim, {"a": a, "b": b}) for dim in dims] == sent for a, b in points)
        try:
            passed = typed(function)(*(np.ones(sent[i]) for i in order))
        except DLTypesError:
            passed = False
        assert passed == fits


def test_a_result_is_checked_on_every_call():
    @typed
    def repeat(x: Vector, count: int) -> Annotated[Tensor, "float32[2*n]"]:
        return x.repeat(count)

    assert len(repeat(ones(3), 2)) == len(repeat(ones(3), 2)) == 6
    with refused(r"^repeat\(\): the result is float32\[9\].*n = 3 from axis 0 of x"):
        repeat(ones(3), 3)
    with refused("x is a numpy.ndarray, not a torch.Tensor"):
        repeat(np.ones(3, "f4"), 2)
    with pytest.raises(TypeError, match="missing 2 required"):
        repeat()


def test_variadic_dims():
    @typed
    def last(
        x: Annotated[NDArray, "floating[*lead, d]"], y: Annotated[NDArray, "any[..., d]"]
    ) -> Annotated[NDArray, "floating[*lead]"]:
        return x[..., 0] if y.ndim > 1 else x

    assert last(np.ones((2, 3, 4)), np.ones((9, 4))).shape == (2, 3)
    with refused(r"\*lead is \[2, 4\] here; \*lead = \[2\] from x"):
        last(np.ones((2, 4)), np.ones(4))


@dataclass
class Batch:
    x: Vector
    label: str = ""
    parent: Batch | None = None


class Pair(NamedTuple):
    first: Vector
    second: Vector | None


class Features(TypedDict):
    x: Vector
    extra: NotRequired[Vector]


@pytest.mark.parametrize(
    ("hint", "wrap", "place"),
    [
        ("Vector | None", lambda x: x, "value"),
        ("Annotated[Tensor | None, 'float32[n]']", lambda x: x, "value"),
        ("Vector | int", lambda x: x, "value"),
        ("Annotated[Tensor, 'int64[]'] | Vector", lambda x: x, "value"),
        ("list[Vector]", lambda x: [ones(2), x], r"value\[1\]"),
        (Sequence[tuple[int, Vector]], lambda x: [(1, x)], r"value\[0\]\[1\]"),
        ("tuple[Vector, ...]", lambda x: (x,), r"value\[0\]"),
        ("dict[str, Vector]", lambda x: {"a": x}, r"value\['a'\]"),
        ("Batch", Batch, "value.x"),
        ("Pair", lambda x: Pair(x, None), "value.first"),
        ("Features", lambda x: {"x": x}, r"value\['x'\]"),
        (Annotated[Tensor, "a remark", spec("float32[n]")], lambda x: x, "value"),
    ],
)
def test_specs_are_found_inside_containers(hint, wrap, place):
    def function(first: Vector, value):
        return True

    function.__annotations__["value"] = hint
    assert typed(function)(ones(2), wrap(ones(2)))
    with refused(rf"{place} is float32\[3\]"):
        typed(function)(ones(2), wrap(ones(3)))


def test_a_required_key_is_required_where_the_others_are_not():
    class Inputs(TypedDict, total=False):
        x: Required[Vector]
        y: Vector

    @typed
    def count(inputs: Inputs):
        return len(inputs)

    assert count({"x": ones(2)}) == 1
    with refused(r"inputs\['x'\] is None"):
        count({"y": ones(2)})


def test_what_has_no_spec_is_left_alone():
    @typed
    def function(
        x: Vector | None,
        scale: Vector | float,
        count: Annotated[int, "how many"],
        stream: Iterator[Vector],
        other: absent.Thing[int] | None = None,
        default: Vector = None,
    ):
        return list(stream)

    assert function(None, 0.5, 1, iter([1])) == [1]
    with refused("bad.*unknown dtype `flaot32`"):

        @typed
        def bad(x: Annotated[Tensor, "flaot32[n]"]): ...


@typed
def early(batch: Late) -> None: ...


@typed
@dataclass
class Late:
    x: Vector
    y: Vector

    @typed
    @staticmethod
    def join(*parts: Vector, scale: float = 1, **named: Vector) -> Vector:
        return parts[0]

    @typed
    async def fetch(self, x: Vector) -> Vector:
        return self.x


def test_classes_methods_and_names_that_come_later():
    late = Late(ones(2), ones(2))
    assert Late.join(ones(2), scale=2, a=ones(2)).shape == asyncio.run(late.fetch(ones(2))).shape
    late.y = ones(3)
    for call, place in (
        (lambda: Late(ones(2), ones(3)), "y"),
        (lambda: Late.join(ones(2), ones(3)), r"parts\[1\]"),
        (lambda: Late.join(ones(2), a=ones(3)), r"named\['a'\]"),
        (lambda: asyncio.run(late.fetch(ones(3))), "the result"),
        (lambda: early(late), "batch.y"),
    ):
        with refused(f"{place} is float32"):
            call()


def test_the_switch_leaves_the_function_as_it_is(monkeypatch):
    monkeypatch.setenv("DLTYPES_TYPED", "0")
    assert typed(project.__wrapped__) is project.__wrapped__


class Layer(torch.nn.Module):
    @typed
    def forward(
        self,
        x: Annotated[Tensor, "float32[batch, seq]"],
        mask: Annotated[Tensor, "float32[batch, seq + 1]"],
    ) -> tuple[Annotated[Tensor, "float32[batch, 2*seq + 1]"], Annotated[Tensor, "float32[*all]"]]:
        return torch.cat([x, mask], 1), x.sum(1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compiles_it_with_no_graph_break_and_no_extra_operation(dynamic):
    graphs = []
    torch.compiler.reset()
    model = torch.compile(
        Layer(), fullgraph=True, dynamic=dynamic, backend=lambda g, _: graphs.append(g) or g
    )
    for size in (3, 4, 5):
        assert model(ones(2, size), ones(2, size + 1))[0].shape == (2, 2 * size + 1)
    assert len(graphs) == (1 if dynamic else 3)
    values = (node.meta.get("example_value") for node in graphs[0].graph.nodes if "call" in node.op)
    assert sum(isinstance(value, Tensor) for value in values) == 2
    with refused("axis 1 is 9, not 4"):
        torch.compile(Layer(), dynamic=dynamic, backend="eager")(ones(2, 3), ones(2, 9))


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compiles_containers_too(dynamic):
    @typed
    def total(
        batch: Batch, parts: list[Vector], named: dict[str, Vector], last: Vector | float | None
    ) -> Vector:
        return batch.x + parts[0] + named["a"]

    compiled = torch.compile(total, fullgraph=True, dynamic=dynamic, backend="eager")
    for last in (None, 1.0, ones(2)):
        assert compiled(Batch(ones(2)), [ones(2)], {"a": ones(2)}, last).tolist() == [3, 3]


def test_many_typed_functions_do_not_share_a_compilers_limit():
    for scale in range(12):
        scope = {"typed": typed, "Vector": Vector}
        exec(f"@typed\ndef f(x: Vector) -> Vector: return x * {scale}", scope)
        assert torch.compile(scope["f"], fullgraph=True, backend="eager")(ones(2))[0] == scale


@pytest.mark.parametrize("strict", [False, True])
def test_the_annotation_gives_the_exports_dynamic_shapes(strict):
    model = Layer()
    shapes = signature(model.forward).to("torch")
    program = torch.export.export(
        model, (ones(2, 3), ones(2, 4)), dynamic_shapes=shapes, strict=strict
    )
    assert program.module()(ones(5, 7), ones(5, 8))[0].shape == (5, 15)
    assert check(program, against=model.forward).ok


def test_a_module_converts_by_its_annotation():
    result = convert_model(Layer().eval(), to="onnx")
    assert str(result.signature.outputs["output_0"]) == "float32[batch, 2*seq + 1]"
    assert str(signature(Layer()).inputs["mask"]) == "float32[batch, seq + 1]"


def test_hints_for_other_tools_raise_no_alarm():
    class Foreign(torch.nn.Linear):
        def forward(self, x: Annotated[Tensor, "the input"], y: torch.Absent = None):
            return super().forward(x)

    @typed
    def scale(x: Annotated[jax.typing.ArrayLike, "float32[]"]):
        return x

    assert list(signature(Foreign(1, 1)).parameters) == ["weight", "bias"]
    assert scale(2.0) == scale(np.float32(2))
    assert torch.fx.symbolic_trace(Layer())(ones(1, 1), ones(1, 2))[0].shape == (1, 3)
    with refused("annotations cannot be read.*Absent"):
        typed(Foreign.forward)


def test_a_signature_has_nested_and_optional_tensors():
    def function(pair: Pair, parts: list[Vector], count: int) -> Features: ...

    found = signature(function)
    assert [
        (n, s.optional, s.sequence) for n, s in (*found.inputs.items(), *found.outputs.items())
    ] == [
        ("pair.first", False, False),
        ("pair.second", True, False),
        ("parts", False, True),
        ("x", False, False),
        ("extra", True, False),
    ]


TRACERS = {
    "jax.jit": ("jax", jax.jit),
    "jax.grad": ("jax", lambda f: jax.grad(lambda *a: f(*a).sum())),
    "jax.vmap": ("jax", lambda f: lambda *a: jax.vmap(f)(*(x[None] for x in a))[0]),
    "torch.vmap": ("torch", lambda f: lambda *a: torch.vmap(f)(*(x[None] for x in a))[0]),
    "tf.function": ("tensorflow", tf.function),
}


@pytest.mark.parametrize(("framework", "trace"), TRACERS.values(), ids=TRACERS)
def test_it_checks_while_a_framework_traces(framework, trace):
    x, good, bad = (make(framework, np.ones(shape, "f4")) for shape in ((2, 3), (3, 5), (4, 5)))
    assert trace(project)(x, good).shape == (2, 3)
    with refused("axis 0 is 4, not 3"):
        trace(project)(x, bad)


def test_symbolic_and_unknown_sizes():
    def export(*shapes):
        scope = jax.export.SymbolicScope()
        specs = (
            jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), "f4") for s in shapes
        )
        return jax.export.export(jax.jit(project))(*specs)

    assert str(export("a, b", "b, 2*c + 1").out_avals[0]) == "float32[a,b]"
    with refused("axis 0 is c, not b"):
        export("a, b", "c, 3")

    @typed
    def branch(x: Annotated[tf.Tensor, "float32[n, 2]"]) -> Annotated[tf.Tensor, "float32[n, 2]"]:
        if tf.reduce_sum(x) > 0:  # Only AutoGraph can trace this.
            x = x * 2
        return x

    for shape in ([None, 2], None):
        traced = tf.function(branch, input_signature=[tf.TensorSpec(shape)])
        assert traced(tf.ones([1, 2])).numpy().tolist() == [[2, 2]]


def test_mypy_sees_the_plain_types(write):
    text = """
from typing import Annotated
import numpy as np
from numpy.typing import NDArray
from dltypes import typed
Array = NDArray[np.float64]
@typed
def f(x: Annotated[Array, "float64[n]"]) -> Annotated[Array, "float64[n]"]:
    return x
reveal_type(f(np.ones(1)))
f("text")
"""
    path = write("use.py", text)
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        "--cache-dir",
        path.parent,
        path,
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    assert 'Revealed type is "numpy.ndarray' in printed and "Found 1 error" in printed, printed

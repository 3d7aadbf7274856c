import itertools

import pytest
import torch
from torch.export import Dim

from dltypes import dtype, signature
from dltypes.core.sizes import sizes_from_shapes
from dltypes.core.spec import with_symbols
from dltypes.symbolic.dim import evaluate
from tests.support.containers import Pair, Result
from tests.support.models import module, save_program, texts
from tests.support.releases import since


def test_a_program_reads_as_torch_loads_it(files):
    program, ours = torch.export.load(files("pt2")), signature(files("pt2"))
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    stored = {name: place["text"] for name, place in ours.to_dict()["symbols"].items()}
    names = program.graph_signature
    for ports, theirs in ((ours.inputs, names.user_inputs), (ours.outputs, names.user_outputs)):
        assert [
            (s.dtype, [stored.get(str(d), str(d)) for d in s.shape]) for s in ports.values()
        ] == [(dtype(values[name]), list(map(str, values[name].shape))) for name in theirs]
    assert texts(ours.inputs) == dict.fromkeys(["ids", "mask"], "int64[ids_0, ids_1]")
    assert ours.to_dict()["constraints"] == ["ids_1 <= 64"]


@since("torch", "2.9", "files that name tied weights")
def test_a_tied_weight_is_counted_once(files):
    program, ours = torch.export.load(files("pt2")), signature(files("pt2"))
    distinct = {tensor.data_ptr(): tensor for tensor in program.state_dict.values()}
    assert ours.to_dict()["parameters"]["bytes"] == sum(t.nbytes for t in distinct.values())


def test_every_dtype_of_the_schema_is_read(tmp_path):
    from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE

    kinds = list(_TORCH_TO_SERIALIZE_DTYPE)
    model = module(lambda self, x: [torch.empty(2, dtype=kind) for kind in kinds])
    ours = signature(save_program(tmp_path / "m.pt2", model, (torch.ones(1),)))
    assert [spec.dtype.to("torch") for spec in ours.outputs.values()] == kinds


def test_nested_arguments_and_results_get_dotted_names(tmp_path):
    def forward(self, batch, factor, *, pair):
        total = batch["x"] + batch["past"][0] * factor
        return {
            "result": Result(total),
            "pair": Pair(pair.first, None),
            "n": total.shape[0],
            "k": 3,
        }

    x, n = torch.ones(3), Dim("n")
    examples, kwargs = ({"x": x, "past": [x + 1]}, 2), {"pair": Pair(x + 2, x + 3)}
    marks = {"batch": {"x": {0: n}, "past": [{0: n}]}, "factor": None, "pair": Pair(None, None)}
    program = torch.export.export(module(forward), examples, kwargs, dynamic_shapes=marks)
    torch.export.save(program, tmp_path / "m.pt2")
    for ours in (signature(tmp_path / "m.pt2"), signature(program)):
        assert list(ours.inputs) == ["batch.x", "batch.past.0", "pair.first", "pair.second"]
        assert texts(ours.outputs) == {
            "result.total": "float32[batch_x_0]",
            "pair.first": "float32[3]",
            "n": "int64[]",
            "k": "int64[]",
        }
        assert ours.notes == ("the argument `factor` is fixed to 2",)


def checked(self, x, y):
    torch._check(x.shape[0] + y.shape[0] <= 11)
    return x, y


GUARDED = {
    "reshape": lambda self, x, y: (x.reshape(-1, 4), y),
    "branch": lambda self, x, y: (x * 2 if x.shape[0] > y.shape[0] else x, y),
    "slice": lambda self, x, y: (x[:5], y[::2]),
    "convolution": lambda self, x, y: (torch.conv1d(x[None], torch.ones(1, 1, 3), stride=2), y),
    "check": checked,
    "varargs": lambda self, *args: (args[0].reshape(2, -1), args[1]),
}


@pytest.mark.parametrize(
    "deferred",
    [False, pytest.param(True, marks=since("torch", "2.9", "deferred assertions"))],
    ids=["guards", "assertions"],
)
@pytest.mark.parametrize("kind", GUARDED)
def test_limits_hold_exactly_where_the_program_runs(kind, deferred, tmp_path):
    examples, marks = (torch.ones(8), torch.ones(3)), torch.export.ShapesCollection()
    marks[examples[0]], marks[examples[1]] = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC(max=6)}
    options = {"prefer_deferred_runtime_asserts_over_guards": True} if deferred else {}
    path = save_program(tmp_path / "m.pt2", module(GUARDED[kind]), examples, marks, **options)
    ours, program = signature(path), torch.export.load(path).module()
    assert not ours.provenance.unread_limits
    for shapes in itertools.product([(n,) for n in range(2, 14)], [(m,) for m in range(2, 9)]):
        sizes = sizes_from_shapes(ours.inputs, dict(zip(ours.inputs, shapes, strict=True)))
        try:
            results = program(*map(torch.ones, shapes))
        except (AssertionError, RuntimeError):
            results = None
        assert all(limit.holds(sizes) for limit in ours.constraints) == (results is not None), sizes
        for spec, result in zip(ours.outputs.values(), results or (), strict=False):
            assert with_symbols(spec, sizes).shape == tuple(result.shape)


def test_a_stored_minimum_of_two_is_not_reported_as_enforced(tmp_path):
    model = module(lambda self, x: x + 1)
    path = save_program(
        tmp_path / "m.pt2", model, (torch.ones(4, 5),), ({0: Dim.AUTO, 1: Dim("n", min=3)},)
    )
    assert torch.export.load(path).module()(torch.ones(1, 3)).shape == (1, 3)
    ours = signature(path).to_dict()
    assert (ours["constraints"], ours["assumed"]) == (["x_1 >= 3"], ["x_0 >= 2"])


def test_a_data_dependent_size_gets_a_symbol_of_its_own(tmp_path):
    path = save_program(tmp_path / "m.pt2", module(lambda self, x: x.nonzero()), (torch.ones(6),))
    ours = signature(path)
    rows = ours.outputs["output_0"].shape[0]
    assert (evaluate(rows, {"output_0_0": 2}), ours.to_dict()["constraints"]) == (
        2,
        ["output_0_0 <= 6"],
    )

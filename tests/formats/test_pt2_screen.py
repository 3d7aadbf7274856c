"""Each hostile archive is an ordinary export with one thing changed."""

import contextlib
import io
import json
import zipfile

import pytest
import torch
from torch.export import Dim

from dltypes import DLTypesError
from dltypes.formats.torch.screen import screen
from tests.support.models import module, save_program
from tests.support.releases import at_least, since


class Touch:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def edited(source, target, change):
    with zipfile.ZipFile(source) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    program = json.loads(members["models/model.json"])
    change(members, program)
    members["models/model.json"] = json.dumps(program).encode()
    with zipfile.ZipFile(target, "w") as archive:
        for name, data in members.items():
            archive.writestr(f"archive/{name}", data)
    return target


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def graph(program):
    return program["graph_module"]["graph"]


def call(program):
    return program["graph_module"]["module_call_graph"][0]["signature"]


def with_pickled_inputs(marker):
    return lambda members, _: members.update(
        {"data/sample_inputs/model.pt": pickled(((Touch(marker),), {}))}
    )


def with_pickled_weight(marker):
    def change(members, _):
        if not at_least("torch", "2.9"):  # All the weights are in one pickle.
            members["data/weights/model.pt"] = pickled(Touch(marker))
            return
        config = json.loads(members["data/weights/model_weights_config.json"])
        payload = config["config"]["head.bias"]
        payload["use_pickle"] = True
        members[f"data/weights/{payload['path_name']}"] = pickled(Touch(marker))
        members["data/weights/model_weights_config.json"] = json.dumps(config).encode()

    return change


def with_expression(marker):
    def change(_, program):
        size = graph(program)["tensor_values"]["ids"]["sizes"][0]["as_expr"]
        code = f"open({str(marker)!r}, 'w') and 1"
        size["expr_str"] = f"Max({code!r}, 2)"

    return change


def with_guard(marker):
    return lambda _, program: program["guards_code"].append(f"open({str(marker)!r}, 'w') != 0")


@pytest.mark.parametrize(
    "payload",
    [
        with_pickled_inputs,
        with_pickled_weight,
        with_expression,
        pytest.param(with_guard, marks=since("torch", "2.9", "guards in a file")),
    ],
)
def test_code_that_torch_would_run_is_refused(payload, files, tmp_path, run):
    marker = tmp_path / "ran"
    path = edited(files("pt2"), tmp_path / "m.pt2", payload(marker))
    assert run("inspect", path).exit_code == 0
    result = run("convert", path, tmp_path / "m.onnx")
    assert (result.exit_code, "--trust" in result.stderr, marker.exists()) == (2, True, False)
    with contextlib.suppress(Exception):
        torch.export.load(path).module()(*[torch.ones(2, 6, dtype=torch.int64)] * 2)
    assert marker.exists(), "torch no longer runs this payload, so the test shows nothing"


ENUM_TREE = [
    1,
    {"type": "builtins.dict", "context": '[{"__enum__": 1, "fqn": "a:b"}]', "children_spec": []},
]
CHANGES = {
    "callable": lambda _, p: graph(p)["nodes"][0].update(target="torch.os.system"),
    "file op": lambda _, p: graph(p)["nodes"][0].update(target="torch.ops.aten.from_file.default"),
    "attribute": lambda _, p: graph(p)["nodes"][0].update(target="torch.ops.aten.add.__class__"),
    "node name": lambda _, p: graph(p)["nodes"][0].update(name="a = print(1); b"),
    "keyword": lambda _, p: graph(p)["nodes"][0]["inputs"][0].update(name="a=print(1), b"),
    "argument": lambda _, p: call(p).update(forward_arg_names=["a=print(1)", "b"]),
    "parameter": lambda _, p: p["graph_module"]["signature"]["input_specs"][0]["parameter"].update(
        parameter_name='a"), print(1), ("'
    ),
    "dict key": lambda _, p: call(p).update(
        in_spec=call(p)["in_spec"].replace('"null"', json.dumps(json.dumps(["a'b"])))
    ),
    "keyword argument": lambda _, p: call(p).update(
        in_spec=call(p)["in_spec"].replace('"[]"', json.dumps('["k=print(1)"]'))
    ),
    "example key": lambda m, _: m.update(
        {"data/sample_inputs/model.pt": pickled((({'"+str(1)+"': 1},), {}))}
    ),
    "import": lambda _, p: call(p).update(out_spec=json.dumps(ENUM_TREE)),
    "guard string": lambda _, p: p.setdefault("guards_code", []).append("L['\"+str(1)+\"'] == 1"),
    "guard call": lambda _, p: p.setdefault("guards_code", []).append(
        "L['ids'].numpy().tofile('x').size()"
    ),
    "library": lambda m, _: m.update({"data/aotinductor/model/model.so": b""}),
    "object": lambda m, _: m.update({"data/constants/opaque_obj_0": b""}),
    "twin member": lambda m, _: m.update({"data/sample_inputs/MODEL.pt": b""}),
    "bare pickle": lambda m, _: m.update({"data/sample_inputs/model.pt": b"cos\nsystem\n."}),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_anything_off_the_allowlist_is_refused(kind, files, tmp_path):
    with pytest.raises(DLTypesError, match=r"could run code.*--trust"):
        screen(edited(files("pt2"), tmp_path / "m.pt2", CHANGES[kind]))


def no_grad(self, x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return x.sin()


ORDINARY = {
    "strings": lambda self, x: torch.einsum(
        "ab,cb->ac", x, torch.nn.functional.gelu(x, approximate="tanh")
    ),
    "sizes": lambda self, x: x[: x.shape[0] // 2 + 1] * x.shape[0] ** -0.5,
    "resize": lambda self, x: torch.nn.functional.interpolate(x[None, None], scale_factor=1.5),
    "data-dependent": lambda self, x: x[x > 0].sum().item() * x,
    "cond": lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "no_grad": no_grad,
    "output key": lambda self, x: {"user's score": x + 1},
    "vmap": lambda self, x: torch.vmap(torch.sum)(x),
    "operators": lambda self, x: ((x > 0) & (x < 1) | (x == 2)).to(torch.bfloat16),
}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=since("torch", "2.13", "saving vmap")) if kind == "vmap" else kind
        for kind in ORDINARY
    ],
)
def test_ordinary_exports_pass(kind, tmp_path):
    model = module(ORDINARY[kind], table=torch.ones(3))
    path = save_program(tmp_path / "m.pt2", model, (torch.ones(8, 4),), ({0: Dim.AUTO},))
    assert screen(path) is None

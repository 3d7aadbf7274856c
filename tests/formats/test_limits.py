"""Small files that ask for a great deal are settled quickly, in a process with little memory."""

import io
import json
import re
import struct
import zipfile
from pathlib import Path

import flatbuffers
import pytest

from dltypes.system.worker import Worker
from scripts.fuzz.campaign import confine
from scripts.fuzz.uses import timed
from scripts.fuzz.wire import encoded
from tests.support.graphs import parsed

MEMORY, SECONDS = 256 << 20, 5


def message(*fields):
    return encoded([(n << 3 | 2 * isinstance(value, bytes), value) for n, value in fields])


def onnx_file(*graph, metadata=()):
    return message((1, 9), (7, message(*graph)), (8, message((2, 18))), *metadata)


def onnx_value(name, *dims):
    shape = message(*((1, message((2 if isinstance(d, bytes) else 1, d))) for d in dims))
    return message((1, name), (2, message((1, message((1, 1), (2, shape))))))


def subgraphs(depth):
    graph = []
    for _ in range(depth):
        graph = [(1, message((4, b"If"), (5, message((6, message(*graph))))))]
    return onnx_file(*graph)


def safetensors_file(header, size=None):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return (size or len(text)).to_bytes(8, "little") + text


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(result := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return result.getvalue()


def npy_file(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header


def contract(*lines):
    return "\n".join(["version = 1", *lines]).encode()


def with_input(spec, *limits):
    return contract(f"require = {json.dumps(limits)}", "[inputs]", f'x = "{spec}"')


def tflite_that_repeats(count):
    """Every subgraph is the same one, and so is every tensor in it."""
    builder, inner = flatbuffers.Builder(), None
    for slot in (0, 0, 2):
        if inner is not None:
            builder.StartVector(4, count, 4)
            for _ in range(count):
                builder.PrependUOffsetTRelative(inner)
            vector = builder.EndVector()
        builder.StartObject(3)
        if inner is not None:
            builder.PrependUOffsetTRelativeSlot(slot, vector, 0)
        inner = builder.EndObject()
    builder.Finish(inner, b"TFL3")
    return bytes(builder.Output())


def bundle_with_growing_keys(count):
    """Each key is the last one and a hundred bytes more."""

    def numbers(*values):
        return b"".join(encoded([(8, value)])[1:] for value in values)

    block = b"".join(numbers(100 * i, 100, 0) + bytes(100) for i in range(count)) + bytes(4)
    handle = numbers(0, len(block))
    index = numbers(0, 0, len(handle)) + handle + bytes(4)
    footer = numbers(0, 0, len(block) + 5, len(index)).ljust(40, b"\0")
    return block + bytes(5) + index + bytes(5) + footer + struct.pack("<Q", 0xDB4775248B80FB57)


def keras_file(**config):
    layers = [{"class_name": "InputLayer", "config": {"name": "x", "dtype": "float32"}}]
    members = {"config.json": json.dumps({"config": {"layers": layers, **config}})}
    return zipped(members, zipfile.ZIP_STORED)


def nested(value, depth):
    return nested([value], depth - 1) if depth else value


WIDE = 2**62
# name of the file: its content, what the error says, and the words for the limit in the docs.
REFUSED = {
    "header.safetensors": (
        lambda: safetensors_file(b"{}", 10**8 + 1),
        "limit is 100,000,000",
        "100 MB",
    ),
    "values.safetensors": (
        lambda: safetensors_file(b'{"a":[' + b"[]," * 2**23 + b"0]}"),
        "over 16,777,216 values",
        "16,777,216",
    ),
    "deep.safetensors": (lambda: safetensors_file(b'{"a":' * 10**5), "nested too deeply", ""),
    "rank.safetensors": (
        lambda: safetensors_file(
            {"w": {"dtype": "F32", "shape": [WIDE] * 10**5, "data_offsets": [0, 0]}}
        ),
        "limit is 64",
        "64",
    ),
    "rank.npy": (lambda: npy_file((1,) * 65), "limit is 64", ""),
    "header.npy": (lambda: npy_file(" " * 10**4 + "()"), "over 10,000 bytes", "10,000 bytes"),
    "rank.onnx": (
        lambda: onnx_file((5, message((2, 1), (1, (b"\xff" * 8 + b"\x3f") * 10**5)))),
        "limit is 64",
        "",
    ),
    "input.onnx": (lambda: onnx_file((11, onnx_value(b"x", *[1] * 65))), "limit is 64", ""),
    "deep.onnx": (lambda: subgraphs(33), "more than 32 levels", "32 levels"),
    "repeats.tflite": (lambda: tflite_that_repeats(3000), "over 32 times", "32 times"),
    "keys.index": (lambda: bundle_with_growing_keys(5000), "over 32 times", ""),
    "bomb.keras": (lambda: zipped({"config.json": b" " * (40 << 20)}), "100 times", "100 times"),
    "deep.keras": (lambda: keras_file(input_layers=nested(["x", 0, 0], 33)), "than 32 levels", ""),
    "bomb.pt2": (
        lambda: zipped({"m/archive_format": b"pt2", "m/models/model.json": b" " * (40 << 20)}),
        "100 times",
        "",
    ),
    "long.toml": (lambda: with_input(f"int8[{'n + ' * 1024}n]"), "longer than 4096", "4,096"),
    "deep.toml": (lambda: with_input(f"int8[{'-' * 65}n]"), "than 64 levels", "64 levels"),
    "power.toml": (lambda: with_input("int8[((a + b + c + d)**16)**16]"), "too large", ""),
    "number.toml": (lambda: with_input(f"int8[{'(' * 9}9{'**16)' * 9}]"), "too large", "512 bits"),
    "limits.toml": (
        lambda: with_input("int8[n]", *(f"n != {i}" for i in range(10**4 + 1))),
        "limit is 10,000",
        "10,000",
    ),
    "tables.toml": (lambda: contract(f'inputs{".a" * 34} = "int8"'), "than 32 levels", ""),
    "key.toml": (lambda: contract(f'inputs{".a" * 10**5} = "int8"'), "than 32 levels", ""),
    "arrays.toml": (lambda: contract("require = " + "[" * 10**5), "nested too deeply", ""),
    "blank": (lambda: b"\n" * 10**5, "a text file", ""),
}


def tied_inputs(count):
    inputs = [f'x{i} = "int8[n{i}]"' for i in range(count + 1)]
    limits = [f"n{i} < n{i + 1}" for i in range(count)]
    return contract(f"require = {json.dumps(limits)}", "[inputs]", *inputs)


def guarded_program(count):
    def tree(*children):
        return {
            "type": "builtins.tuple" if children else None,
            "context": None,
            "children_spec": children,
        }

    arg = {"arg": {"as_tensor": {"name": "x"}}}
    x = {"dtype": 7, "sizes": [{"as_expr": {"expr_str": "s0"}}]}
    call = {"in_spec": json.dumps([1, tree(tree(tree()))]), "out_spec": json.dumps([1, tree()])}
    module = {
        "graph": {"nodes": [], "tensor_values": {"x": x}},
        "module_call_graph": [{"signature": call}],
        "signature": {"input_specs": [{"user_input": arg}], "output_specs": [{"user_output": arg}]},
    }
    program = {
        "schema_version": {"major": 8},
        "graph_module": module,
        "range_constraints": {},
        "guards_code": [f"s0 % {5 + i} != 3" for i in range(count)],
    }
    return zipped({"m/archive_format": b"pt2", "m/models/model.json": json.dumps(program)})


# Within the limits, and once with time that grew far faster than the file.
READ = {
    "same-weights.onnx": lambda: onnx_file(*[(5, message((2, 1), (8, b"w")))] * 10**4),
    "alike-inputs.onnx": lambda: onnx_file(
        *((11, onnx_value(chr(0x4E00 + i).encode(), f"size {i}".encode())) for i in range(3000))
    ),
    "outputs.keras": lambda: keras_file(output_layers=[["x", 0, 0]] * 20_000),
    "guards.pt2": lambda: guarded_program(1000),
    "gaps.toml": lambda: with_input("int8[n]", *(f"n != {i}" for i in range(2000))),
    "tied.toml": lambda: tied_inputs(1000),
    "inputs.toml": lambda: contract("[inputs]", *(f'x{i} = "int8[n{i}]"' for i in range(1000))),
}


@pytest.fixture(scope="module")
def confined():
    with Worker("a reader") as worker:
        worker.call(confine, MEMORY)
        yield lambda *args: worker.call(timed, *args)


@pytest.mark.parametrize("name", REFUSED)
def test_beyond_a_limit_a_file_is_refused_quickly(name, confined, write):
    make, cause, stated = REFUSED[name]
    path = write(name, make())
    command = ["inspect", path]
    if path.suffix == ".index":
        command = ["convert", path, write("keys.data-0", b"").with_name("out.npz")]
    status, error, seconds = confined(*command)
    assert (status, cause in error, seconds < SECONDS) == (2, True, True), error
    page = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()
    assert re.search(rf"^\|.*{stated}", page.partition("## Limits on input")[2], re.M)


@pytest.mark.parametrize(
    ("name", "head", "size"),
    [
        ("c.toml", b"version = 1", 64 << 20),
        ("m.safetensors.index.json", b"{", 10**8),
        ("m.onnx", b"", 512 << 20),
    ],
)
def test_a_file_too_large_to_read_is_not_read(name, head, size, confined, write):
    if name == "m.onnx":  # Its one metadata key is longer than that.
        lengths = (encoded([(8, size + extra)])[1:] for extra in (7, 1))
        head = onnx_file() + b"\x72%s\x0a%s" % tuple(lengths)
    with (path := write(name, head)).open("rb+") as file:
        file.truncate(len(head) + size + 1)
    status, error, _ = confined("inspect", path)
    assert (status, f"is {size:,}" in error) == (2, True), error


@pytest.mark.parametrize("name", READ)
def test_much_repetition_is_read_quickly(name, confined, write):
    status, error, seconds = confined("inspect", write(name, READ[name]()))
    assert status == 0, error
    assert seconds < SECONDS


def chain(first, step):
    return " ".join([first, *(f"v{i + 1} = {step.replace('v', f'v{i}')}" for i in range(60))])


GRAPHS = {
    "keepdims": "y = SplitToSequence<keepdims = 2000000000>(x)",
    "nothing to scan": "y = Scan<body = b () => () {}, num_scan_inputs = 0>(x)",
    "squared number": chain("v0 = Identity(3)", "Mul(v, v)"),
    "power": chain("v0 = Identity(3)", "Pow(v, 64)"),
    "squared size": chain("v0 = Size(x)", "Mul(v, v)"),
    "squared float": chain("s = Size(x) v0 = Cast<to = 1>(s)", "Mul(v, v)"),
    "squared fraction": chain("v0 = Identity(1.5)", "Mul(v, v)"),
    "squared range": chain("v0 = Range(2, 1000, 1)", "Mul(v, v)"),
    "product": "v0 = Identity([3]) "
    + " ".join(f"t{i} = Tile(v{i}, [9]) v{i + 1} = ReduceProd(t{i})" for i in range(60)),
    "parity": chain("s = Size(x) c = Less(s, 9) v0 = Greater(s, 5)", "Xor(v, c)"),
    "squared bounds": chain("c = Expand(3, [99]) v0 = ReduceMax(c)", "Mul(v, v)"),
    "doubled list": chain("v0 = Shape(x)", "Concat<axis = 0>(v, v)"),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_small_graph_cannot_make_its_proof_large(name, confined, write):
    path = write("m.onnx", parsed("float[n, 3] x", GRAPHS[name]).SerializeToString())
    status, error, seconds = confined("inspect", "--contract", path)
    assert status == 0, error
    assert seconds < SECONDS

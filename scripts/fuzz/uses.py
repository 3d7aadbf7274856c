"""Do with a damaged file what a user would, and hold the outcome to the promises."""

import io
import json
import sys
import time
import tomllib
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from random import Random

import dltypes
from dltypes.cli import cli
from dltypes.formats.keras import screen as keras_screen
from dltypes.formats.tensorflow import screen as saved_model_screen
from dltypes.formats.torch import screen as pt2_screen
from dltypes.symbolic.dim import MAX_TEXT
from dltypes.symbolic.expression import parse_constraint, parse_exported_dim

_SCREENS: dict[str, Callable[[Path], object]] = {
    ".pt2": pt2_screen.screen,
    ".keras": keras_screen.screen,
    ".saved": saved_model_screen.screen,
}
_WEIGHTS = (".safetensors", ".safetensors.index.json", ".npz", ".npy", ".checkpoint")
# The share of cases that may start a runtime, which takes as long as a hundred others.
_WITH_RUNTIME = 0.003
_RUNTIMES = ("onnxruntime", "onnx_ir", "tensorflow", "keras", "ai_edge_litert")


def use(model: Path, original: Path, rng: Random) -> bool:
    """Whether it was read. Anything that is raised is a fault."""
    sys.modules.update(dict.fromkeys(["torch", *_RUNTIMES]))  # Then they count as missing.
    if rng.random() < _WITH_RUNTIME:
        for name in _RUNTIMES:
            del sys.modules[name]
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_read = _use_text(model) if model.suffix == ".txt" else _use_file(model, original, rng)
    assert not caught, f"it warns: {caught[0]}"
    return is_read


def _run(*args: object) -> tuple[int, str]:
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as errors:
        try:
            cli(list(map(str, args)), color=True)
        except SystemExit as end:
            status = int(end.code or 0)
    printed, complaint = out.getvalue(), errors.getvalue()
    assert status in (0, 1, 2), f"it exits with {status}"
    assert status != 2 or complaint, "it fails and does not say why"
    assert "ran out of memory" not in complaint, complaint
    bare = printed + complaint
    for style in ("0", "1", "31", "32", "33", "36"):
        bare = bare.replace(f"\x1b[{style}m", "")
    assert bare.replace("\n", "").isprintable(), f"it prints a control character: {bare!r}"
    return status, printed if status != 2 else complaint


def timed(*args: object) -> tuple[int, str, float]:
    """A command's exit status, its output or else its error, and the CPU time that it took."""
    start = time.process_time()
    return *_run(*args), time.process_time() - start


def _use_file(model: Path, original: Path, rng: Random) -> bool:
    if model.name.endswith(_WEIGHTS) and rng.random() < 0.5:
        source = model / "weights" if model.suffix == ".checkpoint" else model
        result = model.with_name(rng.choice(["out.safetensors", "out.npz"]))
        status, _ = _run("convert", source, result, *rng.choice([[], ["--dtype", "float16"]]))
        assert result.exists() == (status == 0), "the exit status and the result disagree"
        assert status or _run("inspect", result)[0] == 0, "the result cannot be read"
        return status != 2
    if model.suffix in _SCREENS:
        with suppress(dltypes.DLTypesError):
            _SCREENS[model.suffix](model)
    if _run("inspect", model)[0]:
        return False
    is_document = model.name in ("model.toml", "model.json")
    match rng.randrange(4):
        case 0:
            _store_and_read(model, "stored.toml", tomllib.loads, "--contract")
        case 1:
            _store_and_read(model, "stored.json", json.loads, "--format", "json")
        case 2:
            _run(
                "check",
                original.with_name("twin.onnx") if is_document else original,
                "--against",
                model,
            )
        case _ if is_document:
            with suppress(dltypes.DLTypesError):
                dltypes.check(dltypes.signature(model), against=original).to_dict()
        case _:
            _run("check", model, *rng.choice([[], ["--format", "json"], ["--against", original]]))
    return True


def _store_and_read(model: Path, name: str, parse: Callable[[str], object], *flags: str) -> None:
    status, text = _run("inspect", model, *flags)
    if status == 0:
        parse(text)
        (stored := model.with_name(name)).write_text(text)
        status, complaint = _run("inspect", stored)
        # A damaged model may take no input at all, and no contract can say that.
        assert status == 0 or "no input meets" in complaint, f"it cannot read its own: {complaint}"


def _use_text(model: Path) -> bool:
    text, is_read = model.read_bytes().decode(errors="surrogateescape"), False
    for parse in (dltypes.spec, parse_constraint, parse_exported_dim):
        try:
            found = parse(text)
        except dltypes.DLTypesError:
            continue
        if found is not None:
            is_read = True
            # Multiplied out, a very long or deep one may be beyond the limits.
            if len(printed := str(found)) <= MAX_TEXT and printed.count("(") < 20:
                assert str(parse(printed)) == printed, f"`{printed}` reads as something else"
            with suppress(dltypes.DLTypesError):
                _solve(text, found)
    return is_read


def _solve(text: str, found: object) -> None:
    if isinstance(found, dltypes.TensorSpec):
        wanted = dltypes.signature(inputs=[found], outputs=["float32[n]"])
        dltypes.check(wanted, against=dltypes.signature(inputs=[found], outputs=[found]))
    else:
        names = sorted(getattr(found, "symbols", ()))
        dltypes.signature(inputs=[f"int8[{name}]" for name in names], require=text)

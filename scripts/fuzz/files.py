"""Damage a seed, each kind of file in the way that its structure asks for."""

import ast
import io
import shutil
import tomllib
import warnings
import zipfile
from pathlib import Path
from random import Random

from scripts.fuzz import values
from scripts.fuzz.wire import ProtobufDamage, damaged_flatbuffer

# What reading a file that was damaged in an earlier round can raise.
# Python's parser raises MemoryError for text that is nested too deeply.
_UNREADABLE = (ValueError, SyntaxError, RecursionError, TypeError, MemoryError)


class Damage:
    """Each folder in `seeds` has one file or folder named `model*`, and its side files."""

    def __init__(self, seeds: Path) -> None:
        self._groups = [sorted(group.iterdir()) for group in sorted(seeds.iterdir())]
        self._protobuf = {
            suffix: ProtobufDamage(file.read_bytes() for file in sorted(seeds.rglob(f"*{suffix}")))
            for suffix in (".onnx", ".pb")
        }

    def write(self, case: Path, rng: Random) -> tuple[Path, Path]:
        """The damaged model, and the seed that it came from."""
        seed = rng.choice(rng.choice(self._groups))
        shutil.copytree(seed, case)
        (model,) = case.glob("model*")
        files = sorted(file for file in case.rglob("*") if file.is_file())
        file = rng.choices(files, [_interest(file.name) for file in files])[0]
        file.write_bytes(self._damaged(file.name, file.read_bytes(), rng))
        return model, seed / model.name

    def _damaged(self, name: str, data: bytes, rng: Random) -> bytes:
        if data[:2] == b"PK" and rng.random() < 0.85:
            return self._archive(data, rng)
        for _ in range(rng.choice([1, 1, 1, 2, 2, 3, 6])):
            try:
                data = self._once(Path(name).suffix, data, rng)
            except _UNREADABLE:
                data = values.damaged_bytes(data, rng)
        return data

    def _once(self, suffix: str, data: bytes, rng: Random) -> bytes:
        if rng.random() < 0.08 or len(data) > 1 << 19:
            return values.damaged_bytes(data, rng)
        match suffix:
            case ".onnx" | ".pb":
                return self._protobuf[suffix](data, rng)
            case ".tflite" | ".jaxexp":
                return damaged_flatbuffer(data, rng)
            case ".toml" if rng.random() < 0.8:
                return values.as_toml(
                    values.damaged_tree(tomllib.loads(data.decode()), rng)
                ).encode()
            case ".toml" | ".txt":
                return values.damaged_text(data.decode(), rng).encode(errors="surrogatepass")
            case ".json":
                return values.damaged_json(data.decode(), rng).encode()
            case ".safetensors":
                end = 8 + int.from_bytes(data[:8], "little")
                header = values.damaged_json(data[8:end].decode(), rng).encode()
                return len(header).to_bytes(8, "little") + header + data[end:]
            case ".npy":
                return _damaged_array(data, rng)
        if data[:2] == b"PK":  # The directory, at its end.
            return data[:-400] + values.damaged_bytes(data[-400:], rng)
        if suffix == ".h5":
            return _damaged_addresses(data, rng)
        return values.damaged_bytes(data, rng)

    def _archive(self, data: bytes, rng: Random) -> bytes:
        with zipfile.ZipFile(io.BytesIO(data)) as source:
            members = [(name, source.read(name)) for name in source.namelist()]
        (index,) = rng.choices(range(len(members)), [_interest(name) for name, _ in members])
        name, content = members[index]
        match rng.randrange(20):
            case 0:
                del members[index]
            case 1:
                members += [members[index]] * values.repeats(rng, len(content) + 100)
            case 2:
                members[index] = (
                    values.damaged_text(name, rng).replace("\ud800", "")[:9999],
                    content,
                )
            case _:
                members[index] = name, self._damaged(name, content, rng)
        method = rng.choice([zipfile.ZIP_STORED] * 3 + [zipfile.ZIP_DEFLATED])
        with (
            zipfile.ZipFile(result := io.BytesIO(), "w") as target,
            warnings.catch_warnings(action="ignore"),
        ):
            for name, content in members:
                target.writestr(zipfile.ZipInfo(name), content, method, 1)
        return result.getvalue()


def _interest(name: str) -> int:
    """Most of the damage goes to the files that have structure."""
    if name.endswith(("model.json", ".onnx", "saved_model.pb")):
        return 40
    return (
        10
        if name.endswith((".json", ".h5", ".npy", ".pt", ".pkl", ".index", ".safetensors"))
        else 1
    )


def _damaged_array(data: bytes, rng: Random) -> bytes:
    end = 10 + int.from_bytes(data[8:10], "little")
    header = ast.literal_eval(data[10:end].decode())
    if rng.random() < 0.3:
        kind = (
            rng.choice("<>|=") + rng.choice("biufcOSUVMm") + rng.choice(["", "1", "2", "3", "16"])
        )
        text = repr(dict(header, descr=kind + rng.choice(["", "", ",i4", "[s]", "x"])))
    elif rng.random() < 0.5:
        text = repr(values.damaged_tree(dict(header), rng))
    else:
        text = values.damaged_text(repr(header), rng)
    encoded = text.encode(errors="surrogatepass")[:0xFFFF]
    return data[:8] + len(encoded).to_bytes(2, "little") + encoded + data[end:]


def _damaged_addresses(data: bytes, rng: Random) -> bytes:
    """HDF5 is mostly zeros, and words that point to one another."""
    used = [at for at in range(0, len(data) - 8, 8) if data[at : at + 8] != bytes(8)] or [0]
    at, other = rng.choice(used), rng.choice(used)
    if rng.random() < 0.4:
        return data[:at] + data[other : other + 8] + data[at + 8 :]
    return data[:at] + values.damaged_bytes(data[at : at + 8], rng).ljust(8)[:8] + data[at + 8 :]

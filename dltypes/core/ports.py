"""Named, possibly nested, collections of specs: a model's inputs, outputs or parameters."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from dltypes.core.spec import TensorSpec
from dltypes.errors import SpecError, did_you_mean, excerpt, listing

MAX_NESTING = 32
_MAX_MARKS = 64

Path: TypeAlias = tuple[str | int, ...]


@dataclass(frozen=True)
class Port:
    """One tensor of a collection.

    `named` is false where the format stores no name and `path` was made up from the position.
    `alias` is a second name under which the same file knows the tensor.
    """

    path: Path
    spec: TensorSpec
    named: bool = True
    alias: str | None = None

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))


class Ports(Mapping[str, TensorSpec]):
    """Specs by dotted name, in order.

    `known` is false where the source does not list them, and `ordered` where it stores no order.
    """

    def __init__(
        self, ports: Iterable[Port] = (), *, known: bool = True, ordered: bool = True
    ) -> None:
        self.entries = tuple(ports)
        self.known = known
        self.ordered = ordered
        self._specs: dict[str, TensorSpec] = {}
        for port in self.entries:
            if (name := port.name) in self._specs:
                raise SpecError(f"two tensors are called `{name}`")
            self._specs[check_name(name)] = port.spec

    def __getitem__(self, name: str) -> TensorSpec:
        return self._specs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def __hash__(self) -> int:
        return hash(frozenset(self._specs.items()))

    def __repr__(self) -> str:
        return repr(self._specs)


def check_name(name: str) -> str:
    """JSON can spell half of a surrogate pair, and then no other format can hold the name."""
    if not name.isascii() and re.search("[\ud800-\udfff]", name):
        raise SpecError(f"the name {excerpt(ascii(name))} is not Unicode text", "rename it")
    return name


UNKNOWN_PORTS = Ports(known=False)


def map_specs(ports: Ports, rewrite: Callable[[Port], TensorSpec]) -> Ports:
    entries = (replace(port, spec=rewrite(port)) for port in ports.entries)
    return Ports(entries, known=ports.known, ordered=ports.ordered)


def require_inputs(names: Iterable[str], inputs: Iterable[str]) -> None:
    """Refuse a name that is not among a model's inputs."""
    inputs = list(inputs)
    for name in names:
        if name not in inputs:
            hint = did_you_mean(name, inputs, f"its inputs are {listing(inputs)}")
            raise SpecError(f"the model has no input `{name}`", hint)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf of nested mappings, lists and tuples, with the path to it. None is no leaf."""
    if len(path) > MAX_NESTING:
        raise SpecError(f"tensors are nested more than {MAX_NESTING} levels deep")
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if isinstance(tree, Mapping):
        for key, child in tree.items():
            yield from leaves(child, (*path, str(key)))
    elif isinstance(tree, list | tuple):
        for index, child in enumerate(tree):
            yield from leaves(child, (*path, index))
    elif tree is not None:
        yield path, tree


def port_at(path: Path, spec: TensorSpec, stem: str, alias: str | None = None) -> Port:
    """The port at a path. Where only a position is known, it is called `<stem>_<position>`."""
    if path and isinstance(path[0], str):
        return Port(path, spec, alias=alias)
    return Port((f"{stem}_{path[0] if path else 0}", *path[1:]), spec, named=False, alias=alias)


def ports_of(tree: Any, stem: str, read: Callable[[Any], TensorSpec]) -> Ports:
    return Ports(port_at(path, read(leaf), stem) for path, leaf in leaves(tree))


def nest(items: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    """The inverse of `leaves`: nested dicts, and lists where the keys are positions."""
    root: dict[Any, Any] = {}
    branches = []
    for path, value in items:
        branch = root
        for key in path[:-1]:
            if key not in branch:
                branch[key] = {}
                branches.append((branch, key))
            branch = branch[key]
        branch[path[-1]] = value
    for parent, key in reversed(branches):
        if all(isinstance(index, int) for index in parent[key]):
            parent[key] = [parent[key].get(index) for index in range(max(parent[key]) + 1)]
    return root


def unique_name(wanted: str, taken: set[str], mark: str) -> str:
    """With enough of `mark` after it, or else a number. It is added to `taken`."""
    name, count = wanted, 0
    while name in taken:
        count += 1
        name = wanted + (mark * count if count <= _MAX_MARKS else f"{mark}{len(taken) + count}")
    taken.add(name)
    return name


def axis_symbol(port: str, axis: int, taken: set[str]) -> str:
    """A new symbol `<port>_<axis>`, for a dim with no usable name. It is added to `taken`."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", port)[:200] + f"_{axis}"
    return unique_name("_" + name if name[0].isdigit() else name, taken, "_")


def in_natural_order(ports: Iterable[Port]) -> Ports:
    """For formats that store no order: by name, with `output_2` before `output_10`."""

    def key(port: Port) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), port.name)

    return Ports(sorted(ports, key=key), ordered=False)

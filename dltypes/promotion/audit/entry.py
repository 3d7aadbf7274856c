"""Audit a function that is named on the command line. This runs in a child process."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from dltypes.annotations import fitting, representatives
from dltypes.annotations.holdings import Holdings, holdings_of
from dltypes.annotations.signatures import Inexpressible, annotated_call
from dltypes.annotations.tracing import annotated_function
from dltypes.core.codes import SEVERITIES
from dltypes.core.dtype_names import from_array_dtype
from dltypes.core.finding import Finding, Report
from dltypes.core.ports import Ports
from dltypes.core.signature import Signature, name_anonymous_dims
from dltypes.errors import DLTypesError, RunError, UsageError, closest
from dltypes.exchange.converter import convert
from dltypes.inference.signatures import all_signatures, from_parts
from dltypes.promotion import rules
from dltypes.promotion.audit import audit
from dltypes.protocols import Array, Feeds, Runnable, registry
from dltypes.system.importing import import_named
from dltypes.system.progress import progress
from dltypes.verify import data, inputs
from dltypes.verify.plan import plan
from dltypes.verify.samples import as_saved

_SOURCES = ("torch", "jax", "tensorflow")


@dataclass(frozen=True)
class Request:
    function: str
    to: str
    inputs: Mapping[str, str]
    data: str | None
    source: str | None


def audit_entry(request: Request) -> Report:
    declared = from_parts(dict(request.inputs), None, (), None) if request.inputs else None
    progress(f"importing {request.function}")
    module, function = _find(request.function)
    runs = _Runs(function, module, request)
    progress(f"running {request.function}")
    if request.data is not None:
        for batch in audited_batches(request.data, declared, function):
            runs.run(batch)
    elif declared := declared or _annotated(function, required=True):
        _run_on_made_up_values(declared, runs, holdings_of(function), not request.inputs)
    else:
        runs.run({})
    return _once_per_line(runs.reports, request.function)


def _run_on_made_up_values(
    declared: Signature, runs: _Runs, held: Holdings, is_hinted: bool
) -> None:
    usual = representatives.usual_dtypes(runs.source, held.weights)
    typed = representatives.with_one_dtype(declared.inputs, usual, {})
    ranked = (representatives.with_one_rank(typed, {}, count) for count in (1, 2, 0))
    failure: RunError | None = None
    for ports in {str(list(ports.values())): ports for ports in ranked}.values():
        concrete = name_anonymous_dims(replace(declared, inputs=ports))
        generator = inputs.InputGenerator(concrete, runs)
        try:
            generator.run_source(plan(concrete, {})[0].sizes)
            return
        except RunError as error:
            failure = failure or error
        # The weights may fix a dim that a hint only names.
        if is_hinted and (held.weights or held.settings):
            trial = functools.partial(runs.accepts, generator)
            if sizes := fitting.working_sizes(concrete.inputs, held, trial, {}):
                generator.run_source(sizes)
                return
    assert failure is not None
    raise failure


def audited_batches(path: str, declared: Signature | None, function: Any) -> Iterator[Feeds]:
    """Fitted to what is declared. Otherwise the dtypes are the question, and stay as saved."""
    if declared:
        yield from (batch.load() for batch in as_saved(path, name_anonymous_dims(declared)))
        return
    annotated = _annotated(function) or Signature()
    for label, columns in data.sources(path):
        names = _arguments_among(columns, function)
        ports = Ports(port for port in annotated.inputs.entries if port.name in names)
        rest = {name: columns[name][...] for name in names if name not in ports}
        if not ports:
            yield rest
            continue
        typed = name_anonymous_dims(replace(annotated, inputs=ports))
        for batch in as_saved(label, typed):
            yield {**batch.load(), **rest}


def _arguments_among(names: Collection[str], function: Any) -> list[str]:
    """Without arrays that the function has no use for, such as labels."""
    try:
        parameters = inspect.signature(_inner(function)).parameters
    except ValueError:
        return list(names)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if takes_any or parameters.keys().isdisjoint(names):
        return list(names)
    # One that looks misspelt stays, to be refused.
    unfilled = parameters.keys() - set(names)
    return [name for name in names if name in parameters or closest(name, unfilled)]


def _inner(function: Any) -> Any:
    return getattr(function, "forward", getattr(function, "call", function))


def _find(name: str) -> tuple[ModuleType, Callable[..., Any]]:
    home, _, path = name.rpartition(":")
    if not home or not path:
        raise UsageError(f"`{name}` does not name a function", "write package.module:function")
    module, found = import_named(name)
    if isinstance(found, type) or not callable(found):
        raise UsageError(
            f"`{name}` is not a function", "name a function, or an instance of a model"
        )
    return module, found


def _annotated(function: Any, *, required: bool = False) -> Signature | None:
    try:
        if call := annotated_call(annotated_function(function)):
            return Signature(call.inputs)
        found = all_signatures(getattr(function, "forward", function))[0]
    except DLTypesError as error:
        if required and isinstance(error, Inexpressible):
            raise
        return None
    return found if found.inputs else None


class _Runs(Runnable):
    """Audits the function on each batch that it is given."""

    def __init__(self, function: Any, module: ModuleType, request: Request) -> None:
        self._function, self._module, self._request = function, module, request
        self.reports: list[Report] = []

    def run(self, feeds: Feeds, /) -> list[Array]:
        given = {name: self._tensor(array) for name, array in feeds.items()}
        args, kwargs = self._arguments(given)
        # A partial would hide what kind of function it is, so it is only for this one name.
        function = self._function
        if "to" in kwargs:
            function = functools.partial(function, to=kwargs.pop("to"))
        self.reports.append(audit(function, *args, to=self._request.to, **kwargs))
        return []

    def accepts(self, generator: inputs.InputGenerator, sizes: Mapping[str, int]) -> bool:
        """Without an audit, which would take longer."""
        feeds = generator.make(sizes, inputs.Style(cautious=True, zeros=True))
        args, kwargs = self._arguments({name: self._tensor(x) for name, x in feeds.items()})
        try:
            self._function(*args, **kwargs)
        except Exception:
            return False
        return True

    def _tensor(self, array: Array) -> Any:
        source, dtype = self.source, from_array_dtype(array.dtype)
        if source == "jax" and not sys.modules["jax"].config.jax_enable_x64:
            dtype = rules.held("jax", dtype)
        return convert(array, source, dtype=dtype, copy=True)

    @functools.cached_property
    def source(self) -> str:
        if self._request.source:
            return self._request.source
        with suppress(DLTypesError):
            call = annotated_call(annotated_function(self._function))
            if call and len(named := call.frameworks.intersection(_SOURCES)) == 1:
                return next(iter(named))
        things = [self._function], list(vars(self._module).values())
        for candidates in things:
            found = {name for value in candidates for name in _frameworks_of(value)}
            if len(found) == 1:
                return found.pop()
        loaded = [name for name in _SOURCES if name in sys.modules]
        if len(loaded) != 1:
            raise UsageError(
                f"it is not clear whose tensors {self._request.function} takes",
                "pass --from torch, --from jax or --from tensorflow",
            )
        return loaded[0]

    def _arguments(self, given: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """By name where the function has those names, and otherwise in order."""
        try:
            parameters = inspect.signature(_inner(self._function))
        except ValueError:
            return list(given.values()), {}
        ways: list[tuple[list[Any], dict[str, Any]]] = [([], given)]
        if parameters.parameters.keys().isdisjoint(given):
            ways.append((list(given.values()), {}))
        problem = None
        for args, kwargs in ways:
            try:
                bound = parameters.bind(*args, **kwargs)
            except TypeError as error:
                problem = problem or error
            else:
                return list(bound.args), dict(bound.kwargs)
        raise UsageError(
            f"{self._request.function} cannot be called with those inputs: {problem}",
            "pass --input NAME=SPEC for each argument, or --data",
        )


def _frameworks_of(value: Any) -> set[str]:
    if isinstance(value, ModuleType):
        found = {value.__name__.partition(".")[0]}
    else:
        found = set(registry.owners(value, "audit_hooks"))
    if "keras" in found:
        return {sys.modules["keras"].backend.backend()}
    return found.intersection(_SOURCES)


def _once_per_line(reports: list[Report], name: str) -> Report:
    """Over several batches, each line's gravest finding and the worst verdict."""
    gravest: dict[str | None, Finding] = {}
    for finding in (finding for report in reports for finding in report.findings):
        pair = gravest.get(finding.where, finding), finding
        gravest[finding.where] = max(pair, key=lambda f: SEVERITIES.index(f.severity))
    results = (report.models[0] for report in reports)
    worst = max(results, key=lambda r: ("tested", "unchecked", "failed").index(r.verdict))
    return Report(tuple(gravest.values()), (replace(worst, file=name),))

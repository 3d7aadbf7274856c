"""Run a model on small inputs, to learn what it takes, returns and caches before it is traced."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dltypes.core.declare import declare
from dltypes.core.ports import Ports, nest
from dltypes.core.signature import Signature, input_domain, name_anonymous_dims, substitute_symbols
from dltypes.core.sizes import nearest_sizes, sizes_from_shapes
from dltypes.core.spec import with_symbols
from dltypes.errors import RunError, SpecError, UsageError, did_you_mean, failing_as, listing
from dltypes.inference.signatures import from_parts
from dltypes.protocols import Tracing
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import Constraint, at_most
from dltypes.symbolic.dim import Dim, Expr, evaluate, symbol
from dltypes_torch.isolation import own_random_state, quietly, restoring
from dltypes_torch.tracing import nested_path
from dltypes_transformers.inputs import Inputs, setting
from dltypes_transformers.wrappers import Wrapper, takes

_POSITIONS = """max_position_embeddings max_target_positions max_source_positions
    max_decoder_position_embeddings max_encoder_position_embeddings max_seq_len""".split()
# Some tables keep their first rows for padding.
_RESERVED_ROWS = 4
_TABLE = re.compile("position|pos_emb")
_FIRST_TOKEN, _LARGE = 5, 200


@dataclass(frozen=True)
class Interface:
    """A wrapper, and its inputs in dltypes' own symbols."""

    wrapper: Wrapper
    signature: Signature
    usual: Mapping[str, int]
    traced: Mapping[str, int]
    rows: Mapping[str, int]
    # For `batch`, `seq`, `past` and the like, the dim that stands for it in the caller's specs.
    dims: Mapping[str, Dim]
    # The sizes of a picture or a sound that are free, though the model may not convert so.
    doubtful: tuple[str, ...] = ()
    # Why those were fixed, where the model itself takes other sizes.
    why_fixed: str | None = None

    @classmethod
    def of(cls, wrapper: Wrapper, inputs: Inputs) -> Interface:
        signature = from_parts(dict(inputs.specs), None, inputs.limits, None)
        rows = dict(inputs.rows)
        with suppress(NotImplementedError, AttributeError):
            rows.setdefault("input_ids", wrapper.model.get_input_embeddings().num_embeddings)
        dims = {name: symbol(name) for name in signature.symbols}
        return cls(wrapper, signature, inputs.usual, inputs.traced, rows, dims)

    def sizes(self, **wanted: int) -> dict[str, int]:
        """As near as the caller's specs and limits allow. The first that is named matters most."""
        named = {
            own: size
            for name, size in wanted.items()
            if (own := getattr(self.dims.get(name), "symbol", None))
        }
        rest = {name: self.usual[name] for name in self.signature.symbols if name not in named}
        return nearest_sizes(named | rest, input_domain(self.signature)) or dict(self.usual)

    def size_of(self, name: str, sizes: Mapping[str, int]) -> int:
        return evaluate(self.dims.get(name, 0), sizes)

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        inputs = self.signature.inputs.items()
        return {name: with_symbols(spec, sizes).sizes or () for name, spec in inputs}

    def make(self, sizes: Mapping[str, int]) -> dict[str, torch.Tensor]:
        """Valid values, with masks that hide nothing."""
        random, made = torch.Generator().manual_seed(0), {}
        for name, shape in self.shapes(sizes).items():
            dtype = self.signature.inputs[name].dtype.to("torch")  # type: ignore[union-attr]
            if dtype.is_floating_point and "mask" not in name:
                values = torch.randn(shape, generator=random)
            elif name == "position_ids":
                values = (torch.arange(shape[-1]) + self.size_of("past", sizes)).expand(shape)
            elif name.endswith("input_ids"):
                rows = self.rows.get("input_ids", 2)
                values = torch.randint(min(_FIRST_TOKEN, rows - 1), rows, shape, generator=random)
            else:
                values = torch.full(shape, int("mask" in name or dtype == torch.bool))
            made[name] = values.to(self.wrapper.device, dtype).contiguous()
        return made

    def run(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """Raises RunError."""
        inputs = self.make(sizes)
        # A mask that hides nothing is skipped, even if it does not fit.
        if (mask := inputs.get("attention_mask")) is not None and mask.shape[-1] > 1:
            mask[0, -1] = 0
        with calling(self.wrapper):
            return dict(self.wrapper(**nested(inputs)))

    def runs(self, sizes: Mapping[str, int]) -> bool:
        with suppress(RunError):
            self.run(sizes)
            return True
        return False

    def pinned(self, cause: str | None = None) -> Interface:
        pins = {name: self.usual[name] for name in self.doubtful}
        signature = substitute_symbols(self.signature, pins)
        return replace(self, signature=signature, doubtful=(), why_fixed=cause)


def nested(feeds: Mapping[str, Any]) -> dict[str, Any]:
    return nest((nested_path((name,)), value) for name, value in feeds.items())


@contextmanager
def calling(module: torch.nn.Module) -> Iterator[None]:
    """Run the model as it is run when it is compared. Raises RunError."""
    with (
        failing_as(RunError),
        torch.no_grad(),
        quietly(),
        own_random_state(),
        restoring(module, parameters=False),
    ):
        yield


def first_that_runs(
    wrapper: Wrapper, candidates: Iterable[Inputs], tracing: Tracing
) -> tuple[Interface, dict[str, Any]]:
    """With the caller's specs in it, and what it returns at its usual sizes."""
    failure = None
    for inputs in candidates:
        interface = with_callers_specs(Interface.of(wrapper, inputs), tracing.declared)
        try:
            outputs = interface.run(interface.usual)
        except RunError as error:
            failure = failure or (interface, error)
            continue
        stated = tracing.declared.inputs if tracing.declared else ()
        doubtful = [name for name in inputs.doubtful if name in interface.signature.symbols]
        if doubtful and next(iter(inputs.specs)) not in stated:
            interface = _free_if_it_can_be(replace(interface, doubtful=tuple(doubtful)), tracing)
        return interface, outputs
    hint = "say what it takes with --input NAME=SPEC, or convert it for another --task"
    if failure is None:
        raise UsageError("its config does not give the size of its input", hint)
    specs = listing(f"{name}: {spec}" for name, spec in failure[0].signature.inputs.items())
    raise RunError(f"the model does not run on {specs}: {failure[1].message}", hint)


def _free_if_it_can_be(interface: Interface, tracing: Tracing) -> Interface:
    """A picture's size stays free only if the model takes the same steps at an odd size."""
    usual = {name: interface.usual[name] for name in interface.doubtful}
    other = {name: size // 2 if size > _LARGE else 2 * size for name, size in usual.items()}
    if tracing.usual_sizes or (steps := _steps_at(interface, other)) is None:
        return interface.pinned()
    if len(other) > 1 and _steps_at(interface, {name: n + 3 for name, n in other.items()}) != steps:
        return interface.pinned("the model takes other steps at some sizes")
    return interface


def _steps_at(interface: Interface, sizes: Mapping[str, int]) -> list[str] | None:
    steps: list[str] = []

    class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            steps.append(op.__name__)
            return op(*args, **(kwargs or {}))

    with Recorder():
        return steps if interface.runs({**interface.usual, **sizes}) else None


def with_callers_specs(interface: Interface, declared: Signature | None) -> Interface:
    """They name, fix or free the dims of an input, or add an input."""
    if declared is None:
        return interface
    own, declared = interface.signature, name_anonymous_dims(declared)
    for port in declared.inputs.entries:
        if port.name not in own.inputs and not takes(interface.wrapper.model, port.name):
            hint = did_you_mean(port.name, own.inputs, f"its inputs are {listing(own.inputs)}")
            raise UsageError(f"the model has no input `{port.name}`", hint)
    known = Ports(port for port in declared.inputs.entries if port.name in own.inputs)
    # A dtype of the caller's, such as int32 for the tokens, stands in place of the usual one.
    retyped = (
        replace(port, spec=replace(port.spec, dtypes=known[port.name].dtypes))
        if port.name in known and known[port.name].dtype
        else port
        for port in own.inputs.entries
    )
    renamed = declare(replace(own, inputs=Ports(retyped)), Signature(known))
    added = (port for port in declared.inputs.entries if port.name not in own.inputs)
    signature = replace(renamed, inputs=Ports([*renamed.inputs.entries, *added]))

    def translated(sizes: Mapping[str, int]) -> dict[str, int]:
        wanted = dict.fromkeys(signature.symbols, _FIRST_TOKEN)
        for name, shape in interface.shapes(sizes).items():
            wanted |= sizes_from_shapes(signature.inputs, {name: shape})
        if (found := nearest_sizes(wanted, input_domain(signature))) is None:
            raise SpecError("no sizes were found that meet the limits")
        return found

    usual, traced = translated(interface.usual), translated(interface.traced)
    pairs = (
        pair
        for name, spec in own.inputs.items()
        for pair in zip(spec.shape or (), signature.inputs[name].shape or (), strict=True)
    )
    dims = bind(
        (old, new) for old, new in pairs if isinstance(old, Expr) and isinstance(new, int | Expr)
    )
    return replace(interface, signature=signature, usual=usual, traced=traced, dims=dims)


def with_callers_limits(interface: Interface, require: Sequence[Constraint]) -> Interface:
    """They bound the sizes that it is run at. A limit that leaves a dim one size does not bound the
    trace, which would then lose that dim."""
    limited = replace(interface, signature=declare(interface.signature, None, require))
    domain = input_domain(limited.signature)
    traced = nearest_sizes(
        {name: interface.traced[name] for name in limited.signature.symbols}, domain
    )
    traced = {
        name: size if size > 1 else interface.traced[name] for name, size in (traced or {}).items()
    }
    return replace(limited, usual=limited.sizes(), traced=traced)


def with_position_limit(interface: Interface) -> Interface:
    """The config's number of positions is a limit only where the model fails just beyond it.

    That needs a table of that length, which rotary and relative positions do not have.
    """
    model, signature = interface.wrapper.model, interface.signature
    if "seq" not in interface.dims:
        return interface
    past, seq = interface.dims.get("past", 0), interface.dims["seq"]
    grows = getattr(past, "symbol", None) or getattr(seq, "symbol", None)
    tables = [weight for name, weight in model.named_parameters() if _TABLE.search(name)]
    tables += [part.weight for part in model.modules() if isinstance(part, torch.nn.Embedding)]
    rows = {table.shape[0] for table in (*tables, *model.buffers()) if table.dim() > 1}
    stated = (setting(model.config, name) for name in _POSITIONS)
    smallest = dict.fromkeys(signature.symbols, 1)

    def runs(tokens: int) -> bool:
        others = evaluate(past + seq, smallest) - 1
        return interface.runs(smallest | {str(grows): tokens - others})

    for most in sorted({n for n in stated if isinstance(n, int) and n > 0}) if grows else ():
        if not any(0 <= count - most <= _RESERVED_ROWS for count in rows) or runs(most + 1):
            continue
        if found := next(filter(runs, range(most, most - _RESERVED_ROWS, -1)), None):
            limits = (*signature.constraints, at_most(past + seq, found))
            return replace(interface, signature=replace(signature, constraints=limits))
    return interface


def needs_missing_weights(value: Any) -> bool:
    """Those are NaN."""
    return any(x.isnan().any() for x in pytree.tree_leaves(value) if torch.is_tensor(x))

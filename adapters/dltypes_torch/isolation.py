"""Use a caller's module without changing it, torch's state or the terminal."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import torch

from dltypes.system.quiet import without_logging

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[bool]:
    """Put the module in eval mode for a while. Yields whether any part of it was training."""
    modes = {part: part.training for part in module.modules()}
    # An unlifted export refuses `eval()`, and its graph does not read the flag.
    was_training = any(modes.values()) and not isinstance(module, torch.fx.GraphModule)
    try:
        if was_training:
            module.eval()
        yield was_training
    finally:
        for part, mode in modes.items():  # Parents come first.
            if part.training != mode:
                part.train(mode)


@contextmanager
def restoring(module: torch.nn.Module, *, parameters: bool) -> Iterator[None]:
    """Undo what a call does to a module's attributes, hooks, buffers and, if asked, parameters."""
    attributes = {part: dict(vars(part)) for part in module.modules()}
    tables = (vars(part)[name] for part in attributes for name in _HOOKS if name in vars(part))
    hooks = [(table, dict(table)) for table in tables if isinstance(table, dict)]
    tensors = [*module.buffers(), *(module.parameters() if parameters else ())]
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        _put_back(attributes)
        for table, before in hooks:
            table.clear()
            table.update(before)
        for tensor, values in saved:
            if not torch.equal(tensor, values):
                tensor.detach().copy_(values)


def _put_back(attributes: dict[torch.nn.Module, dict[str, object]]) -> None:
    for part, before in attributes.items():
        vars(part).clear()
        vars(part).update(before)


@contextmanager
def own_random_state() -> Iterator[None]:
    """Draw fresh random numbers, and leave the caller's sequence where it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.seed()
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Hide what the exporters say of their own internals; their errors are reported anyway."""
    with (
        without_logging(),
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(io.StringIO()),
    ):
        yield


@contextmanager
def forgetting_attributes(module: torch.nn.Module) -> Iterator[None]:
    """Undo a call's assignments as it returns. torch 2.8 refuses to export a module that keeps a
    traced tensor, as every recurrent layer does."""
    attributes: dict[torch.nn.Module, dict[str, object]] = {}

    def remember(*_: object) -> None:
        attributes.update(
            {part: dict(vars(part)) for part in module.modules() if part not in attributes}
        )

    def restore(*_: object) -> None:
        _put_back(attributes)

    with (
        module.register_forward_pre_hook(remember, prepend=True),
        module.register_forward_hook(restore),
    ):
        yield


@contextmanager
def without_fused_attention() -> Iterator[None]:
    """torch 2.8 looks at a mask's values to choose that path, even while it exports."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)

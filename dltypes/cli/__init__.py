"""The `dltypes` command. Each verb is a module, imported only when it is run."""

from __future__ import annotations

import importlib
import os
import signal
import sys
from typing import Any, cast

import click

from dltypes import __version__
from dltypes.cli.output import FAILED_TO_RUN, print_error
from dltypes.cli.streams import guarded_streams
from dltypes.errors import DLTypesError
from dltypes.system import debug

VERBS = ("inspect", "check", "convert", "compare", "audit", "promote", "explain", "doctor")


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in VERBS:
            return None
        return cast("click.Command", importlib.import_module(f"{__name__}.{cmd_name}").command)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with debug.timing_steps():
                return super().invoke(ctx)
        except DLTypesError as error:
            print_error(error)
            ctx.exit(FAILED_TO_RUN)
        except MemoryError:
            print_error(DLTypesError("it ran out of memory", "give it more, or a smaller model"))
            ctx.exit(FAILED_TO_RUN)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dltypes")
def cli() -> None:
    """A type checker and type-safe converter for deep learning.

    Exits with 0 if all is well, 1 on a finding or a refused conversion, and 2 on bad usage, a
    missing package, a file that does not parse or output that cannot be written.
    """


def main() -> None:
    # Leave by the usual way, so that workers are ended and temporary files removed.
    # A KeyboardInterrupt that passes through an `exec` would make Python kill itself at the end.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    with guarded_streams():
        cli(prog_name="dltypes", color=False if os.environ.get("NO_COLOR") else None)

"""Keep a failed write to stdout or stderr from passing for a crash or for a finding."""

from __future__ import annotations

import io
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from dltypes.cli.output import FAILED_TO_RUN, print_error
from dltypes.errors import FileError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Stream(io.FileIO):
    """Remembers its first failure and drops what follows, so that the command can finish."""

    failure: OSError | None = None

    def write(self, data: ReadableBuffer, /) -> int:
        while self.failure is None:
            try:
                written: int | None = super().write(data)
            except OSError as error:
                self.failure = error
            else:
                if written is not None:
                    return written
                select.select([], [self], [])  # A non-blocking pipe is full for now.
        return memoryview(data).nbytes


@contextmanager
def guarded_streams() -> Iterator[None]:
    """For the rest of the process. Exits with 2 if stdout did not take all of the results."""
    sys.stdout, results = _guarded(sys.stdout)
    sys.stderr, _ = _guarded(sys.stderr)
    try:
        yield
    except SystemExit as ending:
        if results is None:
            raise
        sys.stdout.flush()
        is_signal = isinstance(ending.code, int) and ending.code > 128
        if results.failure is None or is_signal:
            raise
        # A reader such as `head` closes the pipe on purpose.
        if not isinstance(results.failure, BrokenPipeError):
            hint = "make room, or send it elsewhere; only what is printed was lost"
            print_error(FileError(f"cannot write to stdout: {results.failure.strerror}", hint))
        raise SystemExit(FAILED_TO_RUN) from None


def _guarded(text: TextIO) -> tuple[TextIO, _Stream | None]:
    if not isinstance(text, io.TextIOWrapper):
        return text, None
    text.reconfigure(errors="backslashreplace")
    if not isinstance(getattr(text.buffer, "raw", text.buffer), io.FileIO):
        return text, None  # Such as the console of Windows.
    stream = _Stream(text.fileno(), "w", closefd=False)
    # Buffered even under `python -u`, which would drop the rest of a partial write unnoticed.
    buffer = io.BufferedWriter(stream)
    return io.TextIOWrapper(buffer, text.encoding, text.errors, line_buffering=True), stream

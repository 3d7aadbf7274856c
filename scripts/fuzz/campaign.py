"""Run numbered cases in a child process, under a memory cap and a time limit for each."""

import faulthandler
import math
import os
import random
import resource
import shutil
import signal
import time
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dltypes.errors import RunError
from dltypes.system.worker import Worker
from scripts.fuzz.files import Damage
from scripts.fuzz.uses import use

# By the clock. It ends a case that waits for ever, or that is stuck where no signal reaches it.
_STUCK_SECONDS = 300


@dataclass(frozen=True)
class Limits:
    memory: int = 1 << 30
    seconds: float = 10


@dataclass
class Result:
    outcomes: Counter[str] = field(default_factory=Counter)
    # A report on the first case that failed at each place in the code.
    faults: dict[str, str] = field(default_factory=dict)
    seconds: float = 0
    slowest: float = 0
    peak_memory: int = 0

    def __str__(self) -> str:
        counts = ", ".join(f"{self.outcomes[key]:,} {key}" for key in ("read", "refused", "faulty"))
        return (
            f"{self.outcomes.total():,} cases ({counts}); "
            f"{self.seconds:.0f} s of CPU in them, the slowest {self.slowest:.1f} s; "
            f"peak memory {self.peak_memory >> 20} MiB"
        )


class TooSlow(BaseException):
    """No `Exception`, so that nothing under test catches it."""


def campaign(
    parser: str,
    folder: Path,
    numbers: Iterable[int],
    limits: Limits,
    seconds: float = math.inf,
    seed: int = 0,
) -> Result:
    """`folder` has the seeds. A case depends only on those, `seed` and its number."""
    damage, result, case = Damage(folder / "seeds"), Result(), folder / "case"
    deadline, numbers = time.monotonic() + seconds, iter(numbers)
    while True:
        with Worker("the case") as worker:
            worker.call(confine, limits.memory)
            for number in numbers:
                if time.monotonic() > deadline:
                    break
                shutil.rmtree(case, ignore_errors=True)
                model, original = damage.write(case, random.Random(f"{parser} {seed} {number}"))
                try:
                    outcome, spent, peak = worker.call(_try, model, original, number, limits)
                except RunError as death:
                    outcome, spent, peak = (death.message, death.message), 0, 0
                result.seconds += spent
                result.slowest = max(result.slowest, spent)
                result.peak_memory = max(result.peak_memory, peak)
                result.outcomes[outcome if isinstance(outcome, str) else "faulty"] += 1
                if isinstance(outcome, tuple) and outcome[0] not in result.faults:
                    kept = folder / f"fault-{seed}-{number}"
                    shutil.copytree(case, kept, dirs_exist_ok=True)
                    result.faults[outcome[0]] = f"{kept}, from {original}:\n{outcome[1]}"
                if not peak:
                    break
            else:
                return result
        if time.monotonic() > deadline:
            return result


def confine(memory: int) -> None:
    """For a child process."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each thread reserves memory that it never uses.
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _give_up(*_: object) -> None:
    raise TooSlow


def _try(
    model: Path, original: Path, number: int, limits: Limits
) -> tuple[str | tuple[str, str], float, int]:
    """The outcome or else the fault's place and report, the time taken, and the peak memory."""
    outcome: str | tuple[str, str]
    start = time.process_time()
    faulthandler.dump_traceback_later(_STUCK_SECONDS, exit=True)
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, limits.seconds)
    try:
        outcome = "read" if use(model, original, random.Random(number)) else "refused"
    except (Exception, TooSlow) as error:
        signal.setitimer(signal.ITIMER_PROF, 0)
        frames = traceback.extract_tb(error.__traceback__)
        ours = [f for f in frames if "site-packages" not in f.filename and f.name != "_give_up"]
        shown = "".join(traceback.format_list(ours[-12:])) + repr(error)[:600]
        outcome = f"{type(error).__name__} {ours[-1].filename}:{ours[-1].lineno}", shown
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
    return outcome, time.process_time() - start, _peak_memory()


def _peak_memory() -> int:
    # `ru_maxrss` would start from the size of the parent.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10

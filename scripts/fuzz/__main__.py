import argparse
import sys
import tempfile
from pathlib import Path

from scripts.fuzz.campaign import Limits, campaign
from scripts.fuzz.seeds import PARSERS, write_seeds


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.fuzz", description="Fuzz the parsers.")
    parser.add_argument("parsers", nargs="*", help=f"of {', '.join(PARSERS)}; by default all")
    parser.add_argument("--seconds", type=float, default=60, help="for each parser")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run just the case of this number")
    parser.add_argument("--memory", type=int, default=Limits.memory >> 20, help="cap, in MiB")
    parser.add_argument("--case-seconds", type=float, default=Limits.seconds, help="of CPU time")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(tempfile.gettempdir(), "dltypes-fuzz"),
        help="keeps the seed files, and a case for each fault",
    )
    options = parser.parse_args()
    if unknown := set(options.parsers) - set(PARSERS):
        parser.error(f"no such parser: {', '.join(unknown)}")
    limits, faults = Limits(options.memory << 20, options.case_seconds), 0
    numbers = range(sys.maxsize) if options.case is None else [options.case]
    for name in options.parsers or PARSERS:
        folder = options.folder / name
        if not (folder / "seeds").exists():
            write_seeds(name, folder / "seeds", thorough=True)
        result = campaign(name, folder, numbers, limits, options.seconds, options.seed)
        print(f"{name}: {result}", *result.faults.values(), sep="\n\n", flush=True)
        faults += len(result.faults)
    return 1 if faults else 0


sys.exit(main())

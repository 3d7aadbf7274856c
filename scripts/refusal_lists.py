"""Run the whole suites, and write the lists in tests/refused again. A wrong case is never listed.

python -m scripts.refusal_lists [--resume] [LIST ...]
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
JOURNALS = ROOT / ".pytest_cache" / "refusals"
NODE_CASES = "tests/lowering/test_node_cases.py"
TESTS = {
    "eager": f"{NODE_CASES}::test_each_case_is_right_or_refused_by_name",
    "traced": f"{NODE_CASES}::test_each_case_is_right_when_traced_with_symbolic_dims",
    "inference": "tests/inference/test_node_cases.py",
    "precision": "tests/precision/test_ops.py",
    "solver": "tests/symbolic/test_solve.py",
    "opsets": "tests/targets/test_opset_node_cases.py",
    "litert": "tests/sweeps/test_tensorflow_targets.py",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lists", nargs="*", metavar="LIST", help=f"of {', '.join(TESTS)}")
    parser.add_argument("--resume", action="store_true", help="keep the last run's verdicts")
    options = parser.parse_args()
    if unknown := set(options.lists) - TESTS.keys():
        parser.error(f"there is no list named {', '.join(sorted(unknown))}")
    if not options.resume:
        shutil.rmtree(JOURNALS, ignore_errors=True)
    JOURNALS.mkdir(parents=True, exist_ok=True)
    pytest = [sys.executable, "-m", "pytest", "-q", "--full", f"--rewrite-lists={JOURNALS}"]
    # A process for each list, since JAX keeps gigabytes of what it compiled.
    runs = [
        subprocess.run([*pytest, "-m", "listed", TESTS[name]], cwd=ROOT, check=False)
        for name in options.lists or TESTS
    ]
    return int(any(run.returncode for run in runs))


if __name__ == "__main__":
    sys.exit(main())

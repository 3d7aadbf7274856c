"""Convert a tiny random model of every transformers architecture, and write the table in the docs.

    python -m scripts.architecture_table [--results FILE] [--jobs N] [MODEL_TYPE ...]

Each written model is then run beside its source on new inputs. The results gather in FILE, so a
run that was stopped goes on where it was; an architecture that is named is converted again.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections import defaultdict
from multiprocessing.connection import wait
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import transformers

import dltypes
from tests.support.generation import worst_error
from tests.support.tiny_transformers import architectures, tiny_model
from tests.support.torch_exporter import speed_up_the_exporter

PAGE = Path(__file__).parents[1] / "docs" / "architectures.md"
MAX_ERROR, MAX_SECONDS = 1e-3, 240
MATCHES, REFUSED, WRONG, UNBUILT = "converts and matches", "refused", "written wrong", "not tried"
RANDOM = "converts, with random outputs"
MARKS = {"no-cache": "no cache", "fixed-size": "fixed size", "text-only": "text only"}


def outcome(model_type, task):
    try:
        model = tiny_model(model_type, task)
    except Exception as error:
        return {"result": UNBUILT, "cause": repr(error)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        try:
            report = dltypes.convert_model(model, folder, to="onnx", task=task).report
        except dltypes.DLTypesError as error:
            return {"result": REFUSED, "cause": str(error)}
        if any(finding.code == "random-output" for finding in report.findings):
            return {"result": RANDOM}
        error = worst_error(model, folder)
        verdicts = {dltypes.check(each.file).models[0].verdict for each in report.models}
    return {
        "result": MATCHES if error <= MAX_ERROR else WRONG,
        "error": error,
        "proved": verdicts == {"proved"},
        "findings": [(finding.code, finding.message) for finding in report.findings],
    }


def in_child(model_type, task, pipe):
    try:
        pipe.send(outcome(model_type, task))
    except Exception as error:  # A traceback, or a file that does not run.
        pipe.send({"result": WRONG, "cause": repr(error)})


def outcomes(todo, jobs):
    """Each in a fork of this process, which has paid for the imports and the exporter's tables."""
    speed_up_the_exporter()
    outcome("bert", "fill-mask")
    context, running = multiprocessing.get_context("fork"), {}
    while todo or running:
        while todo and len(running) < jobs:
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=in_child, args=(*todo[0], theirs))
            process.start()
            theirs.close()
            running[ours] = process, todo.pop(0), time.monotonic()
        ready = wait(list(running), timeout=5)
        for pipe, (process, (model_type, task), began) in list(running.items()):
            seconds = time.monotonic() - began
            if pipe in ready or seconds > MAX_SECONDS:
                found = {"result": UNBUILT, "cause": f"it takes over {MAX_SECONDS} s"}
                try:
                    found = pipe.recv() if pipe in ready else found
                except EOFError:
                    found = {"result": WRONG, "cause": "the process died"}
                process.kill()
                process.join()
                del running[pipe]
                yield {"model_type": model_type, "task": task, "seconds": round(seconds), **found}


def table(results):
    groups = defaultdict(list)
    for each in sorted(results.values(), key=lambda each: each["model_type"]):
        marks = [MARKS[code] for code, _ in each.get("findings", ()) if code in MARKS]
        name = each["model_type"] + (f" ({', '.join(dict.fromkeys(marks))})" if marks else "")
        groups[each["result"], each["task"]].append(name)
    matching = [each for each in results.values() if each["result"] == MATCHES]
    counts = {
        result: sum(each["result"] == result for each in results.values())
        for result in (MATCHES, RANDOM, REFUSED, WRONG, UNBUILT)
    }
    lines = [f"| transformers {transformers.__version__} | architectures |", "| --- | --- |"]
    lines += [f"| {result} | {count} |" for result, count in counts.items()]
    lines.insert(3, f"| of those, proved by `check` | {sum(e['proved'] for e in matching)} |")
    lines += ["", "| result | task | count | model types |", "| --- | --- | --- | --- |"]
    for result in counts:
        for (_, task), names in sorted(item for item in groups.items() if item[0][0] == result):
            lines.append(f"| {result} | {task} | {len(names)} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--results", type=Path, default=Path("architectures.jsonl"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    options.results.touch()
    stored = map(json.loads, options.results.read_text().splitlines())
    results, every = {each["model_type"]: each for each in stored}, dict(architectures())
    names = options.model_types or [name for name in every if name not in results]
    for found in outcomes([(name, every[name]) for name in names], options.jobs):
        results[found["model_type"]] = found
        with options.results.open("a") as file:
            print(json.dumps(found), file=file)
        print(found["model_type"], found["result"], found.get("cause", ""), flush=True)
    if results.keys() >= every.keys():
        marked = re.compile(r"(?<=<!-- table -->\n\n).*", re.DOTALL)
        PAGE.write_text(marked.sub(lambda _: table(results), PAGE.read_text()))
    sys.exit(any(each["result"] == WRONG for each in results.values()))


if __name__ == "__main__":
    main()

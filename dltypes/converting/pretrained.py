"""Convert a Hugging Face model, which may be several graphs and has files that go with them."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from dltypes import formats
from dltypes.converting.exporter import import_source
from dltypes.converting.request import Request
from dltypes.converting.state import Job, State
from dltypes.core.finding import Finding, has_error
from dltypes.core.ports import Ports
from dltypes.errors import UsageError, listing
from dltypes.files.destination import Destination, names_folder, refuse_inputs
from dltypes.files.model_files import side_files_of
from dltypes.formats.quantized.config import read_json, without_quantization
from dltypes.formats.side_files import side_file
from dltypes.protocols import Tracing, registry
from dltypes.protocols.manifest import Target
from dltypes.protocols.models import PretrainedSource, fixed_size
from dltypes.system.progress import progress
from dltypes.system.worker import Worker
from dltypes.verify.columns import Unreadable
from dltypes.verify.data import Labelled, data_files, sources
from dltypes.verify.samples import split

FRAMEWORK = "transformers"
# By their whole names, since `--force` removes those of an earlier result.
_SETTINGS = """config.json generation_config.json preprocessor_config.json processor_config.json
    tokenizer.json tokenizer_config.json tokenizer.model special_tokens_map.json added_tokens.json
    vocab.json vocab.txt vocab-src.json vocab-tgt.json target_vocab.json entity_vocab.json
    merges.txt normalizer.json chat_template.json chat_template.jinja spiece.model spm.model
    sentencepiece.model sentencepiece.bpe.model source.spm target.spm bpe.codes tekken.json
    modules.json sentence_bert_config.json config_sentence_transformers.json""".split()
_GRAPHS = ("model", "encoder_model", "decoder_model_merged")
# Of every few batches of prompts, one is a first step, and the others have a cache.
_FIRST_STEP_EVERY = 3
_FEW_ROWS = 8


def prepared(request: Request) -> Request:
    """It is loaded in float32, so there is nothing left for `--dtype float32` to do."""
    narrowing, tracing = request.narrowing, request.tracing
    if tracing.examples is not None or tracing.dynamic_shapes is not None or tracing.params:
        raise UsageError("a Hugging Face model takes `inputs` as specs", "pass tensors as `data`")
    if narrowing and str(narrowing.dtype) == "float32" and not narrowing.int32_inputs:
        narrowing = None
    if request.data is not None:  # Only the names, dtypes and shapes of its arrays matter.
        columns = next(sources(request.data))[1].items()
        blanks = {
            name: np.zeros(_few_rows(column.shape), column.dtype)
            for name, column in columns
            if not isinstance(column, Unreadable)
        }
        tracing = replace(tracing, batch=blanks)
    return replace(request, narrowing=narrowing, tracing=tracing)


def _few_rows(shape: Sequence[int]) -> tuple[int, ...]:
    return (min(shape[0], _FEW_ROWS), *shape[1:]) if shape else ()


def source_worker(stack: ExitStack, request: Request) -> Worker | None:
    """One for all the graphs of a folder, since importing transformers takes seconds."""
    if formats.label(request.source) is None:
        return None
    worker = stack.enter_context(Worker(FRAMEWORK))
    worker.warm_up(_import_adapter, request.trust)
    return worker


def _import_adapter(trust: bool) -> None:
    """In the worker. transformers would look on the hub for whatever a config names."""
    if not trust:
        os.environ["HF_HUB_OFFLINE"] = "1"
    import_source(FRAMEWORK)


def graphs_of(request: Request, worker: Worker | None) -> list[Tracing]:
    progress("reading its config")
    if worker is None:
        return _graphs(request.source, request.trust, request.tracing)
    return worker.call(_graphs, Path(request.source).absolute(), request.trust, request.tracing)


def _graphs(source: Any, trust: bool, tracing: Tracing) -> list[Tracing]:
    return registry.adapter(FRAMEWORK).pretrained().graphs(source, trust, tracing)


def source_of(state: State) -> PretrainedSource:
    return cast("PretrainedSource", state.exporter.source)


def wants_folder(request: Request, target: Target) -> bool:
    """Any destination does that lacks the target's suffix."""
    if (name := request.destination) is None:
        return False
    return names_folder(name) or not target.suffix or Path(name).suffix.lower() != target.suffix


def needs_folder(
    label: str | None, request: Request, target: Target, names: list[str]
) -> UsageError:
    folder = Path(str(request.destination)).with_suffix("")
    return UsageError(
        f"{label or 'the model'} is an encoder-decoder, which becomes the files {listing(names)}",
        f"name a folder for them, as in `{folder} --to {target.name}`",
    )


def folder_destination(request: Request, target: Target, names: Sequence[str]) -> Destination:
    path = Path(str(request.destination))
    path = path.resolve() if path.name in ("", "..") else path
    file = formats.label(request.source)
    own = [Path(file), *filter(Path.is_file, Path(file).iterdir())] if file else []
    reads = [*own, *data_files(request.data)]
    # All of an earlier result goes, so that its tokenizer does not stay beside the new model.
    graphs = [path / f"{name}{target.suffix}" for name in _GRAPHS if target.suffix]
    graphs = list(filter(Path.is_file, graphs))
    older = [*graphs, *(side for graph in graphs for side in side_files_of(graph))]
    older += _settings_in(path)
    marker = graphs[0].name if graphs else names[0]
    if target.marker:
        marker = f"{marker}/{target.marker}" if len(names) > 1 else target.marker
    refuse_inputs([path, *older], reads)
    if file:  # A link that leads out of the source is refused now, and not after all the work.
        _safe_settings_in(Path(file))
    destination = Destination(path, request.force, reads, marker, alternatives=older)
    destination.check()
    return destination


def inside_folder(job: Job, name: str) -> Job:
    """The job for one file of the folder that `job` writes. It is staged by itself."""
    (staging := job.staged.parent.with_name(f"{name}.staged")).mkdir()
    destination = job.destination and job.destination / name
    return replace(job, staged=staging / name, destination=destination, weights_name=f"{name}.data")


def with_usual_sizes_if_need_be(job: Job, run: Callable[[Job], State]) -> State:
    """A model whose pictures or audio cannot vary in size is converted at its processor's size."""
    state = run(job)
    if not (has_error(state.findings) and state.has_doubtful_dims):
        return state
    _clear(job.staged, job.staged.with_name(job.weights_name))
    pinned = run(replace(job, tracing=replace(job.tracing, usual_sizes=True)))
    if not has_error(pinned.findings):
        cause = next(finding for finding in state.findings if finding.severity == "error")
        pinned.findings.append(fixed_size(pinned.signature, cause.message))
    return pinned


def with_fixes(state: State) -> list[Finding]:
    """Few targets can express the branch on an encoder-decoder's cache."""
    if not hasattr(state, "plan") or "use_cache_branch" not in state.signature.inputs:
        return state.findings
    hint = (
        'convert it to onnx or tensorflow, or call convert_model with kwargs={"use_cache": False}'
    )
    return [replace(f, hint=hint) if f.severity == "error" else f for f in state.findings]


def _clear(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def complete_data(state: State) -> None:
    """Data for a decoder may be only prompts. The source then adds positions and a real cache."""
    source, data = source_of(state), state.job.data
    if data is None or (prompt := source.prompt()) is None:
        return
    columns = next(sources(data))[1].keys()
    if columns >= state.signature.inputs.keys():
        return
    main, *optional = prompt.inputs.entries
    prompt = replace(prompt, inputs=Ports([main, *(p for p in optional if p.name in columns)]))
    steps = []
    for number, batch in enumerate(split(data, prompt)):
        feeds = source.step_from(batch.load(), number % _FIRST_STEP_EVERY == 1)
        # Caches are large, so they wait on the disk.
        np.savez(file := state.folder / f"step{number}.npz", allow_pickle=False, **feeds)
        steps.append(Labelled(batch.label, file))
    state.job = replace(state.job, data=steps)


def copy_settings(source: Any, folder: Path) -> None:
    """The config, the tokenizer and the processor, which whoever loads the folder needs."""
    if not isinstance(source, Path):
        source = registry.adapter(FRAMEWORK).pretrained().save_config(source, folder)
    for file in _safe_settings_in(source) if source else ():
        if not (place := folder / file.relative_to(source)).exists():
            place.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, place)
    # A quantized checkpoint was decoded as it was loaded.
    if (path := folder / "config.json").is_file():
        config = read_json(path)
        if (plain := without_quantization(config)) != config:
            path.write_text(json.dumps(plain, indent=2) + "\n")


def _safe_settings_in(folder: Path) -> list[Path]:
    modules = folder.glob("[0-9]*_*/config.json") if (folder / "modules.json").is_file() else ()
    names = (file.relative_to(folder).as_posix() for file in (*_settings_in(folder), *modules))
    return [side_file(folder / "config.json", name) for name in names]


def _settings_in(folder: Path) -> list[Path]:
    return [folder / name for name in _SETTINGS if (folder / name).is_file()]

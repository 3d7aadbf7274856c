"""Which task a model is for, by transformers' own auto mappings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import transformers
from transformers.models.auto import modeling_auto

from dltypes.errors import UsageError, did_you_mean, listing

TEXT, PICTURE, AUDIO = ("input_ids",), ("pixel_values",), ("input_values", "input_features")
ANY_INPUT = (*TEXT, *PICTURE, *AUDIO)


class Task(NamedTuple):
    name: str
    auto_class: str
    mapping: str
    # The arguments that may be its main input.
    takes: tuple[str, ...]
    # With none of these, it returns every tensor that the model does.
    returns: tuple[str, ...] = ("logits",)
    generates: bool = False


def _task(name: str, head: str, mapping: str, takes: tuple[str, ...], **rest: Any) -> Task:
    return Task(name, f"AutoModelFor{head}", f"MODEL_FOR_{mapping}_MAPPING_NAMES", takes, **rest)


_SPEECH = "automatic-speech-recognition"
_FEATURES = ("last_hidden_state", "pooler_output")
FEATURE_EXTRACTION = Task(
    "feature-extraction", "AutoModel", "MODEL_MAPPING_NAMES", ANY_INPUT, _FEATURES
)
# A class that several mappings list has the first of their tasks.
TASKS = (
    _task("text2text-generation", "Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", TEXT, generates=True),
    _task(_SPEECH, "SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", AUDIO, generates=True),
    _task(_SPEECH, "CTC", "CTC", AUDIO),
    _task("text-generation", "CausalLM", "CAUSAL_LM", TEXT, generates=True),
    _task("image-to-text", "ImageTextToText", "IMAGE_TEXT_TO_TEXT", PICTURE, generates=True),
    _task("fill-mask", "MaskedLM", "MASKED_LM", TEXT),
    _task("text-classification", "SequenceClassification", "SEQUENCE_CLASSIFICATION", TEXT),
    _task("token-classification", "TokenClassification", "TOKEN_CLASSIFICATION", TEXT),
    _task(
        "question-answering",
        "QuestionAnswering",
        "QUESTION_ANSWERING",
        TEXT,
        returns=("start_logits", "end_logits"),
    ),
    _task("image-classification", "ImageClassification", "IMAGE_CLASSIFICATION", PICTURE),
    _task("audio-classification", "AudioClassification", "AUDIO_CLASSIFICATION", AUDIO),
    _task(
        "object-detection",
        "ObjectDetection",
        "OBJECT_DETECTION",
        PICTURE,
        returns=("logits", "pred_boxes"),
    ),
    FEATURE_EXTRACTION,
    _task(FEATURE_EXTRACTION.name, "TextEncoding", "TEXT_ENCODING", TEXT, returns=_FEATURES),
)
NAMES = tuple(dict.fromkeys(task.name for task in TASKS))
# For a class that is in none of the mappings, such as one that estimates depth.
OWN_CLASS = Task("", "", "", ANY_INPUT, ())


def find_task(config: Any, classes: Sequence[str], asked: str | None) -> Task:
    """`classes` names the model's class and its bases, or the checkpoint's `architectures`."""
    if asked is not None and asked not in NAMES:
        hint = did_you_mean(str(asked), NAMES, f"the tasks are {listing(NAMES, len(NAMES))}")
        raise UsageError(f"there is no task `{asked}`", hint)
    offered = [task for task in TASKS if any(_classes_for(task, config))]
    own = [task for task in offered if is_class_for(task, config, classes)]
    # The text part of a larger model has a config of its own, which no mapping lists.
    own = own or [task for task in TASKS if any(name in classes for name in _listed(task).values())]
    choices = listing(dict.fromkeys(task.name for task in offered), len(NAMES))
    if asked is not None:
        if found := next((task for task in (*own, *offered) if task.name == asked), None):
            return found
        hint = f"its tasks are {choices}" if offered else "leave out --task"
        raise UsageError(f"a {config.model_type} model has no task `{asked}`", hint)
    if own:
        return own[0]
    if any(hasattr(transformers, name) for name in classes):
        return OWN_CLASS
    raise UsageError("its config does not say what the model is for", f"pass --task: {choices}")


def is_class_for(task: Task, config: Any, classes: Sequence[str]) -> bool:
    return not set(classes).isdisjoint(_classes_for(task, config))


def _listed(task: Task) -> Any:
    return getattr(modeling_auto, task.mapping)


def _classes_for(task: Task, config: Any) -> Iterator[str]:
    listed = _listed(task).get(config.model_type, ())
    yield from [listed] if isinstance(listed, str) else listed
    # A repository's own code is named as `module.Class`.
    if remote := (getattr(config, "auto_map", None) or {}).get(task.auto_class):
        yield str(remote).rpartition(".")[2]

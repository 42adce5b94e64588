"""What `predict` needs beside the graph. Importers fill it in, and the file stores it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from octavo.errors import OctavoError, unknown
from octavo.graph.ir import Graph
from octavo.storage.image_settings import Preparation

TEXT_TASKS = (
    "text-classification",
    "token-classification",
    "question-answering",
    "fill-mask",
    "embedding",
    "rerank",
    "language-modeling",
)
IMAGE_TASKS = ("image-classification", "image-embedding")
TASKS = TEXT_TASKS + IMAGE_TASKS
EMBEDDING_TASKS = ("embedding", "image-embedding")
ACTIVATIONS = ("softmax", "sigmoid", "none")

# An embedding model's extra outputs, with and without a last Normalize module, and the extra input of one that
# leaves its prompt out of pooling.
EMBEDDING, UNNORMALIZED = "embedding", "unnormalized_embedding"
PROMPT_LENGTH = "prompt_length"

_OUTPUT_RANKS = {
    "text-classification": (2,),
    "rerank": (2,),
    "token-classification": (3,),
    "fill-mask": (3,),
    "question-answering": (2, 2),
    "language-modeling": (3,),
    "image-classification": (2,),
}


@dataclass(frozen=True)
class TaskSettings:
    """`tokenizer` is a tokenizer.json with padding and truncation off. A vision model has `image` in its place.

    `pooling` and `normalized` only describe the graph, which does that work.
    """

    tokenizer: str | None = field(default=None, repr=False)
    task: str | None = None
    max_length: int | None = None
    pad_id: int = 0
    mask_id: int | None = None
    uses_token_types: bool = False
    truncates_left: bool = False
    labels: tuple[str, ...] = ()
    activation: str = "none"
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pooling: tuple[str, ...] = ()
    normalized: bool = False
    image: Preparation | None = None


def check_task_fits(graph: Graph, task: str | None, image: Preparation | None = None) -> None:
    if image is None:
        _check_takes_text(graph)
    else:
        _check_takes_images(graph, image)
    wanted, outputs = _OUTPUT_RANKS.get(task or "", ()), [graph.types[value] for value in graph.outputs.values()]
    fits = tuple(output.rank for output in outputs[: len(wanted)]) == wanted
    if fits and task == "language-modeling":
        _, tokens, vocabulary = outputs[0].shape
        fits = str(tokens) in graph.limits and isinstance(vocabulary, int)
    if not fits:
        raise OctavoError(f"a model with the outputs {', '.join(map(str, outputs))} cannot do {task}")


def _check_takes_images(graph: Graph, image: Preparation) -> None:
    kinds, wanted = [spec.type for spec in graph.inputs.values()], (1, *image.shape)
    if not (
        len(kinds) == 1
        and (kinds[0].dtype, kinds[0].rank) == ("float32", 4)
        and all(
            size == length or not isinstance(size, int) for size, length in zip(kinds[0].shape, wanted, strict=True)
        )
    ):
        taken = ", ".join(f"{name} {spec.type}" for name, spec in graph.inputs.items())
        raise OctavoError(
            f"the image processor gives pixel values [batch, {', '.join(map(str, image.shape))}], "
            f"but the model takes: {taken}"
        )


def _check_takes_text(graph: Graph) -> None:
    required = [name for name, spec in graph.inputs.items() if spec.default is None]
    if (
        len(required) != 1
        or graph.inputs[required[0]].type.dtype != "int64"
        or graph.inputs[required[0]].type.rank != 2
    ):
        raise OctavoError(
            "to work on text, a module takes token ids [batch, tokens], and beside them only attention_mask and "
            f"token_type_ids. This one takes: {', '.join(graph.inputs)}."
        )
    if isinstance(graph.inputs[required[0]].type.shape[1], int):
        raise OctavoError("to work on text, a module must take any number of tokens, but this one's length is fixed")


def check_task_settings(settings: TaskSettings, graph: Graph) -> None:
    """A file's settings must suit its graph."""
    if settings.task not in TASKS:
        raise unknown("task", settings.task, TASKS)
    if settings.activation not in ACTIVATIONS:
        raise unknown("activation", settings.activation, ACTIVATIONS)
    if (settings.task in IMAGE_TASKS) != (settings.image is not None):
        raise OctavoError(f"the model's settings do not suit {settings.task}")
    check_task_fits(graph, settings.task, settings.image)
    if settings.task in EMBEDDING_TASKS:
        shape = graph.types[graph.extra_outputs[EMBEDDING]].shape if EMBEDDING in graph.extra_outputs else ()
        complete = len(shape) == 2 and isinstance(shape[1], int)
        complete &= not settings.normalized or UNNORMALIZED in graph.extra_outputs
    elif settings.task == "fill-mask":
        complete = settings.mask_id is not None
    else:
        classes = graph.types[next(iter(graph.outputs.values()))].shape[-1]
        complete = settings.task in ("question-answering", "language-modeling") or len(settings.labels) == classes
    if not complete:
        raise OctavoError(f"the model's settings for {settings.task} do not suit its graph")

"""The base classes of tasks. A task's class is the record of all that the rest of Octavo knows about it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

from octavo.errors import OctavoError, positive_integer, unknown
from octavo.graph.ir import Array, Graph
from octavo.graph.sizes import Size
from octavo.runtime import Engine
from octavo.storage.image_settings import Preparation
from octavo.storage.task_settings import SCORES, TaskSettings
from octavo.tasks.columns import ColumnType
from octavo.tasks.scores import Scores
from octavo.tasks.tokenizer import TRUNCATIONS, TextTokenizer, Tokens, Window

_ACTIVATIONS = ("softmax", "sigmoid", "none")
_SIDES = ("left", "right")


class Role(Enum):
    """A kind of text model that sentence-transformers knows. The first three have TEI's names."""

    CLASSIFIER = "classifier"
    EMBEDDER = "embedding"
    RERANKER = "reranker"
    SPARSE = "sparse"
    MULTI_VECTOR = "multi-vector"


@dataclass(frozen=True)
class Request:
    """One call's checked options."""

    prompt: str
    max_length: int | None
    truncate: bool
    truncates_left: bool
    options: Mapping[str, Any]  # those that only this task takes
    route: str | None = None
    token_output: str | None = None  # the graph's value to read for each token, in place of the task's outputs
    reads_masked: bool = False  # whether tokens that the attention mask hides have results


@dataclass(slots=True)
class Item:
    """A tokenized text or pair of texts, cut into windows that the model takes."""

    request: Request
    text: str
    pair: str | None
    tokens: Tokens
    windows: Sequence[Window]
    outputs: list[Sequence[Array]]  # for each window, its row of each of the task's outputs
    error: str | None = None

    def token_count(self, place: int) -> int:
        return len(self.windows[place].ids)


ItemWindow = tuple[Item, int]  # an item, and the index of one of its windows


class Task:
    """A task, such as text classification. The class describes it, and an instance does it for one model."""

    name: ClassVar[str]  # in a file
    public_name: ClassVar[str | None] = None  # if users know it as another task, of which it is one form

    # Items, options and results.
    takes_images: ClassVar[bool] = False
    fields: ClassVar[tuple[str, str | None]] = ("text", None)
    needs_pair: ClassVar[bool] = False
    needs_mask: ClassVar[bool] = False  # whether a text must hold the mask token
    options: ClassVar[tuple[str, ...]] = ()
    shared_options: ClassVar[tuple[str, ...]] = ()
    implied_prompts: ClassVar[Mapping[str, str]] = {}  # those that a model has unless it declares them
    sample_options: ClassVar[Mapping[str, Any]] = {}  # a value for each option that it needs, for made-up calls
    result_columns: ClassVar[Mapping[str, ColumnType]] = {}  # a dict's fields, or one column for any other result

    # The model, as it is imported and exported.
    output_ranks: ClassVar[tuple[int, ...]] = ()  # of the first outputs, which the task reads
    heads: ClassVar[tuple[str, ...]] = ()  # how transformers' class names end. The first is loaded and exported
    role: ClassVar[Role | None] = None
    embeds: ClassVar[bool] = False  # whether results are for a search to compare, and may come from several routes
    pools: ClassVar[bool] = False  # whether importing adds an output with one vector for each item
    per_token: ClassVar[bool] = False  # whether the outputs have a token axis
    has_labels: ClassVar[bool] = False  # whether the first output's last axis is of named classes
    label_count: ClassVar[int | None] = None  # if only one number of classes will do
    has_problem_type: ClassVar[bool] = False  # whether config.json's field of that name sets the activation
    is_causal: ClassVar[bool] = False  # whether no token may see later ones
    for_images: ClassVar[str | None] = None  # the task that this name means if the model takes images

    # Comparing and pruning.
    argmax_is_answer: ClassVar[bool] = True  # whether a row's highest output is a prediction
    summary_options: ClassVar[Mapping[str, Any] | None] = None  # if set, `summary` of a result is the prediction
    decision_field: ClassVar[str | None] = None  # the result's field that pruning should leave unchanged
    gives_logits: ClassVar[bool] = False  # whether distillation takes a softmax, whatever the settings' activation

    # Serving Hugging Face's Inference API. Every task is also served at /run.
    inference_parameters: ClassVar[Mapping[str, str] | None] = None  # the option that each one is. None: not served
    implied_parameters: ClassVar[Mapping[str, Any]] = {}  # accepted with just this value
    inference_options: ClassVar[Mapping[str, Any]] = {}  # those that make a result the API's

    def __init__(self, graph: Graph, settings: TaskSettings, scores: Scores) -> None:
        self.graph, self.settings, self.scores = graph, settings, scores
        self.other_routes: dict[str, Callable[[Sequence[Any]], list[Any]]] = {}  # each one's `predict`

    @classmethod
    def adapted(cls, graph: Graph) -> Graph:
        """A newly imported graph, with any outputs that the task must add to it."""
        return graph

    @classmethod
    def check_imported(cls, settings: TaskSettings) -> None:
        """Raises an error with advice if a source lacks something that the task needs."""

    @classmethod
    def source_outputs(cls, graph: Graph) -> list[str]:
        """The source's outputs that the task's answers come from. With no task, all of them count."""
        return list(graph.outputs)[: None if cls is Task else len(cls.output_ranks) or 1]

    @classmethod
    def outputs_of(cls, graph: Graph) -> dict[str, str]:
        """The graph's values that the task reads, by name."""
        if SCORES in graph.extra_outputs:
            return {SCORES: graph.extra_outputs[SCORES]}
        return {name: graph.outputs[name] for name in cls.source_outputs(graph)}

    @classmethod
    def fits_outputs(cls, graph: Graph) -> bool:
        ranks = tuple(graph.types[value].rank for value in cls.outputs_of(graph).values())
        return ranks[: len(cls.output_ranks)] == cls.output_ranks

    @classmethod
    def last_axis(cls, graph: Graph) -> Size:
        """The length of the last axis of the first output that the task reads, such as the number of classes."""
        return graph.types[next(iter(cls.outputs_of(graph).values()))].shape[-1]

    @classmethod
    def fits_settings(cls, settings: TaskSettings, graph: Graph) -> bool:
        return not cls.has_labels or len(settings.labels) == cls.last_axis(graph)

    @classmethod
    def check_graph(cls, graph: Graph, image: Preparation | None = None) -> None:
        if image is None:
            _check_takes_text(graph)
        else:
            _check_takes_images(graph, image)
        if not cls.fits_outputs(graph):
            outputs = ", ".join(str(graph.types[value]) for value in graph.outputs.values())
            raise OctavoError(f"a model with the outputs {outputs} cannot do {cls.name}")

    @classmethod
    def check_settings(cls, settings: TaskSettings, graph: Graph) -> None:
        """Checks that a file's settings suit the task and its graph."""
        if settings.activation not in _ACTIVATIONS:
            raise unknown("activation", settings.activation, _ACTIVATIONS)
        if settings.truncation not in TRUNCATIONS:
            raise unknown("truncation", settings.truncation, TRUNCATIONS)
        if cls.takes_images != (settings.image is not None):
            raise OctavoError(f"the model's settings do not suit {cls.name}")
        cls.check_graph(graph, settings.image)
        if not cls.fits_settings(settings, graph):
            raise OctavoError(f"the model's settings for {cls.name} do not suit its graph")

    @classmethod
    def summary(cls, result: Any) -> str:
        """A result without its scores, for a comparison's list of changed predictions."""
        return str(result)

    @property
    def field_names(self) -> tuple[str, ...]:
        return tuple(filter(None, self.fields))

    @property
    def dimension(self) -> int | None:
        """The length of its vectors, if it embeds."""
        return None

    def outputs(self) -> dict[str, str]:
        return self.outputs_of(self.graph)

    def columns(self, options: Mapping[str, Any]) -> dict[str, ColumnType]:
        """The columns that a batch job writes for these options."""
        return dict(self.result_columns)

    def checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those given options that are not shared with other tasks. An unknown one is an error."""
        known = self.shared_options + self.options
        for key in options:
            if key not in known:
                raise unknown(f"option for {self.public_name or self.settings.task}", key, known)
        checked = {key: options[key] for key in self.options if key in options}
        if checked.get("top_k") is not None:
            checked["top_k"] = positive_integer("top_k", checked["top_k"])
        if checked.get("activation") not in (None, *_ACTIVATIONS):
            raise unknown("activation", checked["activation"], _ACTIVATIONS)
        return checked

    def check_dimensions(self, options: Mapping[str, Any]) -> None:
        asked = options.get("dimensions")
        if asked is not None and positive_integer("dimensions", asked) > (self.dimension or 0):
            raise OctavoError(f"dimensions is {asked}, but the model's vectors have {self.dimension}")

    def added_texts(self, options: Mapping[str, Any]) -> Sequence[str]:
        """The texts that these checked options have the model read beside the items, which a server must count."""
        return ()


class TextTask(Task, ABC):
    shared_options: ClassVar[tuple[str, ...]] = ("prompt", "prompt_name", "max_length", "truncate", "truncation_side")
    batch_tokens: ClassVar[int] = 768  # for each thread

    def __init__(self, graph: Graph, settings: TaskSettings, scores: Scores) -> None:
        super().__init__(graph, settings, scores)
        self.tokenizer = TextTokenizer(settings)
        self._takes_no_tokens = (
            self.embeds and not any(graph.nodes_of("attention")) and "attention_mask" in graph.inputs
        )

    def request(self, options: Mapping[str, Any]) -> Request:
        settings, checked = self.settings, self.checked_options(options)
        prompt, name = options.get("prompt"), options.get("prompt_name")
        if prompt is not None and (name is not None or not isinstance(prompt, str)):
            raise OctavoError("give either prompt, as text, or prompt_name")
        if prompt is None:
            name = settings.default_prompt if name is None else name
            prompts = {**self.implied_prompts, **settings.prompts}
            if name is not None and name not in list(prompts):
                raise unknown("prompt", name, prompts)
            prompt = "" if name is None else prompts[name]

        limit = settings.max_length
        if options.get("max_length") is not None:
            limit = positive_integer("max_length", options["max_length"])
            most = self.graph.limits["tokens"].most if "tokens" in self.graph.limits else None
            if most is not None and limit > most:
                raise OctavoError(f"max_length is {limit}, but the model takes at most {most} tokens")
        side = options.get("truncation_side")
        if side not in (None, *_SIDES):
            raise unknown("truncation_side", side, _SIDES)
        truncate = options.get("truncate") is None or bool(options["truncate"])
        return Request(prompt, limit, truncate, settings.truncates_left if side is None else side == "left", checked)

    def texts(self, item: Any) -> tuple[str, str | None]:
        """An item's one or two texts. A mapping may have other fields beside them."""
        first, second = self.fields
        if isinstance(item, Mapping):
            text, pair = item.get(first), item.get(second) if second else None
        elif second and isinstance(item, tuple | list) and len(item) == 2:
            text, pair = item
        else:
            text, pair = item, None
        if not isinstance(text, str) or not isinstance(pair, str if self.needs_pair else str | None):
            wanted = (
                f"a dict with the texts {first!r} and {second!r}"
                if self.needs_pair
                else f"text, or a dict with the text {first!r}"
            )
            found = (
                ", ".join(f"{key}: {type(value).__name__}" for key, value in item.items())
                if isinstance(item, Mapping)
                else type(item).__name__
            )
            raise OctavoError(
                f"{self.public_name or self.settings.task} takes {wanted}, but got {found or 'an empty dict'}"
            )
        return text, pair

    def encode(self, text: str, pair: str | None, request: Request) -> Tokens:
        if request.max_length is None or request.truncate:
            return self.tokenizer.encode(request.prompt + text, pair)
        # Enough to refuse a text that is too long.
        return self.tokenizer.encode_enough(request.prompt + text, pair, request.max_length, request.truncates_left)

    def tokenize(self, text: str, pair: str | None, request: Request) -> Item:
        return self._item(text, pair, self.encode(text, pair, request), request)

    def from_ids(self, ids: list[int], request: Request) -> Item:
        if request.prompt:  # it belongs inside the special tokens
            return self.tokenize(self.tokenizer.decode(self.tokenizer.from_ids(ids).ids), None, request)
        return self._item("", None, self.tokenizer.from_ids(ids), request)

    def _item(self, text: str, pair: str | None, tokens: Tokens, request: Request) -> Item:
        if not request.truncate and request.max_length is not None and len(tokens.ids) > request.max_length:
            raise OctavoError(
                f"the text has {tokens.amount}, over the limit of {request.max_length}, and truncate is off"
            )
        if not tokens.ids and not self._takes_no_tokens:
            raise OctavoError("the text has no tokens, and this tokenizer adds none of its own")
        windows = self.windows(tokens, request)
        return Item(request, text, pair, tokens, windows, [()] * len(windows))

    def windows(self, tokens: Tokens, request: Request) -> Sequence[Window]:
        window = tokens.truncated(request.max_length, request.truncates_left, self.settings.truncation)
        return [self.finished(window, request)]

    def finished(self, window: Window, request: Request) -> Window:
        """A truncated window, with any tokens that the task adds to it."""
        return window

    def sample_window(self, text: str, pair: str | None, request: Request, limit: int) -> Window:
        """A window to calibrate on. It is never refused, as a text with no mask to fill would be."""
        tokens = self.encode(text, pair, request) if self.settings.chat else TextTask.encode(self, text, pair, request)
        return self.finished(tokens.truncated(limit, self.settings.truncates_left), request)

    def by_window(
        self, arrays: Sequence[Array], batch: Sequence[ItemWindow], engine: Engine, threads: int
    ) -> list[Sequence[Array]]:
        """What each window keeps of its batch's outputs."""
        per_token = self.per_token or batch[0][0].request.token_output
        return [
            [array[row, : item.token_count(place) if per_token else None] for array in arrays]
            for row, (item, place) in enumerate(batch)
        ]

    @abstractmethod
    def results(self, items: Sequence[Item], request: Request) -> list[Any]:
        """What `predict` returns for each item, once its windows have their outputs."""

    def lazy_results(self, items: Sequence[Item], request: Request) -> list[Any]:
        """`results`, with a LazyList for any that can be far larger than its item."""
        return self.results(items, request)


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

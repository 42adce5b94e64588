"""What every task does, and the options that they share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from octavo.errors import OctavoError, positive_integer, unknown
from octavo.graph.ir import Array, Graph
from octavo.runtime import Engine
from octavo.storage.task_settings import ACTIVATIONS, TaskSettings
from octavo.tasks.scores import Scores
from octavo.tasks.tokenizer import TextTokenizer, Tokens, Window

_SIDES = ("left", "right")


@dataclass(frozen=True)
class Request:
    """One call's checked options. `own` holds those that were given and belong to the task."""

    prompt: str
    max_length: int | None
    truncate: bool
    truncates_left: bool
    own: Mapping[str, Any]


@dataclass(slots=True)
class Item:
    """`outputs` gets, for each window, its row of each of the task's outputs, unless the item fails with an `error`."""

    request: Request
    text: str
    pair: str | None
    tokens: Tokens
    windows: list[Window]
    outputs: list[Sequence[Array]]
    error: str | None = None


Part = tuple[Item, int]  # one of an item's windows


class Task:
    fields: ClassVar[tuple[str, str | None]] = ("text", None)
    needs_pair: ClassVar[bool] = False
    options: ClassVar[tuple[str, ...]] = ()
    shared_options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, graph: Graph, settings: TaskSettings, scores: Scores) -> None:
        self.graph, self.settings, self.scores = graph, settings, scores

    @property
    def field_names(self) -> tuple[str, ...]:
        return tuple(filter(None, self.fields))

    def outputs(self) -> dict[str, str]:
        return dict(list(self.graph.outputs.items())[:1])

    def own_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        known = self.shared_options + self.options
        for key in options:
            if key not in known:
                raise unknown(f"option for {self.settings.task}", key, known)
        own = {key: options[key] for key in self.options if key in options}
        if own.get("top_k") is not None:
            own["top_k"] = positive_integer("top_k", own["top_k"])
        if own.get("activation") not in (None, *ACTIVATIONS):
            raise unknown("activation", own["activation"], ACTIVATIONS)
        return own


class TextTask(Task, ABC):
    shared_options = ("prompt", "prompt_name", "max_length", "truncate", "truncation_side")
    batch_tokens: ClassVar[int] = 768  # for each thread
    per_token: ClassVar[bool] = False  # whether the outputs have a token axis

    def __init__(self, graph: Graph, settings: TaskSettings, scores: Scores) -> None:
        super().__init__(graph, settings, scores)
        self.tokenizer = TextTokenizer(settings)

    def request(self, options: Mapping[str, Any]) -> Request:
        settings, own = self.settings, self.own_options(options)
        prompt, name = options.get("prompt"), options.get("prompt_name")
        if prompt is not None and (name is not None or not isinstance(prompt, str)):
            raise OctavoError("give either prompt, as text, or prompt_name")
        if prompt is None:
            name = settings.default_prompt if name is None else name
            if name is not None and name not in list(settings.prompts):
                raise unknown("prompt", name, settings.prompts)
            prompt = "" if name is None else settings.prompts[name]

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
        return Request(prompt, limit, truncate, settings.truncates_left if side is None else side == "left", own)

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
            raise OctavoError(f"{self.settings.task} takes {wanted}, but got {found or 'an empty dict'}")
        return text, pair

    def encode(self, text: str, pair: str | None, request: Request) -> Tokens:
        return self.tokenizer.encode(request.prompt + text, pair)

    def tokenize(self, text: str, pair: str | None, request: Request) -> Item:
        return self._item(text, pair, self.encode(text, pair, request), request)

    def from_ids(self, ids: list[int], request: Request) -> Item:
        if request.prompt:  # it belongs inside the special tokens
            return self.tokenize(self.tokenizer.decode(self.tokenizer.from_ids(ids).ids), None, request)
        return self._item("", None, self.tokenizer.from_ids(ids), request)

    def _item(self, text: str, pair: str | None, tokens: Tokens, request: Request) -> Item:
        if not request.truncate and request.max_length is not None and len(tokens.ids) > request.max_length:
            raise OctavoError(
                f"the text has {len(tokens.ids)} tokens, over the limit of {request.max_length}, and truncate is off"
            )
        if not tokens.ids:
            raise OctavoError("the text has no tokens, and this tokenizer adds none of its own")
        windows = self.windows(tokens, request)
        return Item(request, text, pair, tokens, windows, [()] * len(windows))

    def windows(self, tokens: Tokens, request: Request) -> list[Window]:
        return [tokens.truncated(request.max_length, request.truncates_left)]

    def by_window(
        self, arrays: Sequence[Array], parts: Sequence[Part], engine: Engine, threads: int
    ) -> list[Sequence[Array]]:
        """What each window keeps of its batch's outputs."""
        return [
            [array[row, : len(item.windows[place].ids) if self.per_token else None] for array in arrays]
            for row, (item, place) in enumerate(parts)
        ]

    @abstractmethod
    def results(self, items: Sequence[Item], request: Request) -> list[Any]: ...

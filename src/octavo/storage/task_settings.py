"""What `predict` needs beside the graph. Importers fill it in, and the file stores it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from octavo.storage.image_settings import Preparation

# An embedding model's extra outputs, with and without a last Normalize module, and the extra input of one that
# leaves its prompt out of pooling.
EMBEDDING, UNNORMALIZED = "embedding", "unnormalized_embedding"
PROMPT_LENGTH = "prompt_length"
SCORES = "scores"  # the extra output of a reranker or a classifier whose head is made of sentence-transformers' modules
TOKEN_VECTORS = (
    "token_embeddings"  # the extra output with a vector for each token, where no output of the source is that
)

# The routes that Octavo itself knows. A Router model may have others.
QUERY, DOCUMENT, TEXT, IMAGE = "query", "document", "text", "image"
DOCUMENT_PROMPTS = (DOCUMENT, "passage", "corpus")  # sentence-transformers' names for a document's prompt, in its order


@dataclass(frozen=True)
class ChatFormat:
    """How a text or a pair becomes the messages of a chat template, as in sentence-transformers."""

    template: str
    variables: Mapping[str, object] = field(default_factory=dict)
    has_parts: bool = False  # whether a message's content is a list of typed parts, and not a string
    restores_suffix: bool = True  # whether a truncated sequence still ends as the template does

    def messages(self, prompt: str, text: str, pair: str | None) -> list[dict[str, object]]:
        turns = {"user": text} if pair is None else {"query": text, "document": pair}
        return [
            {"role": role, "content": [{"type": "text", "text": content}] if self.has_parts else content}
            for role, content in (({"system": prompt} if prompt else {}) | turns).items()
        ]


@dataclass(frozen=True)
class Expansion:
    """The tokens that fill a sequence up to a length: ColBERT's query expansion, or the padding that SigLIP reads."""

    token: int
    length: int
    is_attended: bool  # if not, the attention mask hides them, but they still get vectors
    only_queries: bool = True


@dataclass(frozen=True)
class TokenFilter:
    """The tokens that get no vector in a multi-vector model."""

    skipped: tuple[int, ...] = ()
    skipping_routes: tuple[str, ...] = (DOCUMENT,)
    kept: tuple[int, ...] = ()  # if there are any, all but a query keeps only these


@dataclass(frozen=True)
class TaskSettings:
    """An entry's task, and how its inputs are prepared and its outputs read.

    `tokenizer` is a tokenizer.json with padding and truncation off. A vision model has `image` in its place.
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
    adds_special_tokens: bool = True
    splits_special_tokens: bool = False  # whether "[SEP]" in a text is ordinary characters
    truncation: str = "longest_first"  # which text of a pair is cut, by transformers' names
    chat: ChatFormat | None = None
    drops_empty_pair: bool = False  # whether an empty second text is none, as in transformers' pipeline
    routes: Mapping[str, str] = field(default_factory=dict)  # the entry that serves each. Only the main one has these
    route_lengths: Mapping[str, int] = field(default_factory=dict)  # in place of `max_length`
    expansion: Expansion | None = None
    token_filter: TokenFilter | None = None
    max_active_dims: int | None = None
    similarity: str | None = None  # by sentence-transformers' name, if the model's files give one
    is_shortened: bool = False  # whether the graph keeps only the first values of the source's vectors
    saved_activation: str | None = None  # a CrossEncoder's, if its files name one
    # What turns the cosine of an image and a caption into a logit.
    logit_scale: float = 1.0
    logit_bias: float = 0.0

"""The JSON document of a .octavo file, in the current format version. docs/reference/file-format.md has each field.

It shares no class with the graph, so either can change without the other. A new field needs a default, and then
breaks no file. Any other change needs a new version, and a step in `migrations`.
"""

from __future__ import annotations

from typing import Annotated, TypeAlias

import msgspec

VERSION = 2

Int: TypeAlias = Annotated[int, msgspec.Meta(gt=-(2**62), lt=2**62)]
Size: TypeAlias = Int | str  # a number, or an expression such as "batch*tokens"


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Type(Record, frozen=True):
    dtype: str
    shape: tuple[Size, ...]


class Input(Record, frozen=True):
    type: Type
    default: Int | None = None
    is_mask: bool = False


class Limits(Record, frozen=True):
    least: Int = 1
    most: Int | None = None


class Cast(Record, frozen=True):
    format: str
    scale: str | None = None
    zero_point: str | None = None
    offset: str | None = None
    multiplier: str | None = None
    centred: bool = False
    rotated: bool = False
    second_scale: str | None = None


class Origin(Record, frozen=True):
    module: str = ""
    module_class: str = ""
    fx_node: str = ""
    source_line: str = ""
    operator: str = ""


class Node(Record, frozen=True):
    name: str
    op: str
    inputs: tuple[str | None, ...]
    attrs: dict[str, bool | Size | float | tuple[Size, ...] | None] = {}
    casts: dict[str, Cast] = {}
    origin: Origin | None = None


class Graph(Record, frozen=True):
    inputs: dict[str, Input]
    limits: dict[str, Limits]
    constants: dict[str, str]  # each one's name in the pool
    nodes: tuple[Node, ...]
    outputs: dict[str, str]
    extra_inputs: tuple[str, ...] = ()
    extra_outputs: dict[str, str] = {}
    ignored_inputs: tuple[str, ...] = ()
    ranges: dict[str, tuple[float, ...]] = {}
    peaks: dict[str, dict[str, float]] = {}
    module_classes: dict[str, str] = {}
    keeps_first_kernels: bool = False


class Image(Record, frozen=True):
    size: tuple[Int, ...]
    resize: tuple[Int, ...]
    resample: str
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rounds_margins: bool = False
    on_white: bool = False
    reverses_channels: bool = False


class Chat(Record, frozen=True):
    template: str
    variables: dict[str, object] = {}
    has_parts: bool = False
    restores_suffix: bool = True


class Expansion(Record, frozen=True):
    token: Int
    length: Int
    is_attended: bool
    only_queries: bool = True


class TokenFilter(Record, frozen=True):
    skipped: tuple[Int, ...] = ()
    skipping_routes: tuple[str, ...] = ("document",)
    kept: tuple[Int, ...] = ()


class Settings(Record, frozen=True):
    tokenizer: str | None = None  # the name of the tensor that holds it
    task: str | None = None
    max_length: Int | None = None
    pad_id: Int = 0
    mask_id: Int | None = None
    uses_token_types: bool = False
    truncates_left: bool = False
    labels: tuple[str, ...] = ()
    activation: str = "none"
    prompts: dict[str, str] = {}
    default_prompt: str | None = None
    pooling: tuple[str, ...] = ()
    normalized: bool = False
    image: Image | None = None
    adds_special_tokens: bool = True
    splits_special_tokens: bool = False
    truncation: str = "longest_first"
    chat: Chat | None = None
    drops_empty_pair: bool = False
    routes: dict[str, str] = {}
    route_lengths: dict[str, Int] = {}
    expansion: Expansion | None = None
    token_filter: TokenFilter | None = None
    max_active_dims: Int | None = None
    similarity: str | None = None
    is_shortened: bool = False
    saved_activation: str | None = None
    logit_scale: float = 1.0
    logit_bias: float = 0.0


class Entry(Record, frozen=True):
    graph: Graph
    settings: Settings | None = None
    sqnr: float | None = None
    clipped: dict[str, float] = {}
    checked_against: str | None = None


class Constant(Record, frozen=True):
    shape: tuple[Int, ...]
    encoding: str
    bits: Int | None = None


class Generation(Record, frozen=True):
    defaults: dict[str, object] = {}
    templates: dict[str, str] = {}
    template_variables: dict[str, object] = {}
    positions: Annotated[int, msgspec.Meta(gt=0, lt=2**62)] | None = None
    encoder_output: str | None = None
    cleans_spaces: bool = False


class Document(Record, frozen=True):
    source: str
    recipe: dict[str, object]
    constants: dict[str, Constant]
    entries: dict[str, Entry]
    generation: Generation | None = None

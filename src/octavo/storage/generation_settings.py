"""What `generate` needs beside the graphs and the tokenizer. Importers fill it in, and the file stores it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

DECODER = "decoder"  # the entry that holds an encoder-decoder's decoder. Its encoder is the main one


@dataclass(frozen=True)
class GenerationSettings:
    defaults: Mapping[str, object] = field(default_factory=dict)  # what generation_config.json sets
    templates: Mapping[str, str] = field(default_factory=dict)  # for chat, by transformers' names
    template_variables: Mapping[str, object] = field(default_factory=dict)  # the special tokens
    positions: int | None = None  # how many the model's configuration says that it has
    encoder_output: str | None = None  # the main entry's output that the decoder reads, if there is one
    cleans_spaces: bool = False  # as transformers' clean_up_tokenization_spaces

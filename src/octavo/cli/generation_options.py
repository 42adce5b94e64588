"""The flags of `octavo generate` and `octavo chat`. One that is left out is as the model's own settings have it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from octavo.cli import options

MaxNewTokens = Annotated[int | None, typer.Option(help="The most tokens to add.")]
DoSample = Annotated[
    bool | None, typer.Option("--do-sample/--greedy", help="Draw tokens at random. The next four flags imply it.")
]
Temperature = Annotated[float | None, typer.Option(help="Lower is more predictable.")]
TopK = Annotated[int | None, typer.Option(help="Draw from this many tokens. 0 is all.")]
TopP = Annotated[float | None, typer.Option(help="Draw from the likeliest tokens that add up to this.")]
MinP = Annotated[float | None, typer.Option(help="Leave out tokens below this share of the likeliest.")]
Seed = Annotated[int | None, typer.Option(help="With it, a prompt always gets the same text.")]
RepetitionPenalty = Annotated[float | None, typer.Option(help="Above 1, it discourages tokens that were used.")]
System = Annotated[str | None, typer.Option(help="A system message for the chat.")]

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_OTHERS = """
    max_new_tokens min_new_tokens do_sample seed repetition_penalty no_repeat_ngram_size num_beams length_penalty stop
    logprobs speculate
""".split()  # noqa: SIM905


def among(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's flags that are options of `generate`."""
    chosen = options.given(**{name: flags.get(name) for name in (*_SAMPLING, *_OTHERS)})
    return {"do_sample": True, **chosen} if chosen.keys() & set(_SAMPLING) else chosen

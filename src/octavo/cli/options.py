"""Arguments and flags that several commands share."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from octavo.errors import OctavoError
from octavo.interop.imported import source_options_among
from octavo.tasks.registry import public_tasks

MODEL_HELP = "A .octavo file, or a Hugging Face name or folder, which is compiled on first use."
ModelFile = Annotated[str, typer.Argument(metavar="FILE", help=MODEL_HELP, show_default=False)]
Source = Annotated[str, typer.Argument(help="A Hugging Face name, or a model's folder or file.", show_default=False)]
OutputFile = Annotated[Path, typer.Option("--output", "-o", help="The .octavo file to write.", show_default=False)]
Calibration = Annotated[
    str | None, typer.Option(metavar="DATA", help="Inputs like your real ones. Only static scales need them.")
]
Prompts = Annotated[
    list[str] | None,
    typer.Option("--prompts", "--prompt", metavar="NAME=TEXT", help="A named prefix. May be repeated."),
]
Threads = Annotated[int | None, typer.Option(help="Threads to use. The default is every CPU that is allowed.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Prompt = Annotated[str | None, typer.Option(help="Text to put before each item.")]
PromptName = Annotated[str | None, typer.Option(help="One of the model's named prompts.")]
MaxLength = Annotated[int | None, typer.Option(help="The most tokens to keep of a text.")]
Truncate = Annotated[bool, typer.Option(help="With --no-truncate, a longer text is an error.")]
Dimensions = Annotated[int | None, typer.Option(help="Shorten embeddings to this length.")]
Route = Annotated[str | None, typer.Option(help="An embedder's route, such as query, document, text or image.")]
HypothesisTemplate = Annotated[str | None, typer.Option(help="For zero-shot classification: text with {} for a label.")]
MaxActiveDims = Annotated[int | None, typer.Option(help="Keep this many of a sparse embedding's largest values.")]
MaxAnswerTokens = Annotated[int | None, typer.Option(help="The longest answer to a question. The default is 30.")]

MaxDrop = Annotated[
    float | None, typer.Option(metavar="POINTS", help="The most that the task's metric may fall. It needs labels.")
]
MinSqnr = Annotated[float | None, typer.Option(metavar="DB", help="The least signal-to-noise to accept.")]

Task = Annotated[str | None, typer.Option(help=f"One of {', '.join(public_tasks())}. The model's files usually say.")]
Tokenizer = Annotated[str | None, typer.Option(help="A name or folder, for a model without its own.")]
ImageProcessor = Annotated[
    str | None, typer.Option(help="A name or folder with preprocessor_config.json, for a model without its own.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own Python code.")]

Column = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[FIELD=]NAME",
        help="The column with the text or image. Repeat it for a second text, or name a field, as in label=stars.",
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The data's encoding, such as cp1251, cp932 or gbk. Unicode needs none."),
]

DATA_HELP = (
    "JSON Lines, a JSON array, CSV, TSV, Parquet, text or an image; a folder or pattern of them; "
    "or - for standard input."
)


def for_source(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's flags that describe its source, as `compile` takes them."""
    prompts = flags.get("prompts")
    for prompt in prompts or ():
        if "=" not in prompt:
            raise OctavoError(f"the prompt {prompt!r} must be NAME=TEXT, such as 'query=query: '")
    named = dict(prompt.split("=", 1) for prompt in prompts) if prompts else None
    return source_options_among(flags) | {"prompts": named}


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from octavo.cli import generation_options, options
from octavo.cli.opening import opened
from octavo.cli.terminal import complain
from octavo.errors import OctavoError
from octavo.model import generator_of

if TYPE_CHECKING:
    from octavo.generation.generator import Generator
    from octavo.generation.options import Options
    from octavo.generation.search import Search

_USUAL_TOKENS = 1024
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with which a model's text could drive the terminal


def command(
    file: options.ModelFile,
    system: generation_options.System = None,
    max_new_tokens: generation_options.MaxNewTokens = None,
    do_sample: generation_options.DoSample = None,
    temperature: generation_options.Temperature = None,
    top_k: generation_options.TopK = None,
    top_p: generation_options.TopP = None,
    min_p: generation_options.MinP = None,
    seed: generation_options.Seed = None,
    repetition_penalty: generation_options.RepetitionPenalty = None,
    threads: options.Threads = None,
) -> None:
    """Talk to a model, a line at a time. Ctrl-C cuts an answer short, and Ctrl-D ends the chat."""
    asked = generation_options.among(locals())
    generator = generator_of(opened(file, threads))
    chosen = generator.options(asked)
    generator.prompts.check_takes_chat()
    opening = [] if system is None else [{"role": "system", "content": system}]
    turns: list[dict[str, str]] = []
    for line in _lines():
        turns.append({"role": "user", "content": line})
        try:
            search = _fitting_search(generator, opening, turns, chosen, None if max_new_tokens else _USUAL_TOKENS)
        except OctavoError as error:
            if not sys.stdin.isatty():
                raise
            complain("error", str(error))
            turns.pop()
            continue
        with contextlib.suppress(KeyboardInterrupt):
            for piece in generator.pieces(search):
                print(_CONTROLS.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)
        print(flush=True)
        if search.finish_reason == "length":
            complain("warning", f"the answer was cut at {len(search.choices):,} tokens")
        turns.append({"role": "assistant", "content": "".join(search.pieces)})


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _fitting_search(
    generator: Generator, opening: list[dict[str, str]], turns: list[dict[str, str]], chosen: Options, usual: int | None
) -> Search:
    """Forgets the oldest exchanges, until the answer has all its tokens or half of the model's positions."""
    from octavo.generation.prompts import PromptTooLongError

    first, last = 0, len(turns) - 1
    for first in range(0, last + 1, 2):
        try:
            search = generator.search([*opening, *turns[first:]], chosen, usual)
        except PromptTooLongError:
            if first == last:
                raise
            continue
        if search.request.end < generator.longest or 2 * len(search.request.prompt) <= generator.longest:
            break
    if first:
        complain("warning", "the chat has grown too long for the model, which now forgets its start")
        del turns[:first]
    return search

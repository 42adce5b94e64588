"""Parses a model's tokenizer.json, which is untrusted."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

import tokenizers

from octavo.errors import OctavoError, first_line
from octavo.storage.task_settings import TaskSettings
from octavo.support import limits


def parse_tokenizer(settings: TaskSettings) -> Any:
    if settings.tokenizer is None:
        raise OctavoError("this needs a text model, and this one has no tokenizer")
    if not tokenizers.__version__.startswith("0."):  # pip only warns when another package upgrades it past our range
        raise OctavoError(
            f"tokenizers {tokenizers.__version__} is installed, and Octavo needs the offsets that only 0.x gives. "
            'Run: pip install "tokenizers<1"'
        )
    tokenizer = in_tokenizer("the model's tokenizer cannot be read", tokenizers.Tokenizer.from_str, settings.tokenizer)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = settings.splits_special_tokens
    stages = [tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder]
    growth = max(_growth(json.loads(stage.__getstate__())) if stage is not None else 1 for stage in stages)
    limits.check(growth, limits.TOKENIZER_GROWTH, "the tokenizer", "characters for one, at its worst")
    return tokenizer


def in_tokenizer(failure: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Turns the tokenizer's failures into our errors. A bad file makes it panic, which is no Exception."""
    try:
        return function(*arguments)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise OctavoError(f"{failure} ({first_line(error)})") from None


def _growth(stage: Any) -> int:
    """About how many times longer it could make a text. The library ends the process if it runs out of memory."""
    steps = next((value for value in stage.values() if isinstance(value, list)), None)
    if stage.get("type") == "Sequence" and steps is not None:
        return math.prod(map(_growth, steps))
    if stage.get("type") == "Replace":
        found, content = stage["pattern"].get("String", ""), stage["content"]  # an expression may match nothing
        return max(1, -(-len(content) // len(found))) if found else 1 + len(content)
    return 4 if stage.get("type") == "ByteLevel" else 1 + len(stage.get("prepend", ""))

"""Finds calls of tools in a model's text, and makes the schema that forces one."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from octavo.generation.text_stream import first_unsure

# Hermes's spelling, which Qwen and SmolLM share. Llama and Mistral write bare JSON, after a special token at most.
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
_MARKED = re.compile(f"{CALL_START}(.*?)(?:{CALL_END}|$)", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


def call_schema(functions: Sequence[Mapping[str, Any]], answer: Mapping[str, Any] | None) -> dict[str, Any]:
    """A schema for one call of any of the functions, or else for an `answer`."""
    choices: list[Any] = []
    for function in functions:
        arguments = function.get("parameters") or {"type": "object", "additionalProperties": False}
        fields = {
            "name": {"const": function["name"]},
            "arguments": _moved(arguments, f"#/anyOf/{len(choices)}/properties/arguments"),
        }
        choices.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    return {"anyOf": choices + ([] if answer is None else [_moved(answer, f"#/anyOf/{len(choices)}")])}


def _moved(schema: Any, root: str) -> Any:
    """A schema whose references still hold when it stands at `root` of another."""
    if isinstance(schema, list):
        return [_moved(part, root) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: root + part[1:] if key == "$ref" and isinstance(part, str) and part[:1] == "#" else _moved(part, root)
        for key, part in schema.items()
    }


def sure_content(text: str) -> str:
    """The start of an unfinished text that cannot turn out to be part of a call."""
    if text.lstrip()[:1] in ("{", "["):
        return ""
    content = text.partition(CALL_START)[0]
    return content[: first_unsure(content, [CALL_START])].rstrip()


def split_calls(text: str, names: Collection[str]) -> tuple[str, list[ToolCall]]:
    """A finished text's content and its calls. What is no whole call of a known tool stays content."""
    if calls := _calls_in(text, names):
        return "", calls

    def taken_out(match: re.Match[str]) -> str:
        calls.extend(found := _calls_in(match[1], names))
        return "" if found else match[0]

    content = _MARKED.sub(taken_out, text)
    return content.rstrip() if calls else content, calls


def _calls_in(text: str, names: Collection[str]) -> list[ToolCall]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return []
    calls = []
    for call in value if isinstance(value, list) else [value]:
        arguments = call.get("arguments", call.get("parameters")) if isinstance(call, dict) else None
        if not isinstance(arguments, dict) or call.get("name") not in list(names):
            return []
        calls.append(ToolCall(call["name"], json.dumps(arguments, ensure_ascii=False)))
    return calls

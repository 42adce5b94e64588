"""Turns an item, which is a text, token ids or chat messages, into a prompt's tokens."""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from octavo.errors import OctavoError
from octavo.generation.options import Options
from octavo.storage.generation_settings import GenerationSettings
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.chat_template import ChatTemplate
from octavo.tasks.tokenizer import TextTokenizer

Message = Mapping[str, Any]

_ABOUT_TOOLS = (
    "You can call these tools:\n{}\nTo call one, answer with only this: "
    '<tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>'
)


class PromptTooLongError(OctavoError):
    pass


class Prompt(NamedTuple):
    ids: list[int]
    is_chat: bool = False


class PromptReader:
    def __init__(self, text: TaskSettings | None, settings: GenerationSettings) -> None:
        self._text, self._settings = text, settings
        self._templates: dict[str, ChatTemplate] = {}

    @cached_property
    def tokenizer(self) -> TextTokenizer | None:
        return TextTokenizer(self._text) if self._text and self._text.tokenizer else None

    def needed_tokenizer(self, purpose: str) -> TextTokenizer:
        if self.tokenizer is None:
            raise OctavoError(f"{purpose} needs a tokenizer, and this model has none. Compile it with one.")
        return self.tokenizer

    def check_takes_chat(self) -> None:
        if "default" not in self._settings.templates:
            raise OctavoError("this model has no chat template, so it takes a text to continue, and not messages")

    def read(self, item: Any, options: Options, longest: int) -> Prompt:
        item = item.tolist() if hasattr(item, "tolist") else item
        is_chat = isinstance(item, list | tuple) and bool(item) and all(isinstance(one, Mapping) for one in item)
        if not is_chat and (options.tools or options.chat_template_kwargs):
            raise OctavoError("tools and chat_template_kwargs go with chat messages")
        is_partial = False
        if is_chat or isinstance(item, str):
            tokenizer = self.needed_tokenizer("a prompt that is not token ids")
            if is_chat:
                tokenizer, item = tokenizer.without_special_tokens(), self._rendered(item, options)
            tokens = tokenizer.encode_enough(item, None, longest, from_left=False)
            ids, is_partial = tokens.ids, tokens.is_partial
        else:
            ids = _token_ids(item)
        if len(ids) > longest:
            count = f"over {longest:,}" if is_partial else f"{len(ids):,}"
            raise PromptTooLongError(f"the prompt has {count} tokens, and the model takes at most {longest:,}")
        return Prompt(ids, is_chat)

    def _rendered(self, messages: Sequence[Message], options: Options) -> str:
        self.check_takes_chat()
        sources = self._settings.templates
        name = "tool_use" if options.tools and "tool_use" in sources else "default"
        if name not in self._templates:
            self._templates[name] = ChatTemplate(sources[name], self._settings.template_variables)
        plain = list(map(_plain, messages))
        if "tool" not in sources[name]:
            plain = _with_tools_as_text(plain, options.tools)
        variables = {"add_generation_prompt": True, "tools": list(options.tools) or None}
        if taken := options.chat_template_kwargs.keys() & {"self", "messages"}:
            raise OctavoError(f"chat_template_kwargs cannot set {taken.pop()!r}")
        return self._templates[name].render(plain, **variables | options.chat_template_kwargs)


def _token_ids(item: Any) -> list[int]:
    try:
        if isinstance(item, list | tuple) and not any(isinstance(token, bool) for token in item):
            return list(map(operator.index, item))
    except TypeError:
        pass
    raise OctavoError("a prompt must be a text, a list of token ids, or a list of messages with a role and content")


def _plain(message: Message) -> dict[str, Any]:
    """A message as templates expect it: its content is one string, and a call's arguments are an object."""
    plain = {name: value for name, value in message.items() if value is not None}
    content = plain.get("content", "" if plain.get("tool_calls") else None)
    if isinstance(content, list | tuple):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise OctavoError("a message has a part that is not text")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(plain.get("role"), str) or not isinstance(content, str):
        raise OctavoError("each message needs a role and content, both text")
    plain |= {"content": content, "role": "system" if plain["role"] == "developer" else plain["role"]}
    if calls := plain.pop("tool_calls", None):
        try:
            plain["tool_calls"] = [{**call, "function": _plain_call(call["function"])} for call in calls]
        except (KeyError, TypeError, ValueError, RecursionError):
            raise OctavoError("each tool call needs a function, with a name and its arguments in JSON") from None
    return plain


def _plain_call(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"] or {}
    return {
        "name": str(function["name"]),
        "arguments": json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments)),
    }


def _with_tools_as_text(messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The messages with tools and their calls written out, for a template that would drop them without a word."""
    for message in messages:
        for call in message.pop("tool_calls", ()):
            message["content"] += f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
        if message["role"] == "tool":
            message |= {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    if not tools:
        return messages
    about = _ABOUT_TOOLS.format("\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools))
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{about}"}, *messages[1:]]
    return [{"role": "system", "content": about}, *messages]

"""The bodies of OpenAI's two routes that generate, as options of `generate`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from octavo.errors import OctavoError, unknown
from octavo.server.bodies import Body
from octavo.server.tool_calls import CALL_END, call_schema

# OpenAI's and other servers' fields that would change an answer, each with the value at which it does not.
LACKING: dict[str, object] = {
    **dict.fromkeys(("functions", "function_call", "audio", "web_search_options", "reasoning_effort", "suffix"), None),
    **dict.fromkeys(
        ("grammar", "guided_json", "guided_regex", "guided_choice", "structured_outputs", "bad_words"), None
    ),
    **dict.fromkeys(("ignore_eos", "continue_final_message", "use_beam_search"), False),
    **{"modalities": ["text"], "best_of": 1, "stop_token_ids": [], "add_generation_prompt": True, "min_tokens": 0},
}
_PASSED_ON = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed")
_Tokens = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Schema(msgspec.Struct):
    schema: dict[str, Any] = {}


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class CompletionBody(Body, kw_only=True):
    max_tokens: _Tokens | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    response_format: ResponseFormat | None = None

    usual_tokens: ClassVar[int | None] = None  # without any, as many as there is room for

    def options(self, others: Mapping[str, Any]) -> dict[str, Any]:
        """`others` are the request's fields that only `generate` has. What it leaves out is as the model has it."""
        own = {name: getattr(self, name) for name in _PASSED_ON} | {"stop": self.stop or None} | self.own_options()
        options = {name: value for layer in (others, own) for name, value in layer.items() if value is not None}
        if self.temperature is not None:
            options.setdefault("do_sample", self.temperature > 0)
        elif options.keys() & {"top_p", "top_k", "min_p"} or (self.n or 1) > 1:
            options.setdefault("do_sample", True)
        if options.get("do_sample") or "json_schema" in options:
            options.setdefault("num_beams", 1)
        return options | ({"top_k": 0} if options.get("top_k") == -1 else {})

    def own_options(self) -> dict[str, Any]:
        format = self.response_format or ResponseFormat("text")
        if format.type == "json_schema" and format.json_schema is None:
            raise OctavoError("response_format has no json_schema")
        schemas = {"json_object": {"type": "object"}, "json_schema": format.json_schema and format.json_schema.schema}
        return {"max_new_tokens": self.max_tokens, "json_schema": schemas.get(format.type)}


class TextRequest(CompletionBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None
    echo: bool | None = None

    usual_tokens = 16

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or (self.prompt and isinstance(self.prompt[0], int))
        return [self.prompt] if is_one else list(self.prompt)

    def own_options(self) -> dict[str, Any]:
        if self.echo and self.logprobs is not None:
            raise OctavoError("echo gives no logprobs for the prompt. To score a text, post it to /run.")
        return super().own_options() | {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs}


class ChatRequest(CompletionBody, kw_only=True):
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    max_completion_tokens: _Tokens | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """Those that the model may call, by name."""
        functions = {_name_of(tool): tool["function"] for tool in self.tools or ()}
        if not isinstance(self.tool_choice, dict):
            return {} if self.tool_choice == "none" else functions
        if (name := _name_of(self.tool_choice)) not in functions:
            raise unknown("tool", name[:80], functions)
        return {name: functions[name]}

    def own_options(self) -> dict[str, Any]:
        options, functions = super().own_options(), list(self.functions.values())
        must_call = self.tool_choice == "required" or isinstance(self.tool_choice, dict)
        if must_call and not functions:
            raise OctavoError("tool_choice asks for a call, and there are no tools")
        if functions and (must_call or options["json_schema"] is not None):
            options["json_schema"] = call_schema(functions, None if must_call else options["json_schema"])
        elif functions and self.parallel_tool_calls is False:
            options["stop"] = [
                CALL_END,
                *([self.stop] if self.stop and isinstance(self.stop, str) else self.stop or ()),
            ]
        if self.max_completion_tokens is not None:
            options["max_new_tokens"] = self.max_completion_tokens
        return options | {
            "logprobs": bool(self.logprobs or self.top_logprobs),
            "top_logprobs": self.top_logprobs,
            "tools": self.tools if functions else None,
            "chat_template_kwargs": self.chat_template_kwargs,
        }


def _name_of(tool: dict[str, Any]) -> str:
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise OctavoError('a tool must be {"type": "function", "function": {"name": ...}}')
    return function["name"]

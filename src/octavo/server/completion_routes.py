"""OpenAI's chat completions and completions."""

from __future__ import annotations

import functools
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from octavo.errors import OctavoError
from octavo.generation.generator import Generator
from octavo.generation.options import SETTINGS
from octavo.generation.prompts import PromptTooLongError
from octavo.generation.search import Search
from octavo.generation.token_bytes import token_bytes
from octavo.server.bodies import as_body, described, flattened, read_fields
from octavo.server.completion_choices import ChatWriter, ChoiceWriter, Json, TextWriter, TokenBytes
from octavo.server.completion_fields import LACKING, ChatRequest, CompletionBody, TextRequest
from octavo.server.replies import Refusal, reply
from octavo.server.request_log import note
from octavo.server.service import service_of
from octavo.support.json_text import to_json

router = APIRouter(tags=["OpenAI"])
B = TypeVar("B", bound=CompletionBody)

_TOKEN_BYTES, _LOGPROB_BYTES = 8, 90  # about what each adds to an answer


@router.post("/v1/chat/completions", openapi_extra=described(ChatRequest))
async def chat_completions(http: Request) -> Response:
    """Answers chat messages, through the model's own template."""
    body, options = await _read(http, ChatRequest)
    tools = list(body.functions)
    completion = _Completion(http, body, options, "chat.completion", "chat.completion.chunk", "chatcmpl")
    return await completion.respond(
        [body.messages], lambda _, index, search, token_bytes: ChatWriter(index, search, token_bytes, tools)
    )


@router.post("/v1/completions", openapi_extra=described(TextRequest))
async def completions(http: Request) -> Response:
    """Continues texts, or lists of token ids. An encoder-decoder answers them."""
    body, options = await _read(http, TextRequest)
    completion = _Completion(http, body, options, "text_completion", "text_completion", "cmpl")

    def writer(prompt: Any, index: int, search: Search, token_bytes: TokenBytes | None) -> TextWriter:
        decode = completion.lane.generator.prompts.needed_tokenizer("echo").decode
        return TextWriter(
            index, search, token_bytes, "" if not body.echo else prompt if isinstance(prompt, str) else decode(prompt)
        )

    return await completion.respond(body.prompts, writer)


async def _read(http: Request, kind: type[B]) -> tuple[B, dict[str, Any]]:
    """The body, and all that it asks for as options of `generate`."""
    fields = await read_fields(http)
    for name, neutral in LACKING.items():
        if fields.pop(name, None) not in (None, "", neutral):
            raise OctavoError(f"this server lacks the field {name}")
    others = SETTINGS.difference(kind.__struct_fields__)
    body = as_body(fields := flattened(fields, kind, others), kind, others)
    return body, body.options({name: fields[name] for name in others & fields.keys()})


class _Completion:
    def __init__(
        self, http: Request, body: CompletionBody, asked: Json, kind: str, chunk_kind: str, prefix: str
    ) -> None:
        self._http, self._body, self._asked, self._service = http, body, asked, service_of(http)
        self._served, self.lane = self._service.pick_lane(http, body.model)
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": chunk_kind if body.stream else kind,
            "created": int(time.time()),
            "model": self._served.name,
        }
        self._writers: list[ChoiceWriter] = []

    async def respond(
        self, prompts: Sequence[Any], new_writer: Callable[[Any, int, Search, TokenBytes | None], ChoiceWriter]
    ) -> Response:
        service, count = self._service, len(prompts) * (self._body.n or 1)
        if not prompts:
            raise Refusal(400, "the prompt is empty", "empty")
        service.check_count(range(count))
        note(self._http.scope, model=self._served.name, items=count)
        with service.holding_items(count):
            try:
                await service.on_tokenizer_thread(lambda: self._prepare(self.lane.generator, prompts, new_writer))
            except PromptTooLongError as error:
                raise Refusal(400, str(error), "context_length_exceeded") from None
            if self._body.stream:
                return _EventStream(self._events)
            async with self.lane.running(self._http, self._searches, by_token=False) as wakings:
                async for _ in wakings:
                    pass
        usage = self._usage()
        return await service.aside(
            usage["completion_tokens"] * self._token_bytes,
            lambda: reply({**self._head, "choices": [writer.whole() for writer in self._writers], "usage": usage}),
        )

    @property
    def _searches(self) -> list[Search]:
        return [writer.search for writer in self._writers]

    def _prepare(self, generator: Generator, prompts: Sequence[Any], new_writer: Callable[..., ChoiceWriter]) -> None:
        options, copies = generator.options(self._asked), self._body.n or 1
        tokenizer = generator.prompts.needed_tokenizer("serving")
        spell = functools.cache(functools.partial(token_bytes, tokenizer)) if options.logprobs else None
        self._token_bytes = _TOKEN_BYTES + _LOGPROB_BYTES * (options.logprobs + options.top_logprobs)
        most = max(1, self._service.limits.max_answer_bytes // (len(prompts) * copies * self._token_bytes))
        has_length = self._asked.keys() & {"max_new_tokens", "max_length"}
        usual = None if has_length else min(most, self._body.usual_tokens or most)
        for prompt in prompts:
            for copy in range(copies):
                own = options if options.seed is None else msgspec.structs.replace(options, seed=options.seed + copy)
                search = generator.search(prompt, own, usual)
                if search.request.end - len(search.request.prompt) > most:
                    raise OctavoError(f"the answer could be too large. At most {most:,} tokens a choice would fit.")
                self._writers.append(new_writer(prompt, len(self._writers), search, spell))

    def _usage(self) -> Json:
        firsts = self._searches[:: self._body.n or 1]
        given = sum(len(search.request.source or search.request.prompt) for search in firsts)
        new = sum(len(search.choices) for search in self._searches)
        note(self._http.scope, tokens=given, new_tokens=new)
        self._service.metrics.new_tokens.labels(self._served.name).inc(new)
        details = {"cached_tokens": sum(search.reused_tokens or 0 for search in firsts)}
        return {
            "prompt_tokens": given,
            "completion_tokens": new,
            "total_tokens": given + new,
            "prompt_tokens_details": details,
        }

    def _chunks(self, choices: list[Json | None]) -> list[bytes]:
        return [to_json({**self._head, "choices": [choice]}) for choice in choices if choice]

    async def _events(self, send: Callable[[list[bytes]], Any]) -> None:
        with self._service.holding_items(len(self._writers), was_admitted=True):
            try:
                async with self.lane.running(self._http, self._searches, by_token=True) as wakings:
                    await send(self._chunks([writer.opening() for writer in self._writers]))
                    async for _ in wakings:
                        await send(self._chunks([writer.chunk() for writer in self._writers]))
            except (OctavoError, Refusal) as error:  # the status has been sent, so clients look for this
                return await send([to_json({"error": {"message": str(error), "type": "server_error"}})])
            finally:
                usage = self._usage()
        if self._body.stream_options and self._body.stream_options.include_usage:
            await send([to_json({**self._head, "choices": [], "usage": usage})])
        await send([b"[DONE]"])


class _EventStream(Response):
    """Server-sent events. Starlette's own stream would race the searches for the message that the client left."""

    def __init__(self, write: Callable[[Callable[[list[bytes]], Any]], Any]) -> None:
        self._write, self.background = write, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_events(events: list[bytes]) -> None:
            if body := b"".join(b"data: %s\n\n" % event for event in events):
                await send({"type": "http.response.body", "body": body, "more_body": True})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send_events)
        await send({"type": "http.response.body", "body": b""})

"""text-embeddings-inference's routes to a model's tokenizer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from octavo.errors import OctavoError
from octavo.model import entry_of, router_of
from octavo.server.answer import Answer
from octavo.server.bodies import Body, as_type, described, read_body
from octavo.server.replies import Refusal
from octavo.server.service import Served, service_of
from octavo.tasks.lazy_list import LazyList
from octavo.tasks.task import TextTask

router = APIRouter(tags=["text-embeddings-inference"])


class TokenizeRequest(Body, kw_only=True):
    inputs: str | list[str]
    add_special_tokens: bool | None = True
    prompt_name: str | None = None


class DecodeRequest(Body, kw_only=True):
    ids: list[int | list[int]]
    skip_special_tokens: bool | None = True


def _text_task(http: Request, name: str | None, prompt_name: str | None = None) -> TextTask:
    service = service_of(http)
    with_text: list[Served] = [served for served in service.served if not served.task.takes_images]
    if not with_text or (served := service.pick(http, name or with_text[0].name)).task.takes_images:
        raise OctavoError("the model takes images, and has no tokenizer")
    return entry_of(served.model, router_of(served.model).usual_entry({"prompt_name": prompt_name})).text_task


@router.post("/tokenize", openapi_extra=described(TokenizeRequest))
async def tokenize(http: Request) -> Response:
    """Each text's tokens, all of them. `start` and `stop` count bytes of UTF-8, from the start of any prompt."""
    service, body = service_of(http), await read_body(http, TokenizeRequest)
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    if not texts:
        raise Refusal(400, "the input is empty", "empty")
    service.check_count(texts)
    task, answer = _text_task(http, body.model, body.prompt_name), Answer(service.limits.max_answer_bytes)
    prompt = task.request({**task.sample_options, "prompt_name": body.prompt_name}).prompt
    if task.settings.chat:
        if body.prompt_name is not None:
            raise OctavoError("this model's prompts go into its chat template, and not before a text")
        prompt = ""
    lists = (_tokens(task, prompt + text, body.add_special_tokens is not False) for text in texts)
    await service.tokenizing(texts, lambda: answer.add(lists))
    return await service.reply(answer)


def _tokens(task: TextTask, text: str, with_special: bool) -> LazyList:
    tokens = task.tokenizer.encode(text)
    encoding, ends = (
        tokens.encoding,
        None if text.isascii() else [0, *itertools.accumulate(len(one.encode()) for one in text)],
    )

    def records() -> Iterator[dict[str, Any]]:
        for place, (token, sequence) in enumerate(zip(tokens.ids, encoding.sequence_ids, strict=True)):
            if sequence is not None:
                start, stop = tokens.span(place)
                span = {"start": ends[start], "stop": ends[stop]} if ends else {"start": start, "stop": stop}
                yield {"id": token, "text": text[start:stop], "special": False, **span}
            elif with_special:
                spelling = task.tokenizer.backend.id_to_token(token)
                yield {"id": token, "text": spelling, "special": True, "start": None, "stop": None}

    return LazyList(records(), len(tokens.ids))


@router.post("/decode", openapi_extra=described(DecodeRequest))
async def decode(http: Request) -> Response:
    """A text for each list of ids, even for one."""
    service, body = service_of(http), await read_body(http, DecodeRequest)
    if not body.ids:
        raise Refusal(400, "the input is empty", "empty")
    lists = as_type("ids", body.ids if isinstance(body.ids[0], list) else [body.ids], list[list[int]])
    service.check_count(lists)
    tokenizer, answer = _text_task(http, body.model).tokenizer, Answer(service.limits.max_answer_bytes)
    texts = (tokenizer.decode(tokenizer.from_ids(ids).ids, body.skip_special_tokens is not False) for ids in lists)
    await service.tokenizing(lists, lambda: answer.add(texts))
    return await service.reply(answer)

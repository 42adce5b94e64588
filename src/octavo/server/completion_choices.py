"""One search as a `choice` of OpenAI's, whole or in chunks. The chunks add up to the whole."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection
from typing import Any

from octavo.generation.search import STOP, Choice, Search
from octavo.server.tool_calls import split_calls, sure_content

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]


class ChoiceWriter:
    """`token_bytes` is given if log-probabilities are wanted."""

    def __init__(self, index: int, search: Search, token_bytes: TokenBytes | None) -> None:
        self.index, self.search, self._token_bytes = index, search, token_bytes
        self._pieces = self._tokens = 0  # that were read
        self._has_ended = False

    def whole(self) -> Json:
        return self._next(in_chunks=False) or {}

    def opening(self) -> Json | None:
        """A chunk to send before any text."""
        return None

    def chunk(self) -> Json | None:
        """What is new since the last one, if anything."""
        return self._next(in_chunks=True)

    def _next(self, in_chunks: bool) -> Json | None:
        if self._has_ended:
            return None
        search = self.search
        self._has_ended = search.is_done  # read first, since the scheduler's thread sets it last
        pieces, choices = search.pieces[self._pieces :], search.choices[self._tokens :]
        if not (pieces or self._has_ended):
            return None
        self._pieces, self._tokens = self._pieces + len(pieces), self._tokens + len(choices)
        reason = search.finish_reason if self._has_ended else None
        logprobs = self._token_bytes and self._logprobs(choices, self._token_bytes)
        return {"index": self.index, "logprobs": logprobs, "finish_reason": reason} | self._text(
            "".join(pieces), reason, in_chunks
        )

    def _text(self, new: str, reason: str | None, in_chunks: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, choices: list[Choice], token_bytes: TokenBytes) -> Json:
        raise NotImplementedError


class TextWriter(ChoiceWriter):
    def __init__(self, index: int, search: Search, token_bytes: TokenBytes | None, echoed: str) -> None:
        super().__init__(index, search, token_bytes)
        self._echoed, self._offset = echoed, 0

    def _text(self, new: str, reason: str | None, in_chunks: bool) -> Json:
        text, self._echoed = self._echoed + new, ""
        return {"text": text}

    def _logprobs(self, choices: list[Choice], token_bytes: TokenBytes) -> Json:
        def spelled(token: int) -> str:
            return token_bytes(token).decode(errors="backslashreplace")

        offsets = []
        for choice in choices:
            offsets.append(self._offset)
            self._offset += sum(byte >> 6 != 0b10 for byte in token_bytes(choice.token))  # the starts of characters
        return {
            "tokens": [spelled(choice.token) for choice in choices],
            "token_logprobs": [choice.logprob for choice in choices],
            "top_logprobs": [
                {spelled(token): logprob for token, logprob in (*choice.likeliest, choice[:2])} for choice in choices
            ],
            "text_offset": offsets,
        }


class ChatWriter(ChoiceWriter):
    def __init__(self, index: int, search: Search, token_bytes: TokenBytes | None, tools: Collection[str]) -> None:
        super().__init__(index, search, token_bytes)
        self._tools, self._so_far, self._sent = tools, "", 0

    def opening(self) -> Json | None:
        delta = {"role": "assistant", "content": ""}
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _text(self, new: str, reason: str | None, in_chunks: bool) -> Json:
        message: Json = {"content": new} if in_chunks else {"role": "assistant", "content": new}
        fields = {}
        if self._tools:
            self._so_far += new
            content, calls = split_calls(self._so_far, self._tools) if reason else (sure_content(self._so_far), [])
            message["content"], self._sent = content[self._sent :] or (None if calls else ""), len(content)
            if calls:
                message["tool_calls"] = [
                    {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
                    | ({"index": index} if in_chunks else {})
                    for index, call in enumerate(calls)
                ]
                fields["finish_reason"] = "tool_calls" if reason == STOP else reason
        return {"delta" if in_chunks else "message": message, **fields}

    def _logprobs(self, choices: list[Choice], token_bytes: TokenBytes) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            spelled = token_bytes(token)
            return {"token": spelled.decode(errors="backslashreplace"), "bytes": list(spelled), "logprob": logprob}

        return {
            "content": [
                entry(*choice[:2]) | {"top_logprobs": [entry(*other) for other in choice.likeliest]}
                for choice in choices
            ]
        }

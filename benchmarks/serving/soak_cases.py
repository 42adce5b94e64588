"""The requests of the soak, each with the answer that `predict` or `generate` gives in this process."""

from __future__ import annotations

import base64
import io
import json
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import PIL.Image

import octavo
from benchmarks.serving.soak_models import REAL
from octavo.data.samples.sample_images import made_up_image
from octavo.data.samples.sample_text import FOR_STATISTICS
from octavo.server.limits import Limits

_SENTENCES = [sentence for passage in FOR_STATISTICS for sentence in passage.sentences]
# A small model answers in little more time than a refusal takes. So the real ones get most requests, or ten times the
# rate would be more than one event loop can refuse, or one process can send.
_REAL_WEIGHT = 4
_LABELS = ("sport", "a river", "money", "a film", "a cat")
# Longer than a page of the KV cache, so that chats share a prefix.
_SYSTEM = {"role": "system", "content": "You answer questions about history, science and money in a few plain words."}


@dataclass(frozen=True)
class Case:
    """A request. `read` takes from its answer's body what must equal `expected`."""

    kind: str
    path: str
    head: bytes
    body: bytes
    expected: object
    read: Callable[[bytes], object]
    status: int = 200  # or the refusal that a bad request must get
    streams: bool = False
    weight: int = 1  # how often it is drawn


def _case(
    kind: str,
    path: str,
    fields: Mapping[str, Any] | bytes,
    expected: object = None,
    read: Callable[[bytes], object] = msgspec.json.decode,
    status: int = 200,
) -> Case:
    body, media = (
        (fields, "image/png") if isinstance(fields, bytes) else (json.dumps(fields).encode(), "application/json")
    )
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {media}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    plain = json.loads(json.dumps(expected, default=lambda array: array.tolist()))
    named = {} if isinstance(fields, bytes) else fields
    weight = _REAL_WEIGHT if named.get("model") in REAL and status == 200 else 1
    return Case(kind, path, head, body, plain, read, status, "stream" in named, weight)


def _openai_vectors(body: bytes) -> list[object]:
    rows = [row["embedding"] for row in msgspec.json.decode(body)["data"]]
    return [np.frombuffer(base64.b64decode(row), "<f4").tolist() if isinstance(row, str) else row for row in rows]


def _cohere_ranks(body: bytes) -> list[object]:
    return [{"index": one["index"], "score": one["relevance_score"]} for one in msgspec.json.decode(body)["results"]]


def _token_ids(body: bytes) -> list[object]:
    return [[token["id"] for token in tokens] for tokens in msgspec.json.decode(body)]


def _choices(body: bytes) -> list[object]:
    """Each choice's text, reason and log-probabilities, from a whole completion or from a stream of its chunks."""
    parts = [body]
    if body.startswith(b"data: "):
        *parts, last = (event.removeprefix(b"data: ") for event in body.removesuffix(b"\n\n").split(b"\n\n"))
        if last != b"[DONE]":
            raise ValueError(f"the stream ends in {last[:200]!r}")
    found: dict[int, dict[str, Any]] = {}
    for choice in (choice for part in parts for choice in msgspec.json.decode(part)["choices"]):
        whole, scores = found.setdefault(choice["index"], {"text": "", "logprobs": []}), choice["logprobs"] or {}
        whole["text"] += choice["text"] if "text" in choice else (choice.get("delta") or choice["message"])["content"]
        whole["logprobs"] += scores.get("token_logprobs") or [one["logprob"] for one in scores.get("content", ())]
        whole["finish_reason"] = choice["finish_reason"]
    return [found[index] for index in range(len(found))]


class _Maker:
    """Makes one case of each kind at a time, with new texts and images."""

    def __init__(self, models: Mapping[str, octavo.Model]) -> None:
        self._models, self._chance = models, random.Random(0)

    def _text(self, most_sentences: int = 1) -> str:
        return " ".join(self._chance.choices(_SENTENCES, k=self._chance.randint(1, most_sentences)))

    def _texts(self, most: int = 4, most_sentences: int = 2) -> list[str]:
        return [self._text(most_sentences) for _ in range(self._chance.randint(1, most))]

    def _image(self) -> bytes:
        file, sides = io.BytesIO(), [self._chance.randint(30, 200) for _ in range(2)]
        PIL.Image.fromarray(made_up_image(self._chance.randrange(1000), *sides)).save(file, "PNG")
        return file.getvalue()

    def _predicted(self, name: str, items: list[Any], **options: Any) -> list[Any]:
        return self._models[name].predict(items, **options)

    def _run(self, kind: str, name: str, items: list[Any], **options: Any) -> Case:
        """Through `/run`, which takes any task."""
        inputs = [{"image": base64.b64encode(item).decode()} if isinstance(item, bytes) else item for item in items]
        fields = {"model": name, "inputs": inputs, "options": options}
        return _case(kind, "/run", fields, self._predicted(name, items, **options))

    def embeddings(self) -> Iterator[Case]:
        for encoding in ("float", "base64"):
            fields: dict[str, Any] = {"model": "embedder", "input": self._texts(32, 12), "encoding_format": encoding}
            vectors = self._predicted("embedder", fields["input"], normalize=True)
            yield _case(f"embeddings in {encoding}", "/v1/embeddings", fields, vectors, _openai_vectors)
        for kind, texts in (("queries", self._texts(64)), ("long documents", [self._text(150) for _ in range(8)])):
            vectors = self._predicted("embedder", texts, normalize=True)
            yield _case(kind, "/embed", {"model": "embedder", "inputs": texts}, vectors)
        texts = self._texts()
        fields = {"model": "embedder", "inputs": texts}
        yield _case("token vectors", "/embed_all", fields, self._predicted("embedder", texts, per_token=True))
        ids = [self._models["embedder"].tokenizer.encode(text).ids for text in texts]
        yield _case("tokens", "/tokenize", fields, ids, _token_ids)
        words = [self._models["embedder"].tokenizer.decode(own) for own in ids]
        yield _case("decoded tokens", "/decode", {"model": "embedder", "ids": ids}, words)
        first, *others = np.array(self._predicted("embedder", [query := self._text(), *texts], normalize=True), float)
        fields = {"model": "embedder", "inputs": {"source_sentence": query, "sentences": texts}}
        yield _case("similarity", "/similarity", fields, [math.fsum(first * other) for other in others])

    def search(self) -> Iterator[Case]:
        for route in ("query", "document"):
            texts = self._texts()
            pairs = [
                [{"index": index, "value": value} for index, value in zip(one["indices"], one["values"], strict=True)]
                for one in self._predicted("splade", texts, route=route)
            ]
            yield _case(f"a sparse {route}", "/embed_sparse", {"inputs": texts, "input_type": route}, pairs)
            fields = {"model": "colbert", "inputs": texts, "input_type": route}
            matrices = self._predicted("colbert", texts, route=route, prompt_name=route)
            yield _case(f"a multi-vector {route}", "/embed_all", fields, matrices)
        query, texts = self._text(), self._texts(50, 8)
        scores = self._predicted("reranker", [(query, text) for text in texts], activation="sigmoid")
        ranks = sorted(({"index": index, **one} for index, one in enumerate(scores)), key=lambda one: -one["score"])
        yield _case("reranking", "/rerank", {"model": "reranker", "query": query, "texts": texts}, ranks)
        path = self._chance.choice(("/v1/rerank", "/v2/rerank"))
        fields = {"model": "reranker", "query": query, "documents": texts}
        yield _case("reranking for Cohere", path, fields, ranks, _cohere_ranks)

    def text_tasks(self) -> Iterator[Case]:
        texts = self._texts()
        fields = {"model": "classifier", "inputs": [[text] for text in texts]}
        yield _case("classes", "/predict", fields, self._predicted("classifier", texts, top_k=None))
        text = self._text(10)
        yield _case("entities", "/models/tagger", {"inputs": text}, self._predicted("tagger", [text])[0])
        asked = {"question": self._chance.choice(FOR_STATISTICS).question, "context": self._text(20)}
        yield _case("questions", "/", {"inputs": asked}, self._predicted("answerer", [asked])[0])
        yield self._run("masked words", "masked", [f"[MASK] {text[:60]}" for text in self._texts()])
        yield self._run("scored text", "llama", self._texts())
        yield self._run("zero-shot text", "zero_shot", texts, candidate_labels=self._chance.sample(_LABELS, 3))

    def images(self) -> Iterator[Case]:
        image = self._image()
        yield _case("image classes", "/models/images", image, self._predicted("images", [image])[0])
        yield self._run("image vectors", "image_embedder", [self._image(), self._image()])
        yield self._run("text and images", "siglip", [self._text(), self._image()])
        labels = self._chance.sample(_LABELS, 3)
        yield self._run("zero-shot images", "zero_shot_images", [self._image()], candidate_labels=labels)

    def _generated(self, kind: str, name: str, prompt: Any, stream: bool, n: int = 1, **options: Any) -> Case:
        is_chat, seed = isinstance(prompt, list), self._chance.randrange(1000)
        tokens = self._chance.randint(8, 32 if name in ("decoder", "seq2seq") else 100)
        fields = {"model": name, "max_tokens": tokens, "n": n, "seed": seed, **options}
        fields |= {"messages": prompt, "logprobs": True} if is_chat else {"prompt": prompt, "logprobs": 0}
        results = [
            self._models[name].generate([prompt], max_new_tokens=tokens, logprobs=True, seed=seed + copy, **options)[0]
            for copy in range(n)
        ]
        expected = [{key: one[key] for key in ("text", "logprobs", "finish_reason")} for one in results]
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        if stream:
            return _case(f"{kind}, streamed", path, {**fields, "stream": True}, expected, _choices)
        return _case(kind, path, fields, expected, _choices)

    def generation(self) -> Iterator[Case]:
        for stream in (False, True):
            chat = [_SYSTEM, {"role": "user", "content": self._chance.choice(FOR_STATISTICS).question}]
            yield self._generated("chat", "decoder", chat, stream)
            yield self._generated("an encoder-decoder", "seq2seq", f"Summarize: {self._text()}", stream)
            yield self._generated("samples", "llama", self._text()[:300], stream, n=2, do_sample=True, top_p=0.9)
        yield self._generated("a decoder's beams", "llama", self._text()[:300], False, num_beams=3)
        yield self._generated("an encoder-decoder's beams", "bart", self._text()[:300], False, num_beams=2)

    def mistakes(self) -> Iterator[Case]:
        fields = {"model": "embedder", "inputs": [self._text(), "word " * 1000], "truncate": False}
        yield _case("a text too long", "/embed", fields, status=422)
        yield _case("too many items", "/embed_sparse", {"inputs": ["a"] * (Limits.max_items + 1)}, status=422)
        yield _case("a prompt too long", "/v1/completions", {"model": "llama", "prompt": "a " * 1000}, status=400)
        yield _case("an image cut short", "/models/images", self._image()[:200], status=422)


def make_cases(models: Mapping[str, octavo.Model], rounds: int) -> list[Case]:
    """So many of each kind."""
    maker = _Maker(models)
    makers = maker.embeddings, maker.search, maker.text_tasks, maker.images, maker.generation, maker.mistakes
    return [case for _ in range(rounds) for make in makers for case in make()]

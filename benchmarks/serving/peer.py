"""sentence-transformers behind FastAPI. Arguments: the model and the threads. It prints its address.

/embed merges the requests that are waiting into one batch, and /embed-each encodes each by itself, as most such
servers do. Both write their JSON as Octavo does.
"""

from __future__ import annotations

import asyncio
import socket
import sys
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, Response
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer

from octavo.server.replies import reply


class Body(BaseModel):
    inputs: list[str]


def main() -> None:
    torch.set_num_threads(int(sys.argv[2]))
    model, app, busy = SentenceTransformer(sys.argv[1], device="cpu"), FastAPI(), asyncio.Lock()
    waiting: list[tuple[list[str], asyncio.Future[Any]]] = []

    async def embed_each(body: Body) -> Response:
        async with busy:
            return reply(await asyncio.to_thread(model.encode, body.inputs))

    async def embed(body: Body) -> Response:
        waiting.append((body.inputs, answer := asyncio.get_running_loop().create_future()))
        async with busy:
            if not answer.done():
                batch, waiting[:] = waiting[:], []
                vectors = iter(
                    await asyncio.to_thread(model.encode, [text for texts, _ in batch for text in texts], batch_size=16)
                )
                for texts, future in batch:
                    future.set_result([next(vectors) for _ in texts])
        return reply(answer.result())

    app.post("/embed")(embed)
    app.post("/embed-each")(embed_each)
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    print(f"serving at http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)).run([listener])


if __name__ == "__main__":
    main()

from __future__ import annotations

import os
from typing import Annotated

import typer

from octavo.cli import options
from octavo.cli.opening import opened
from octavo.cli.terminal import complain
from octavo.errors import OctavoError, missing_extra
from octavo.server.limits import Limits


def command(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help=f"{options.MODEL_HELP} Each is served under its name.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8080,
    api_key: Annotated[
        str | None, typer.Option(envvar="OCTAVO_API_KEY", help="Clients must send this as a bearer token.")
    ] = None,
    max_body_bytes: Annotated[int, typer.Option(help="A larger request gets 413.")] = Limits.max_body_bytes,
    max_items: Annotated[int, typer.Option(help="A request with more gets 422.")] = Limits.max_items,
    max_requests: Annotated[int, typer.Option(help="Past this many open requests, 429.")] = Limits.max_requests,
    max_queued_items: Annotated[int, typer.Option(help="Past this many items in them, 429.")] = Limits.max_queued_items,
    batch_tokens: Annotated[int, typer.Option(help="The tokens in a batch, for each thread.")] = Limits.batch_tokens,
    threads: options.Threads = None,
    max_answer_bytes: Annotated[
        int, typer.Option(help="A request whose answer would be larger gets 422. Vectors do not count.")
    ] = Limits.max_answer_bytes,
    shutdown_seconds: Annotated[
        int, typer.Option(help="How long open requests get to finish after SIGTERM or Ctrl-C.")
    ] = Limits.shutdown_seconds,
    max_pixels: Annotated[int, typer.Option(help="A request whose images have more gets 413.")] = Limits.max_pixels,
    log: Annotated[bool, typer.Option(help="Write a line for each request to standard output.")] = True,
    recipe: Annotated[str | None, typer.Option(help="For the models that it compiles. The default is int8.")] = None,
    task: options.Task = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    max_cache_bytes: Annotated[
        int | None,
        typer.Option(help="The limit of each model's KV cache. The default is 4 GiB, or a quarter of the memory."),
    ] = None,
) -> None:
    """Serve models over HTTP, to clients of OpenAI, Cohere, Jina, text-embeddings-inference and Hugging Face."""
    try:
        from octavo.server.listening import serve
    except ImportError as error:
        raise missing_extra("serving", "serve", error) from error
    limits = Limits(
        max_body_bytes,
        max_items,
        max_requests,
        max_queued_items,
        batch_tokens,
        max_answer_bytes,
        shutdown_seconds,
        max_pixels,
        max_cache_bytes,
    )
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise OctavoError("the API key must not be empty, or start or end with a space")
    paths = {_served_name(file): file for file in files}
    if len(paths) < len(files):
        raise OctavoError("two of the files have the same name, and clients pick a model by its name. Rename one.")
    asked = {"task": task, "revision": revision, "trust_remote_code": trust_remote_code}
    models = {name: opened(path, threads, recipe, **asked) for name, path in paths.items()}

    def on_ready(url: str) -> None:
        complain("serving", f"{', '.join(f'{name} ({model.task})' for name, model in models.items())} at {url}")
        if api_key is None and not url.startswith(("http://127.", "http://[::1]")):
            complain("warning", "anyone who can reach this address can use it. --api-key would stop that.")

    serve(models, host, port, limits, api_key, on_ready, log)


def _served_name(source: str) -> str:
    """A file's or a folder's own name, or the whole of one on the hub."""
    return os.path.basename(os.path.abspath(source)).removesuffix(".octavo") if os.path.exists(source) else source

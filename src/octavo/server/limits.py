"""What the server will take on. This file needs none of the server's libraries."""

from __future__ import annotations

from dataclasses import dataclass, fields

from octavo.errors import positive_integer


@dataclass(frozen=True)
class Limits:
    """The server's limits. `max_requests` and `max_queued_items` are for all the requests that await an answer."""

    max_body_bytes: int = 4_000_000
    max_items: int = 2048
    max_requests: int = 512
    max_queued_items: int = 16_384
    batch_tokens: int = 256  # for each thread: enough to run at full speed, and a short wait for the next batch
    max_answer_bytes: int = 16_000_000  # vectors aside, which `max_items` bounds
    shutdown_seconds: int = 20  # less than the 30 after which Kubernetes kills
    max_pixels: int = 50_000_000  # in all of a request's images
    max_cache_bytes: int | None = None  # of each model's KV cache. None is the usual limit

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                positive_integer(f"--{field.name.replace('_', '-')}", value)

    @property
    def max_queued_bytes(self) -> int:
        return 16 * self.max_body_bytes

    @property
    def max_values(self) -> int:
        """The most keys and values, other than numbers, in a body. An item may be an object with fields to spare."""
        return 32 * max(self.max_items, Limits.max_items)

    @property
    def max_characters(self) -> int:
        """The most characters in a request's items. A query or a prompt counts once for each of them."""
        return 4 * self.max_body_bytes

"""Writes results as JSON, quickly enough to keep up with the engine."""

from __future__ import annotations

import json
from typing import Any

import msgspec
import numpy as np


def _plain(value: Any) -> Any:
    # A float32 is written as the double that equals it, so a reader gets the same value at either precision.
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)


def to_json(value: Any) -> bytes:
    """The value as JSON in UTF-8. JSON has no NaN or infinity, so those become null."""
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:  # half of a surrogate pair, which only an escape can carry
        return json.dumps(value, default=_plain, separators=(",", ":")).encode()

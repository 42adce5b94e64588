"""The errors and warnings that users see."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit


class OctavoError(Exception):
    """An error that a user can cause. The message names the cause and the way out."""


class BudgetError(OctavoError):
    """No model that `tune` can make meets its budget."""


class AccuracyWarning(UserWarning):
    """A compiled model is far from its float source."""


class SourceWarning(UserWarning):
    """A part of a model's files was not used, or the model could not be checked against its own library."""


class DataWarning(UserWarning):
    """Something was assumed about a data file, or a row of it was passed over."""


class ItemError(OctavoError):
    """One of several items is at fault. `index` counts from 0."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason

    def __str__(self) -> str:
        return f"item {self.index}: {self.reason}"


def did_you_mean(name: object, known: Iterable[str], count: int = 1) -> str:
    """A sentence, with a space before it, that suggests the nearest names. Empty if none is near."""
    nearest = difflib.get_close_matches(str(name)[:200], list(known), n=count)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def unknown(kind: str, name: object, known: Iterable[str]) -> OctavoError:
    """An error for a name that is not among `known`, which suggests the nearest."""
    choices = list(known)
    listing = f" Choose from: {', '.join(choices)}." if choices else " There are none."
    return OctavoError(f"unknown {kind} {name!r}.{did_you_mean(name, choices)}{listing}")


def _how_to_install(extra: str) -> str:
    """The command that installs an extra from wherever this copy came, which pip records."""
    from importlib import metadata  # these are slow to import
    from urllib.request import url2pathname

    try:
        origin = json.loads(metadata.distribution("octavo").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        origin = {}
    if "url" not in origin:
        return f'In Octavo\'s source folder, run: pip install ".[{extra}]"'
    source, checkout = origin["url"], origin.get("vcs_info")
    if checkout:
        # Older versions of pip want a host there.
        source = f"{checkout['vcs']}+{source.replace('file:///', 'file://localhost/')}@{checkout['commit_id']}"
    elif origin.get("dir_info", {}).get("editable"):
        return f'In {url2pathname(urlsplit(source).path)}, run: pip install -e ".[{extra}]"'
    return f'Run: pip install "octavo[{extra}] @ {source}"'  # Windows' cmd knows no other quotes


def missing_extra(purpose: str, extra: str, cause: ImportError) -> OctavoError:
    return OctavoError(f"{purpose} needs the {extra!r} extra ({cause}). {_how_to_install(extra)}")


def positive_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < 1:
        raise OctavoError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value.__index__())


def checked_flag(name: str, value: object) -> bool:
    """An option that is true or false, where None is false."""
    if value not in (None, True, False):
        raise OctavoError(f"{name} must be true or false, not {value!r:.40}")
    return bool(value)


def checked_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise OctavoError(f"{path!r:.60} is not a file's path")
    return os.fsdecode(path)


@contextlib.contextmanager
def blaming(subject: str, kind: type[Exception] = OctavoError) -> Iterator[None]:
    """Raises an error of this kind again as one of ours, with `subject` before its message."""
    try:
        yield
    except kind as error:
        if kind is OctavoError:
            raise OctavoError(f"{subject}: {error}") from error.__cause__
        raise OctavoError(f"{subject}: {first_line(error)}") from error


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__

"""Writes a file so that a failure leaves the old one whole."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from octavo.errors import OctavoError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Finds the usual reasons that a write would fail, so that a command can say so before its long work."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OctavoError(f"cannot write {os.fspath(path)}: it is not a regular file")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise OctavoError(f"cannot write {os.fspath(path)}: its folder does not exist, or is read-only")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], temporary: Path | None = None) -> Iterator[Path]:
    """Gives a temporary path to write, and moves it over `path` once it is whole and on disk."""
    target = Path(os.path.realpath(path))
    temporary = temporary or target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.partial")
    try:
        check_writable(path)
        temporary.touch(exist_ok=False)
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)
        temporary.replace(target)
    except OSError as error:
        raise OctavoError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()

"""Writes a file or a folder so that a failure leaves what was there whole."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from octavo.errors import OctavoError
from octavo.support import system


def check_writable(path: str | os.PathLike[str]) -> None:
    """Finds the usual reasons that a write would fail, so that a command can say so before its long work."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OctavoError(f"cannot write {os.fspath(path)}: it is not a regular file")
    _check_parent(target, path)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], temporary: Path | None = None) -> Iterator[Path]:
    """Gives a temporary path to write, and moves it over `path` once it is whole and on disk."""
    target = Path(os.path.realpath(path))
    temporary = temporary or _beside(target)
    try:
        check_writable(path)
        temporary.touch(exist_ok=False)
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)
        system.move_over(temporary, target)
    except OSError as error:
        raise OctavoError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            system.remove(temporary)


def check_new_folder(path: Path) -> None:
    target = Path(os.path.realpath(path))
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise OctavoError(f"{path} exists already. Name a new folder, or an empty one.")
    _check_parent(target, path)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Gives a temporary folder to fill, which gets the name `path` once it is whole."""
    target = Path(os.path.realpath(path))
    temporary = _beside(target)
    try:
        check_new_folder(path)
        temporary.mkdir()
        yield temporary
        system.move_over(temporary, target)
    except OSError as error:
        raise OctavoError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _check_parent(target: Path, shown: str | os.PathLike[str]) -> None:
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise OctavoError(f"cannot write {os.fspath(shown)}: its folder does not exist, or is read-only")


def _beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.partial")

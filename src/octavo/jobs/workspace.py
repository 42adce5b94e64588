"""The hidden folder beside an output that holds its unfinished work."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import filelock

from octavo.data.files import Data, File
from octavo.errors import OctavoError
from octavo.support import system
from octavo.support.atomic import check_writable

_JOURNALS = "*.journal"


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unfinished_output, self.lock_file = folder / "output", folder / "lock"

    def journal_path(self, digest: str) -> Path:
        return self.folder / _JOURNALS.replace("*", digest)

    def journals(self) -> list[Path]:
        return [path for path in self.folder.glob(_JOURNALS) if path.stat().st_size]

    def rereadable(self, data: Data) -> Data:
        """Copies standard input or a pipe to a file, since a job reads its data more than once."""
        files = []
        for index, file in enumerate(data.files):
            if file.path is None or (file.path.exists() and not file.path.is_file()):
                copy = self.folder / f"input-{index}"
                with (
                    file.path.open("rb") if file.path else contextlib.nullcontext(sys.stdin.buffer) as source,
                    copy.open("wb") as target,
                ):
                    shutil.copyfileobj(source, target)
                file = File(copy, file.name)
            files.append(file)
        return replace(data, files=files)

    def _tidy(self, keep_journals: bool) -> None:
        kept = self.journals() if keep_journals else []
        for path in set(self.folder.iterdir()) - {*kept, self.lock_file}:
            path.unlink()


@contextlib.contextmanager
def workspace_for(output: Path) -> Iterator[Workspace]:
    """An output's workspace, locked against a second job. Afterwards only an unfinished job's journals stay."""
    check_writable(output)
    target = Path(os.path.realpath(output))
    workspace = Workspace(target.with_name(f".{target.name[:200]}.partial"))
    if workspace.folder.is_symlink():  # tidying would delete files somewhere else
        raise OctavoError(f"cannot make the folder {workspace.folder}: it is a link")
    lock, is_whole = filelock.FileLock(workspace.lock_file, timeout=0), False
    try:
        workspace.folder.mkdir(exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise OctavoError(f"another job is writing {output}") from None
    except OSError as error:
        raise OctavoError(f"cannot make the folder {workspace.folder}: {error.strerror}") from error
    try:
        workspace._tidy(keep_journals=True)
        yield workspace
        is_whole = True
    except OSError as error:
        raise OctavoError(f"cannot write {output}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            workspace._tidy(keep_journals=not is_whole)
            workspace.lock_file.unlink()
        lock.release()
        with contextlib.suppress(OSError):
            if system.OPEN_FILES_KEEP_NAMES:  # so the lock's file goes only now that nobody holds it
                workspace.lock_file.unlink(missing_ok=True)
            workspace.folder.rmdir()


def digest_of(paths: Sequence[Path], settings: object) -> str:
    """A hash of settings and of the files' contents, so that an edit shows whatever the size and date."""
    whole = hashlib.sha256(repr(settings).encode("utf-8", "backslashreplace"))
    for path in paths:
        of_file = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                of_file.update(block)
        whole.update(of_file.digest())
    return whole.hexdigest()[:32]


def stamps_of(paths: Sequence[Path]) -> list[tuple[int, int] | None]:
    """Each file's size and modification time."""
    return [(path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None for path in paths]

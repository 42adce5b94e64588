"""Guards the standard streams, any of which may be closed, or on a full disk."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

from octavo.errors import OctavoError
from octavo.support import system


class _Guarded:
    """An output stream that hands its first failure to `on_failure`, and discards what is written after that."""

    def __init__(self, stream: Any, on_failure: Callable[[OSError], None]) -> None:
        self._stream, self._on_failure = stream, on_failure

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> _Guarded:
        return _Guarded(self._stream.buffer, self._on_failure)

    def write(self, data: Any) -> int:
        self._attempt(self._stream.write, data)
        return len(data)

    def writelines(self, lines: Any) -> None:
        self._attempt(self._stream.writelines, lines)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[..., Any], *arguments: Any) -> None:
        try:
            call(*arguments)
        except OSError as error:
            # Python flushes at exit, which would fail again on what is still buffered.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            self._on_failure(error)


def _report_lost_output(error: OSError) -> None:
    if system.is_broken_pipe(error):
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error
    raise OctavoError(f"cannot write to standard output: {error.strerror or error}") from error


def _stand_in_for_closed_streams() -> None:
    """Opens the null device for each closed stream, so that no file that is opened later gets its number.

    Input and output are opened the wrong way round, so that using them is still an error.
    """
    for name, flags, mode in (("stdin", os.O_WRONLY, "r"), ("stdout", os.O_RDONLY, "w"), ("stderr", os.O_WRONLY, "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode, errors="backslashreplace"))


def _carry_any_text() -> None:
    """Makes standard output escape what its encoding lacks."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            system.use_usual_encoding(stream)
            if stream is sys.stdout:
                stream.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    """Makes a failure of standard output an OctavoError. One of standard error loses only messages, and no work."""
    _stand_in_for_closed_streams()
    _carry_any_text()
    with (
        contextlib.redirect_stdout(cast(TextIO, _Guarded(sys.stdout, _report_lost_output))),
        contextlib.redirect_stderr(cast(TextIO, _Guarded(sys.stderr, lambda _: None))),
    ):
        yield

"""Imports the packages of an optional extra."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from octavo.errors import missing_extra


@contextlib.contextmanager
def importing_extra(purpose: str, extra: str) -> Iterator[None]:
    """Wraps import statements: a missing package becomes advice on installing `extra`, and nothing is logged.

    Transformers and ExecuTorch bring in torchao, which logs each GPU library that it cannot load. The streams are not
    redirected, since the log handlers that an import creates would keep the stand-ins.
    """
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    except ImportError as error:
        raise missing_extra(purpose, extra, error) from error
    finally:
        logging.disable(before)

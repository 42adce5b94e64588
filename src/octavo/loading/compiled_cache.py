"""The models that were compiled on first use, each kept for its source, revision, recipe and version of Octavo.

A file is named by two digests: of what was asked for, and of the revision that answered it. So with no network, the
first alone finds the last one. Files appear whole or not at all, and a lock makes processes that start together wait
for one of them to compile.
"""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
import warnings
from pathlib import Path
from typing import Any

from octavo.errors import OctavoError
from octavo.loading.order import Order
from octavo.loading.origins import Origin, downloaded_revision
from octavo.model import Model, load_file
from octavo.quantization.recipe import as_recipe
from octavo.storage import model_file, schema
from octavo.support import cache
from octavo.support.extras import importing_extra
from octavo.support.json_text import to_json
from octavo.support.version import __version__


def folder() -> Path:
    return cache.root() / "models"


def listing() -> list[Path]:
    return sorted(folder().glob("*.octavo"))


def load_compiled(origin: Origin, order: Order, threads: int | None) -> Model:
    """The cache's model, which is compiled first if need be."""
    import filelock

    recipe = as_recipe(order.recipe).to_dict()
    task = "cross-encoder" if order.as_cross_encoder else order.task
    asked = _digest(origin.name, order.revision, recipe, task, order.trust_remote_code, __version__, schema.VERSION)
    if model := _find(asked, origin.revision, threads):
        return model
    with contextlib.ExitStack() as stack:
        try:
            (place := folder()).mkdir(mode=0o700, parents=True, exist_ok=True)  # it may hold private models
            stack.enter_context(filelock.FileLock(place / f"{asked}.lock"))
        except OSError as error:
            warnings.warn(
                f"cannot write to {folder()} ({error.strerror}), so {origin.name} is compiled at each start. "
                "Set OCTAVO_CACHE to a folder that can be written.",
                stacklevel=1,
            )
            place = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="octavo-")))
        if model := _find(asked, origin.revision, threads):  # another process has compiled it meanwhile
            return model
        compiled = _compile(origin, order)
        file = place / f"{asked}.{_digest(origin.revision or downloaded_revision(origin.name, order))}.octavo"
        compiled.save(file)
        del compiled  # for the one that maps its weights
        for older in set(place.glob(f"{asked}.*.octavo")) - {file}:
            cache.discard(older)
        return load_file(file, threads)


def _digest(*parts: object) -> str:
    return hashlib.sha256(to_json(parts)).hexdigest()[:32]


def _find(asked: str, revision: str | None, threads: int | None) -> Model | None:
    """The model of a revision, or with None, of whichever was compiled last. A damaged file counts as none."""
    for file in folder().glob(f"{asked}.{'*' if revision is None else _digest(revision)}.octavo"):
        try:
            found = model_file.read(file)
        except OctavoError:
            continue
        return Model(found.contents, threads, found)
    return None


def _compile(origin: Origin, order: Order) -> Model:
    from octavo.compiler.pipeline import compile_and_warn

    with importing_extra(f"{origin.name} is not a compiled file, and compiling it", "torch"):
        from octavo.interop.huggingface.checkpoint import cross_encoder_task
        from octavo.interop.huggingface.repository import Repository

    options: dict[str, Any] = {
        "revision": order.revision,
        "trust_remote_code": order.trust_remote_code,
        "access": order.access,
    }
    task = cross_encoder_task(Repository(origin.name, **options)) if order.as_cross_encoder else order.task
    with order.compiling(origin.name) as on_stage:
        return compile_and_warn(origin.name, recipe=order.recipe, task=task, on_stage=on_stage, **options)

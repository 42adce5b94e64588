"""Opens a model by its file, its folder or its name on the hub. What is not compiled yet is compiled once, and kept."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from octavo.errors import OctavoError, checked_path
from octavo.loading.compiled_cache import load_compiled
from octavo.loading.order import Order
from octavo.loading.origins import Origin, in_folder, on_hub
from octavo.model import Model, load_file
from octavo.quantization.recipe import Recipe, as_recipe
from octavo.tasks.registry import task_class

SUFFIX = ".octavo"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    recipe: str | os.PathLike[str] | Recipe | None = None,
    task: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Opens a .octavo file, a model's folder or a name on the hub. The last two are compiled on first use.

    `threads` defaults to the CPUs that this process may use. The other options are those of `compile`.
    """
    order = Order(None if recipe is None else as_recipe(recipe), task, revision, trust_remote_code)
    return open_model(path, threads, order)[0]


def open_model(source: str | os.PathLike[str], threads: int | None, order: Order) -> tuple[Model, Path | None]:
    """The model, and its file if it came compiled."""
    task_class(order.task)  # an unknown name is an error
    name = checked_path(source)
    origin = _origin_of(name, order)
    if origin.file is not None:
        model = load_file(origin.file, threads)
        if (mismatch := order.mismatch(model)) is None:
            if origin.newer_source:
                warnings.warn(
                    f"{origin.file} is used as it is, but {origin.newer_source} is newer. If the model has changed, "
                    "delete the compiled file, and if not, touch it.",
                    stacklevel=1,
                )
            return model, origin.file
        if not origin.has_source:
            raise OctavoError(f"{name} is compiled already, {mismatch}. Give its source to compile it anew.")
    return load_compiled(origin, order, threads), None


def _origin_of(name: str, order: Order) -> Origin:
    path = Path(os.path.expanduser(name))
    is_on_hub = not path.exists() and not name.endswith(SUFFIX) and _HUB_NAME.fullmatch(name)
    if is_on_hub:
        return on_hub(name, order, _the_compiled_one)
    if order.revision is not None:
        raise OctavoError(f"revision is for a name on the hub, and {name} is a path")
    return in_folder(path, _the_compiled_one) if path.is_dir() else Origin(name, file=path, has_source=False)


def _the_compiled_one(name: str, files: Sequence[str]) -> str | None:
    """The .octavo file at the top of a folder or a repository, if it has one."""
    found = sorted(file for file in files if file.endswith(SUFFIX) and "/" not in file and file[0] != ".")
    if len(found) > 1 and f"model{SUFFIX}" not in found:
        raise OctavoError(f"{name} has several compiled files and no model{SUFFIX}. Give one of: {', '.join(found)}.")
    return f"model{SUFFIX}" if len(found) > 1 else next(iter(found), None)

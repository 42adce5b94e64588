"""Finds what a folder or a name on the hub holds now: a compiled file, or a revision of a source. No PyTorch."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from octavo.errors import OctavoError, first_line
from octavo.loading.order import Order

_SOURCE_FILES = {"config.json", "modules.json", "adapter_config.json"}
_MODEL_SUFFIXES = (".safetensors", ".bin", ".json")
_COPY_SECONDS = 1  # by which the files of a copied folder may differ in age
_HUB_SECONDS = 1.5  # that a start waits to hear of a new revision, before it takes the one that it has

Choose = Callable[[str, Sequence[str]], str | None]


class Origin(NamedTuple):
    name: str  # on the hub, or a whole path
    revision: str | None = None  # names the source's present contents. None if the hub cannot be asked
    file: Path | None = None
    has_source: bool = True
    newer_source: Path | None = None  # a file of the source that was written after the compiled one


def in_folder(folder: Path, choose: Choose) -> Origin:
    """The origin that a folder is.

    Its revision is the size and time of each of its files, but for hidden and compiled ones.
    """
    names = os.listdir(folder)
    file, has_source = choose(str(folder), names), not _SOURCE_FILES.isdisjoint(names)
    if file is None and not has_source:
        raise OctavoError(f"the folder {folder} has no .octavo file, and no config.json of a model to compile")
    files = dict(_source_files(folder)) if has_source else {}
    revision = ascii([(str(path.relative_to(folder)), one.st_size, one.st_mtime_ns) for path, one in files.items()])
    origin = Origin(str(folder.resolve()), revision, has_source=has_source)
    if file is None:
        return origin
    compiled = (folder / file).stat().st_mtime + _COPY_SECONDS if (folder / file).exists() else math.inf
    newer = (path for path, status in files.items() if path.suffix in _MODEL_SUFFIXES and status.st_mtime > compiled)
    return origin._replace(file=folder / file, newer_source=next(newer, None))


def _source_files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))  # since a link may lead back up
        folders[:] = sorted(
            name for name in folders if name[0] != "." and os.path.realpath(Path(parent, name)) not in seen
        )
        for path in (Path(parent, name) for name in sorted(files) if name[0] != "." and not name.endswith(".octavo")):
            with contextlib.suppress(OSError):  # a link to nothing
                yield path, path.stat()


def on_hub(name: str, order: Order, choose: Choose) -> Origin:
    """Asks the hub, and else the library's own cache. Whoever then finds nothing to load says why."""
    import huggingface_hub

    access, options = order.access, {"revision": order.revision, **order.access.options}
    revision, files = None, list[str]()
    with contextlib.suppress(Exception):  # its errors are of many kinds, and differ between its versions
        if not access.local_files_only:
            found = huggingface_hub.model_info(name, revision=order.revision, timeout=_HUB_SECONDS, token=access.token)
            revision, files = found.sha, [file.rfilename for file in found.siblings or ()]
    if revision is None:
        options["local_files_only"] = True
        files = os.listdir(snapshot) if (snapshot := _snapshot(name, order)) else []
    has_source = not _SOURCE_FILES.isdisjoint(files)
    if (file := choose(name, files)) is None:
        return Origin(name, revision)
    try:
        return Origin(name, revision, Path(huggingface_hub.hf_hub_download(name, file, **options)), has_source)
    except Exception as error:
        raise OctavoError(f"cannot fetch {file} of {name}: {first_line(error)}") from error


def downloaded_revision(name: str, order: Order) -> str | None:
    """The commit that the library's cache has for the name."""
    snapshot = _snapshot(name, order)
    return None if snapshot is None else snapshot.name


def _snapshot(name: str, order: Order) -> Path | None:
    import huggingface_hub

    options = {"revision": order.revision, "cache_dir": order.access.cache_dir, "local_files_only": True}
    with contextlib.suppress(Exception):  # it has none
        return Path(huggingface_hub.snapshot_download(name, allow_patterns="*.octavo", **options))
    return None

"""Finds what a folder or a name on the hub holds now: a compiled file, or a revision of a source. No PyTorch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from octavo.errors import OctavoError, first_line
from octavo.loading.order import Order

_SOURCE_FILES = {"config.json", "modules.json", "adapter_config.json"}
_HUB_SECONDS = 1.5  # that a start waits to hear of a new revision, before it takes the one that it has

Choose = Callable[[str, Sequence[str]], str | None]


class Origin(NamedTuple):
    name: str  # on the hub, or a whole path
    revision: str | None = None  # names the source's present contents. None if the hub cannot be asked
    file: Path | None = None
    has_source: bool = True


def in_folder(folder: Path, choose: Choose) -> Origin:
    """A folder's revision is the size and time of each of its files, but for hidden and compiled ones."""
    names = os.listdir(folder)
    file, has_source = choose(str(folder), names), not _SOURCE_FILES.isdisjoint(names)
    if file is None and not has_source:
        raise OctavoError(f"the folder {folder} has no .octavo file, and no config.json of a model to compile")
    stamps = []
    for parent, folders, files in os.walk(folder) if has_source else ():
        folders[:] = sorted(name for name in folders if name[0] != ".")
        for path in (Path(parent, name) for name in sorted(files) if name[0] != "." and not name.endswith(".octavo")):
            with contextlib.suppress(OSError):  # a link to nothing
                stamps.append((str(path), (status := path.stat()).st_size, status.st_mtime_ns))
    return Origin(str(folder.resolve()), ascii(stamps), None if file is None else folder / file, has_source)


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

from __future__ import annotations

import enum
import time
from collections import defaultdict
from typing import Annotated

import typer

from octavo.cli import options
from octavo.cli.terminal import print_json, print_table
from octavo.errors import OctavoError
from octavo.loading import compiled_cache
from octavo.storage.model_file import source_of
from octavo.support import cache


class Action(str, enum.Enum):
    show = "show"
    clear = "clear"


def command(action: Annotated[Action, typer.Argument()] = Action.show, as_json: options.AsJson = False) -> None:
    """Show or clear the cache of shared weights, and of models compiled by name. Running models are not disturbed."""
    if action == Action.clear:
        paths = [*(file.path for file in cache.listing()), *compiled_cache.listing()]
        if kept := [path for path in paths if not cache.discard(path)]:
            raise OctavoError(f"cannot remove {kept[0]}: the folder is read-only, or the file is in use")
    by_model = defaultdict(list)
    for file in reversed(cache.listing()):
        if file.path.suffix != cache.TUNING:
            by_model[file.path.name.partition(".")[0]].append(file)
    models = [
        {
            "source": source_of(cache.folder() / f"{checksum}.octavo"),
            "checksum": checksum,
            "bytes": sum(file.size for file in files),
            "last_used": time.strftime("%Y-%m-%d %H:%M", time.localtime(files[0].used)),
        }
        for checksum, files in by_model.items()
    ]
    total, limit = sum(file.size for files in by_model.values() for file in files), cache.limit_bytes()
    compiled = [
        {"source": source_of(path), "file": str(path), "bytes": path.stat().st_size}
        for path in compiled_cache.listing()
    ]
    if as_json:
        sizes = {"bytes": total, "limit_bytes": limit}
        print_json({"folder": str(cache.folder()), **sizes, "models": models, "compiled": compiled})
        return
    print(f"{cache.folder()} holds {total / 1e6:,.1f} MB, of at most {limit / 1e6:,.0f} MB.")
    if models:
        rows = [
            (
                model["source"] or "?",
                checksum[:12],
                f"{sum(file.size for file in files) / 1e6:,.1f}",
                model["last_used"],
            )
            for model, (checksum, files) in zip(models, by_model.items(), strict=True)
        ]
        print_table(rows, ("model", "checksum", "MB", "last used"), numbers=["MB"])
    if compiled:
        print("Compiled on first use:")
        print_table([(one["source"] or "?", one["file"]) for one in compiled])

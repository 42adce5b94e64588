"""The reference models and data sets, and a cache of what is built from them."""

from __future__ import annotations

import argparse
import json
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import octavo
from benchmarks.catalogue import CATALOGUE

MODELS = {name: model.origin for name, model in CATALOGUE.items() if isinstance(model.origin, str)}
VISION = tuple(name for name in MODELS if CATALOGUE[name].is_vision)


@dataclass(frozen=True)
class Setup:
    data: Path
    cache: Path
    threads: int
    only: list[str]

    def rows(self, name: str) -> list[dict[str, Any]]:
        path = self.data / f"{name}.jsonl"
        if not path.is_file():
            raise SystemExit(f"{path} is missing. docs/performance.md lists the files that the data folder needs.")
        return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]

    def images(self) -> list[dict[str, Any]]:
        """Rows whose `image` is a whole path."""
        return [{**row, "image": str(self.data / "images" / row["image"])} for row in self.rows("images")]

    def calibration_images(self) -> list[str]:
        """For Octavo and its peers alike. Timing and scoring take even rows, and these are odd."""
        return [row["image"] for row in self.images()[1::16]]

    def wants(self, name: str) -> bool:
        return not self.only or name in self.only

    def location(self, name: str) -> str:
        """A name on the hub, or a folder of seeded weights, which is filled on first use."""
        origin, folder = CATALOGUE[name].origin, self.cache / "seeded" / name
        if isinstance(origin, str):
            return origin
        if not (folder / "model.safetensors").exists():
            origin(folder, self.calibration_images())
        return str(folder)

    def octavo_file(self, name: str, recipe: str = "int8", calibration: list[Any] | None = None) -> Path:
        """Compiled again whenever Octavo's compiler is newer than the file."""
        path = self.cache / f"{name}-{recipe}{'-calibrated' if calibration else ''}.octavo"
        package = Path(octavo.__file__).parent
        sources = [
            file
            for part in ("compiler", "data", "formats", "graph", "interop", "quantization", "storage")
            for file in (package / part).rglob("*.py")
        ]
        if not path.exists() or path.stat().st_mtime < max(file.stat().st_mtime for file in sources):
            task, rounding = CATALOGUE[name].task, CATALOGUE[name].rounding
            whole = octavo.Recipe(recipe, [{"family": "linear", "rounding": rounding}] if rounding else [])
            octavo.compile(self.location(name), recipe=whole, calibration=calibration, task=task).save(path)
        return path

    def usual_octavo_file(self, name: str, recipe: str = "int8") -> Path:
        """Calibrated if the model takes images, and otherwise given no data."""
        calibrated = CATALOGUE[name].is_vision and recipe != "float"
        return self.octavo_file(name, recipe, self.calibration_images() if calibrated else None)

    def octavo(self, name: str, recipe: str = "int8", threads: int | None = None) -> octavo.Model:
        return octavo.load(self.usual_octavo_file(name, recipe), threads or self.threads)

    def record(self, name: str, results: Any) -> None:
        (self.cache / f"{name}.json").write_text(json.dumps(results, indent=1))


def setup_from_arguments(description: str | None) -> Setup:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of JSON Lines data sets")
    parser.add_argument("only", nargs="*", help="the parts to run; the default is all")
    parser.add_argument("--cache", type=Path, default=Path("build/bench"), help="for built models and results")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    for name in ("NNCF_CI", "CI"):  # these turn NNCF's and OpenVINO's usage reporting off
        os.environ.setdefault(name, "true")
    return Setup(arguments.data, arguments.cache, arguments.threads, arguments.only)


def spread(rows: list[Any], count: int) -> list[Any]:
    """An even sample, since data sets are often sorted by subject."""
    return rows[:: max(1, len(rows) // count)][:count]


def cpu_description() -> str:
    info = Path("/proc/cpuinfo")
    lines = [line.partition(":") for line in info.read_text().splitlines()] if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in lines}
    name = fields.get("model name", platform.machine())
    return f"{name} (family {fields.get('cpu family')}, model {fields.get('model')})"


def print_markdown(headers: list[str], rows: list[list[str]]) -> None:
    for cells in (headers, ["---"] * len(headers), *rows):
        print("|", " | ".join(cells), "|")
    print(flush=True)

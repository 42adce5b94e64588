"""The manual's search application as it is written, and with sentence-transformers in its import."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from benchmarks.models import MODELS, Setup, print_markdown, spread

_PAGE = Path(__file__).parents[2] / "docs/search.md"
_OURS, _THEIRS = "octavo.integrations.sentence_transformers", "sentence_transformers"
_PARAGRAPHS, _QUESTIONS = 500, 300
_STARTS = 5


def _timed(program: str, folder: Path, threads: int) -> tuple[float, dict[str, str]]:
    """The seconds of a whole process, and the points that it prints."""
    began, settings = time.monotonic(), os.environ | {"OMP_NUM_THREADS": str(threads)}
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, env=settings, stdout=subprocess.PIPE, check=True)
    return time.monotonic() - began, dict(re.findall(r"(.+): ([\d.]+)", done.stdout.decode()))


def race_application(setup: Setup) -> None:
    (program,) = (code for code in re.findall(r"```python\n(.*?)```", _PAGE.read_text(), re.DOTALL) if "squad" in code)
    rows = setup.rows("squad")
    paragraphs = spread(list({row["context"]: row for row in rows}.values()), _PARAGRAPHS)
    asked = {id(row) for row in spread(paragraphs[::-1], _QUESTIONS)}
    (folder := setup.cache / "search").mkdir(exist_ok=True)
    lines = (json.dumps(row if id(row) in asked else {"context": row["context"]}) + "\n" for row in paragraphs)
    (folder / "squad.jsonl").write_text("".join(lines))

    _timed(program.partition("\nrows = ")[0], folder, setup.threads)  # so that the models are compiled
    ours, theirs = (_timed(code, folder, setup.threads) for code in (program, program.replace(_OURS, _THEIRS)))
    table = [
        [name, *points.values(), f"{seconds:.1f}", f"{theirs[0] / seconds:.1f}x"]
        for name, (seconds, points) in (("sentence-transformers", theirs), ("Octavo", ours))
    ]
    print_markdown(["", *ours[1], "seconds", "speed"], table)


def _start_seconds(settings: dict[str, str]) -> float:
    """From starting the server by a model's name to its first answer."""
    began, command = (
        time.monotonic(),
        [sys.executable, "-m", "octavo", "serve", MODELS["minilm"], "--port", "0", "--no-log"],
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | settings) as process:
        try:
            address = next(line for line in process.stderr or () if " at http://" in line).split()[-1]
            request = urllib.request.Request(
                f"{address}/embed", b'{"inputs": "A text."}', {"Content-Type": "application/json"}
            )
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
            return time.monotonic() - began
        finally:
            process.terminate()


def time_starts(setup: Setup) -> None:
    cache = {"OCTAVO_CACHE": str((setup.cache / "search" / "cache").resolve())}
    subprocess.run(
        [sys.executable, "-m", "octavo", "cache", "clear"], env=os.environ | cache, capture_output=True, check=True
    )
    table = [["first, with the model downloaded", f"{_start_seconds(cache):.1f}"]]
    for label, settings in (("later", cache), ("later, offline", cache | {"HF_HUB_OFFLINE": "1"})):
        table.append([f"{label}, slowest of {_STARTS}", f"{max(_start_seconds(settings) for _ in range(_STARTS)):.1f}"])
    print_markdown(["start", "seconds to the first answer"], table)

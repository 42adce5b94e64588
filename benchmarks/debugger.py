"""The time and memory of `compare`, what `tune` reaches, and the manual's picture. Parts: compare, tune, example."""

from __future__ import annotations

import functools
import shutil
import time

import octavo
from benchmarks.accuracy import signal_to_noise
from benchmarks.models import MODELS, Setup, print_markdown, setup_from_arguments, spread
from benchmarks.peers import build_peer, onnx_runtime
from benchmarks.peers.source import Source
from benchmarks.resources import in_new_process
from octavo.runtime.signature import made_up_inputs
from octavo.support.timing import time_in_turns

_COMPARE = """
import itertools
start, texts = time.time(), [json.loads(line)["text"] for line in open(sys.argv[3])]
texts = itertools.islice(texts, int(sys.argv[4]))
octavo.compare(sys.argv[1], sys.argv[2], texts, threads=int(sys.argv[5]), advice=False)
print(json.dumps([time.time() - start, megabytes("VmHWM")]))
"""
_LEAST_DECIBELS, _EXAMPLE_ROWS = 35, 128


def _compare(setup: Setup) -> list[list[str]]:
    arguments = MODELS["sst2"], setup.octavo_file("sst2"), setup.data / "sst2-train.jsonl"
    found = {count: in_new_process(_COMPARE, *arguments, count, setup.threads) for count in (128, 1280)}
    return [
        [f"`compare`, DistilBERT on {count:,} sentences", f"{cost[0]:.0f} s, {cost[1]:.0f} MB"]
        for count, cost in found.items()
    ]


def _tune(setup: Setup) -> list[list[str]]:
    start = time.time()
    tuned = octavo.tune(MODELS["mpnet"], data=setup.rows("stsb-dev"), min_sqnr=_LEAST_DECIBELS, threads=setup.threads)
    taken, exact, rows = time.time() - start, setup.octavo("mpnet", "float"), spread(setup.rows("stsb"), 500)
    table = [[f"`tune`, all-mpnet-base-v2 to {_LEAST_DECIBELS} dB on STS-B's dev set", f"{taken:.0f} s"]]
    for label, model in (("`int8`", setup.octavo("mpnet")), ("Tuned", tuned)):
        leads = []
        for tokens in (16, 128):
            inputs = made_up_inputs(exact.graph, {"batch": 1, "tokens": tokens})
            seconds = time_in_turns({timed: functools.partial(timed.run, inputs) for timed in (exact, model)})
            leads.append(f"{seconds[exact] / seconds[model]:.1f}x")
        figures = f"{signal_to_noise(exact, model, rows):.1f} dB; {', '.join(leads)}"
        table.append([f"{label}: on its test set; over `float` at 1x16 and 1x128", figures])
    return table


def _example(setup: Setup) -> list[list[str]]:
    from playwright.sync_api import sync_playwright

    build_peer(onnx_runtime.STATIC, source := Source("squad", setup))
    rows, page_file = spread(setup.rows("squad"), _EXAMPLE_ROWS), (setup.cache / "report.html").resolve()
    report = octavo.compare(MODELS["squad"], source.folder / "static.onnx", rows)
    report.save(page_file)
    print(report, end="\n\n")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 1030})
        page.goto(page_file.as_uri())
        page.screenshot(path=setup.cache / "report.png")
    return []


def main() -> None:
    setup, parts = setup_from_arguments(__doc__), {"compare": _compare, "tune": _tune, "example": _example}
    print_markdown(
        ["measure", "result"], [row for name, part in parts.items() if setup.wants(name) for row in part(setup)]
    )


if __name__ == "__main__":
    main()

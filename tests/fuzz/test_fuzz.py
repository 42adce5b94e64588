import contextlib
import random
import re
import sys

import pytest
from building import ROOT, run

import octavo
from fuzz.targets import TARGETS

CASES = {
    "graphs": 80,
    "model_files": 120,
    "version_2_files": 20,
    "cache_files": 12,
    "recipes": 40,
    "format_names": 300,
    "kv_pages": 20,
    "kv_schedules": 20,
    "neural_engine_folders": 30,
    "onnx_files": 60,
}
NEVER_REFUSED = ("kv_pages", "kv_schedules")  # which damage nothing
# These run in the tests' own process, since importing transformers again would take longer than their cases.
WITH_TRANSFORMERS = {"chat_templates": 60, "quantized_layers": 100, "quantized_checkpoints": 4}


@pytest.mark.parametrize("target", [name for name in TARGETS if name not in WITH_TRANSFORMERS])
def test_a_short_run_finds_nothing_and_gets_past_the_first_checks(target):
    printed = run(sys.executable, "-m", "fuzz", target, "--cases", CASES[target], cwd=ROOT / "tests")
    results, refusals = map(int, re.search(r"(\d+) results, (\d+) refusals, 0 findings", printed).groups())
    assert refusals == 0 if target in NEVER_REFUSED else min(results, refusals) >= max(1, CASES[target] // 20)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("target", "cases"), WITH_TRANSFORMERS.items())
def test_a_short_run_beside_transformers_finds_nothing_and_gets_past_the_first_checks(target, cases, tmp_path_factory):
    results = 0
    for seed in range(cases):
        with contextlib.suppress(octavo.OctavoError):
            TARGETS[target](random.Random(f"{target} {seed}"), tmp_path_factory.mktemp(target))
            results += 1
    assert min(results, cases - results) > cases // 20

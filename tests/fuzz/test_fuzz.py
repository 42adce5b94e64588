import re
import sys

import pytest
from building import ROOT, run

CASES = {
    "graphs": 80,
    "model_files": 120,
    "recipes": 40,
    "format_names": 300,
    "neural_engine_folders": 30,
    "onnx_files": 60,
}


@pytest.mark.parametrize("target", CASES)
def test_a_short_run_finds_nothing_and_gets_past_the_first_checks(target):
    printed = run(sys.executable, "-m", "fuzz", target, "--cases", CASES[target], cwd=ROOT / "tests")
    results, refusals = map(int, re.search(r"(\d+) results, (\d+) refusals, 0 findings", printed).groups())
    assert min(results, refusals) >= CASES[target] // 20

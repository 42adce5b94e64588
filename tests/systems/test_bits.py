import pickle

import pytest
from releases import fixtures

import octavo
from octavo.runtime.cpu import usable_isas


@pytest.mark.parametrize("kernels", usable_isas())
def test_every_released_file_gives_its_recorded_bits(kernels, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", kernels)
    monkeypatch.chdir(fixtures.V1)
    for name, check in fixtures.CHECKS.items():
        check(octavo.load(fixtures.path_of(name)), name)


def test_a_pickle_from_linux_opens():
    fixtures.assert_recorded_predictions(
        pickle.loads((fixtures.V1 / "pickles/model_masked.pickle").read_bytes()), "masked"
    )

"""Every instruction set, on every machine, must give these very bits.

They change only when a kernel's arithmetic is changed on purpose, which changes users' results too.
"""

import numpy as np
import pytest
import torch
from graphs import encoder_hash, native, with_inputs

HASHES = {
    "float": "511859649dc0d2f1361d361f328b3076",
    "int8": "8d79fb0dc431ffab14c51ce3510f2861",
    "int8-static": "417d87eddd03636e7c88d14962261bf8",
    "int4": "60c5e46ef7b0126ee518eeb59fca8d22",
}


@pytest.mark.parametrize("recipe", HASHES)
@pytest.mark.parametrize("threads", [1, 3])
def test_outputs_have_the_committed_hashes(isa, recipe, threads):
    assert encoder_hash(recipe, isa, threads) == HASHES[recipe]


def test_another_library_flushing_subnormals_changes_nothing(isa):
    x = np.full(8, 1e-30, np.float32)
    builder = with_inputs(x=x)
    result = builder.apply("mul", "x", 1e-10)
    torch.set_flush_denormal(True)
    try:
        found = native(builder, result, {"x": x}, isa, threads=1)
    finally:
        torch.set_flush_denormal(False)
    assert (found == x * np.float32(1e-10)).all() and found.all()

"""Every instruction set, on every machine, must give these very bits.

They change only when a kernel's arithmetic is changed on purpose, which changes users' results too.
"""

import numpy as np
import pytest
import torch
from graphs import encoder_hash, native, with_inputs

HASHES = {
    "float": "4b44bf7bd633b9a9a66ec68ecd4b4798",
    "int8": "3f7b4232546f4606407801b0ce9adaf2",
    "int8-static": "0c024c50e9f2189bdc78881cd12edbfb",
    "int4": "a0769f251fd902198b8d56b9e3efdce9",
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

"""Damaged checkpoints that once gave other weights without a word, or an error of another library's."""

import random

import numpy as np
import pytest
import safetensors.numpy

import octavo
from fuzz.checkpoint_layouts import any_parts, meaning
from octavo.interop.huggingface.quantized import QuantizedCheckpoint

SHAPE = 8, 96
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq", "desc_act": True}


def compressed(**changes):
    weights = {"num_bits": 8, "symmetric": False, "strategy": "group", "group_size": 32, **changes}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}


def weights_of(path, settings, parts, kept_bytes=None):
    tensors = {f"layer.{name}": np.ascontiguousarray(array) for name, array in parts.items() if array is not None}
    path.write_bytes(safetensors.numpy.save(tensors)[:kept_bytes])
    return QuantizedCheckpoint("damaged", {"quantization_config": settings}, [path]).layers["layer.weight"].values()


@pytest.mark.parametrize(
    ("written", "stated", "changes", "message"),
    [
        (GPTQ, GPTQ, {"g_idx": lambda _: None}, "lacks the tensor layer.g_idx"),
        (GPTQ, GPTQ, {"scales": np.uint8}, "not floats"),
        (AWQ, AWQ | {"group_size": 128}, {}, "does not make 2 groups of 96"),
        (compressed(), compressed(), {"weight_zero_point": lambda _: None}, "lacks the tensor layer.weight_zero_point"),
        (compressed(), compressed(actorder="group"), {}, "lacks the tensor layer.weight_g_idx"),
        (compressed(), compressed(), {"weight_scale": np.transpose}, r"are \[3, 8\]"),
        (compressed(), compressed(), {"weight_scale": np.int64}, "not floats"),
        (compressed(), compressed(num_bits=7), {}, "do not fit 7 bits"),
    ],
)
def test_a_layer_that_does_not_fit_its_config_is_refused(tmp_path, written, stated, changes, message):
    parts = any_parts(random.Random(0), written, *SHAPE)
    assert np.array_equal(weights_of(tmp_path / "sound", written, parts), meaning(written, parts, *SHAPE))
    with pytest.raises(octavo.OctavoError, match=message):
        weights_of(
            tmp_path / "damaged", stated, parts | {name: change(parts[name]) for name, change in changes.items()}
        )


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    with pytest.raises(octavo.OctavoError, match="cannot read the awq checkpoint"):
        weights_of(tmp_path / "cut", AWQ, any_parts(random.Random(0), AWQ, *SHAPE), kept_bytes=-1)

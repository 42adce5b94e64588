"""A sample of every kind of number format, and awkward values to cast."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

import octavo

GRIDS = [
    *("SAME", "int8", "uint8", "int4", "int3", "uint12", "float16", "bfloat16"),
    *("float8_e4m3", "float8_e5m2", "float6_e2m3", "float6_e3m2", "float4_e2m1"),
    *("INT8", "XP[8,+4](C_N)", "XP[6,-1](CSU)", "XP[8,+2](C_D)", "XP[4,0](__N)", "XP[8,+1](CSS)"),
    *("FLOAT32", "FLOAT16", "BFLOAT16", "AFLOAT8", "BFLOAT8", "BFP32_1"),
    *("FP[1|3|0,3](_N)", "FP[1|4|3,12](FN)", "FP[1|4|3,7](_S)"),
]
BY_POWERS_OF_TWO = [
    *("mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxint8", "mxfp4:group8"),
    *("BFP16_16", "BFP12_16", "BFP[5|8]{7}(SD)", "BFP[25|8]{16}(SN)", "MXINT4{8}", "MXFP4[E2M1]{8}", "MXFP8[E5M2]{32}"),
]
FITTED = [
    *("int8:channel", "int8:tensor", "uint8:token", "int8:token:asymmetric", "uint8:token:symmetric", "int2:group8"),
    *("int4:group32:bfloat16", "uint4:group16:float16", "int8:channel:static", "int6:tensor:asymmetric:static"),
    *("float8_e4m3:token", "float4_e2m1:group16:float8_e4m3", "XP[8,0](C_N):channel:asymmetric", "SBFP12_16"),
    *("nf4", "nf4:group8:bfloat16", "nvfp4", "float8_e4m3:block128x128", "uint4:block2x8"),
]
# Each moves some values that it gave itself, by its definition.
RESTLESS = ["BFP12A_16", "BFP[5|8]{7}(SU)"]
ALL = [*GRIDS, *BY_POWERS_OF_TWO, *FITTED, *RESTLESS]


def draw_rows(seed):
    """Of any spread of sizes, with zeros, and with quarters, which make ties."""
    random = np.random.default_rng(seed)
    rows = random.uniform(-1, 1, (2, 37)) * 2.0 ** random.integers(
        *np.sort(random.integers(-30, 14, 2)), (2, 37), endpoint=True
    )
    quarters = random.integers(-1, 2, rows.shape) * random.integers(0, 2 ** random.integers(1, 11), rows.shape) / 4
    return np.where(random.random(rows.shape) < random.random(), rows, quarters).astype(np.float32)


ROWS = st.integers(0, 2**32).map(draw_rows)
quickly = settings(max_examples=settings().max_examples // 2)


def each(names):
    return pytest.mark.parametrize("format", [octavo.Format.parse(name) for name in names], ids=names)

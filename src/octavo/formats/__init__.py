"""Number formats: small values that parse, print and cast. docs/reference/formats.md lists them."""

from octavo.formats import names as names  # registers the reader of names with `parse_format`
from octavo.formats.codes import Codes
from octavo.formats.format import SAME, Floats, Format, Grid, Scaling, cast, parse_format
from octavo.formats.scaled import NVFP4, NvFloat4, Scaled
from octavo.formats.standard import BFLOAT16, FLOAT16, Integer

INT8_CHANNEL = Scaled(Integer(8), "channel")
INT8_TOKEN = Scaled(Integer(8), "token")
UINT8_TOKEN = Scaled(Integer(8, signed=False), "token", symmetric=False)

UINT8_SAMPLE = Scaled(Integer(8, signed=False), "sample", symmetric=False)
INT8_GROUPS = Scaled(Integer(8), 32)
INT8_STATIC = Scaled(Integer(8), "tensor", static=True)
UINT8_STATIC = Scaled(Integer(8, signed=False), "tensor", symmetric=False, static=True)

UINT8_TENSOR = Scaled(Integer(8, signed=False), "tensor", symmetric=False)
UINT7_TENSOR = Scaled(Integer(7, signed=False), "tensor", symmetric=False)  # as in PyTorch's dynamic layers

__all__ = [
    "BFLOAT16",
    "FLOAT16",
    "INT8_CHANNEL",
    "INT8_GROUPS",
    "INT8_STATIC",
    "INT8_TOKEN",
    "NVFP4",
    "SAME",
    "UINT7_TENSOR",
    "UINT8_SAMPLE",
    "UINT8_STATIC",
    "UINT8_TENSOR",
    "UINT8_TOKEN",
    "Codes",
    "Floats",
    "Format",
    "Grid",
    "Integer",
    "NvFloat4",
    "Scaled",
    "Scaling",
    "cast",
    "parse_format",
]

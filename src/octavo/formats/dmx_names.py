"""Reads dmx-compressor's shorthands and aliases. Unlike dmx, it refuses whatever it would have to guess at."""

from __future__ import annotations

import re
from collections.abc import Callable

from octavo.errors import OctavoError
from octavo.formats.blocks import BlockFloat, DmxMicroscaled, ScaledBlockFloat
from octavo.formats.dmx_grids import DmxFloat, FixedPoint, LoneBlockFloat
from octavo.formats.format import LONGEST_BLOCK, Format, within

_SBFP12 = "SBFP<XP[4,0](CSN)><FP[0|4|4,{}](FN)>{{16}}"
_MX_FLOATS = ((8, "E4M3"), (8, "E5M2"), (6, "E2M3"), (6, "E3M2"), (4, "E2M1"))
ALIASES = {
    "FLOAT32": "FP[1|8|23,127](_N)",
    "FLOAT16": "FP[1|5|10,15](FN)",
    "BFLOAT16": "FP[1|8|7,127](FN)",
    "AFLOAT8": "FP[1|4|3,7](_N)",
    "BFLOAT8": "FP[1|5|2,15](_N)",
    "INT8": "XP[8,0](CSN)",
    "INT4": "XP[4,0](CSN)",
    "BFP32_1": "BFP[24|8]{1}(SN)",
    **{f"BFP24_{k}": f"BFP[16|8]{{{k}}}(SN)" for k in (16, 32, 64)},
    **{
        f"BFP{n}{mark}_{k}": f"BFP[{n - 8}|8]{{{k}}}({symmetry}N)"
        for n in (12, 14, 16)
        for k in (16, 32, 64, 128)
        for mark, symmetry in (("", "S"), ("A", "_"))
    },
    "SBFP12_16": _SBFP12.format(7),
    **{f"SBFP12_16_{bias}": _SBFP12.format(bias) for bias in range(4, 19)},
    **{f"MXFP{n}_{split}K{k}": f"MXFP{n}[{split}]{{{k}}}" for n, split in _MX_FLOATS for k in (32, 64, 128)},
    **{f"MXINT{p}_K{k}": f"MXINT{p}{{{k}}}" for p in (8, 6, 4) for k in (32, 64, 128)},
}


def _block(text: str) -> int:
    return within("the block's length", text, 1, LONGEST_BLOCK)


def _float_rounding(letter: str) -> str:
    if letter not in "NS":
        raise OctavoError(f"a float rounds to nearest (N) or stochastically (S), not by {letter}")
    return letter


def _fixed_point(width: str, fraction: str, clamp: str, symmetry: str, rounding: str) -> FixedPoint:
    sizes = within("the bits", width, 1, 24), within("the fraction bits", fraction, -100, 100)
    return FixedPoint(*sizes, clamp == "C", symmetry == "S", rounding)


def _float(sign: str, exponent: str, mantissa: str, bias: str, flush: str, rounding: str) -> DmxFloat:
    width = within("the exponent bits", exponent, 1, 8)
    return DmxFloat(
        sign == "1",
        width,
        within("the mantissa bits", mantissa, 0, 23),
        within("the bias", bias, 127 if width == 8 else 2**width - 128, 127),
        flush == "F",
        _float_rounding(rounding),
    )


def _block_float(width: str, length: str, symmetry: str, rounding: str, mxint: bool = False) -> Format:
    bits = within("the bits", width, 2, 25)
    if _block(length) == 1:
        return LoneBlockFloat(True, 8, bits - 2, 127, False, _float_rounding(rounding), symmetry == "S")
    return BlockFloat(int(length), bits, symmetry == "S", rounding, mxint)


def _scaled_block_float(*fields: str) -> Format:
    elements, scales = _fixed_point(*fields[:5]), _float(*fields[5:11])
    if elements.fraction or not elements.symmetric or elements.width < 2:
        raise OctavoError("its elements must be symmetric whole numbers of 2 bits or more, such as XP[4,0](CSN)")
    return ScaledBlockFloat(_block(fields[11]), elements, scales)


def _microscaled(total: str, exponent: str, mantissa: str, length: str) -> Format:
    sizes = within("the exponent bits", exponent, 1, 7), within("the mantissa bits", mantissa, 0, 23)
    within("the bits", total, 1 + sum(sizes), 1 + sum(sizes))
    return DmxMicroscaled(_block(length), *sizes)


_XP = r"XP\[(#),([+-]?#)\]\(([C_])([S_])([NUDS])\)"
_FP = r"FP\[([01])\|(#)\|(#),([+-]?#)\]\(([F_])([NUDS])\)"
# By prefix: the pattern, in which # is a number; what reads its groups; and an example for errors.
_SHORTHANDS: dict[str, tuple[str, Callable[..., Format], str]] = {
    "XP[": (_XP, _fixed_point, "XP[8,0](CSN)"),
    "FP[": (_FP, _float, "FP[1|4|3,7](_N)"),
    "BFP[": (r"BFP\[(#)\|8\]\{(#)\}\(([S_])([NUDS])\)", _block_float, "BFP[8|8]{64}(SN)"),
    "SBFP<": (rf"SBFP<{_XP}><{_FP}>\{{(#)\}}", _scaled_block_float, ALIASES["SBFP12_16"]),
    "MXFP": (r"MXFP(#)\[E(#)M(#)\]\{(#)\}", _microscaled, "MXFP8[E4M3]{32}"),
    "MXINT": (r"MXINT(#)\{(#)\}", lambda width, length: _block_float(width, length, "S", "N", True), "MXINT8{32}"),
}


def parse_dmx(text: str) -> Format | None:
    """The format that one of dmx's names stands for, or None if the text does not look like one."""
    text = ALIASES.get(text, text)
    for prefix, (pattern, read, example) in _SHORTHANDS.items():
        if text.startswith(prefix) and re.search(r"[\[{]", text):
            if found := re.fullmatch(pattern.replace("#", "[0-9]{1,9}"), text.replace(" ", "")):
                return read(*found.groups())
            raise OctavoError(f"it is malformed. Did you mean something like {example!r}?")
    return None

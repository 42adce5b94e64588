"""Reads a format's name: a grid, and after colons how it is scaled, as in `int4:group32:bfloat16`."""

from __future__ import annotations

import functools
import re

from octavo.errors import OctavoError, blaming, did_you_mean, unknown
from octavo.formats.format import LONGEST_BLOCK, SAME, Format, Grid, parse_format, within
from octavo.formats.scaled import NVFP4, Scaled, is_symmetric_by_default
from octavo.formats.standard import BFLOAT16, E4M3, FLOAT16, MOST_INTEGER_BITS, NF4, OCP_FLOATS, Integer

_SCALE_GRIDS: dict[str, Grid] = {"float32": SAME, **{str(grid): grid for grid in (FLOAT16, BFLOAT16, E4M3)}}
# None of these can be taken for one of dmx's, so they are read in any case.
_ANY_CASE: dict[str, Format] = {
    name: grid
    for grid in OCP_FLOATS
    for name in (grid.name, grid.dtype_name, grid.name.replace("float", "fp"), grid.name[-4:])
} | {"nf4": NF4, "nvfp4": NVFP4}
_PLAIN = {"SAME": SAME, **_SCALE_GRIDS}
_OPTIONS = {
    **{per: ("per", per) for per in ("tensor", "channel", "token", "sample")},
    **{"symmetric": ("symmetric", True), "asymmetric": ("symmetric", False)},
    **{"static": ("static", True), "dynamic": ("static", False)},
    **{name: ("scales", grid) for name, grid in _SCALE_GRIDS.items()},
}


@parse_format.register(str)
@functools.lru_cache(256)
def _parse(text: str) -> Format:
    name, *options = (part.strip() for part in text.split(":"))
    with blaming(f"cannot read the number format {text[:200]!r}"):
        base = _base(name)
        return _with_options(base, options) if options or base == NF4 else base


def _base(name: str) -> Format:
    if found := re.fullmatch(r"(u?)int([0-9]{1,9})", name):
        return Integer(within("the bits", found[2], 2, MOST_INTEGER_BITS), not found[1])
    if standard := _PLAIN.get(name) or _ANY_CASE.get(name.lower()):
        return standard
    # Imported late, so that an integer model loads without them.
    from octavo.formats.blocks import MX_FORMATS
    from octavo.formats.dmx_names import ALIASES, parse_dmx

    known = MX_FORMATS.get(name.lower()) or parse_dmx(name)
    if known is None:
        names = ["int8", "uint8", "int4", "uint4", *_PLAIN, *_ANY_CASE, *MX_FORMATS, *ALIASES]
        hint = did_you_mean({"fp16": "float16", "fp8": "float8_e4m3"}.get(name.lower(), name), names)
        raise OctavoError(f"there is no such format.{hint} Some are: int8, int4:group32, float8_e4m3, mxfp4, BFP16_64.")
    return known


def _with_options(base: Format, options: list[str]) -> Format:
    fields: dict[str, object] = {}
    for option in options:
        if found := re.fullmatch(r"group([0-9]{1,9})", option):
            field, value = "per", within("the group's length", found[1], 1, LONGEST_BLOCK)
        elif found := re.fullmatch(r"block(?:([0-9]{1,9})x)?([0-9]{1,9})", option):
            fields["rows"] = within("the block's rows", found[1] or found[2], 1, LONGEST_BLOCK)
            field, value = "per", within("the block's columns", found[2], 1, LONGEST_BLOCK)
        elif option in _OPTIONS:
            field, value = _OPTIONS[option]  # type: ignore[assignment]
        else:
            raise unknown("option", option, ["group32", "block128x128", *_OPTIONS])
        if field in fields:
            raise OctavoError(f"{option!r} goes against an earlier option")
        fields[field] = value

    if list(fields) == ["per"] and isinstance(fields["per"], int) and (regrouped := base.regrouped(fields["per"])):
        return regrouped
    if not isinstance(base, Grid) or base == SAME or base.highest <= 0:
        raise OctavoError(f"{base} takes no such options")
    if base.usual_group:
        fields.setdefault("per", base.usual_group)
    if "per" not in fields and not fields.get("static"):
        raise OctavoError(f"say what shares a scale, as in {':'.join([str(base), 'channel', *options])!r}")
    scaled = Scaled(base, **{"per": "tensor", "symmetric": is_symmetric_by_default(base), **fields})  # type: ignore[arg-type]
    if getattr(base, "rounding", "N") != "N":
        raise OctavoError("only a format that rounds to nearest can have scales fitted to it")
    if not scaled.symmetric and not base.is_uniform:
        raise OctavoError("only integers and fixed point can be asymmetric")
    if scaled.static and scaled.rows > 1:
        raise OctavoError("blocks of several rows are for weights, which need no static scale")
    if scaled.static and scaled.per in ("token", "sample"):
        raise OctavoError(f"a {scaled.per}'s scale cannot be static. Did you mean '{base}:tensor:static'?")
    return scaled

"""Which cast slots a node has, and what a cast does to a value."""

from __future__ import annotations

import numpy as np

from octavo.formats import Codes, Floats, Format, Grid, Integer, NvFloat4, Scaling
from octavo.formats.scaled import SMALLEST_SCALE
from octavo.graph.hadamard import rotate
from octavo.graph.ir import Array, Cast, Node, Stored, op_of
from octavo.graph.ops.elementwise import FUNCTIONS

OUTPUT = "output"
PARAMETER_SLOTS = ("weight", "bias")
_SECOND_OPERAND = {"add": "residual", "mul": "multiplier"}


def family_of(node: Node) -> str:
    return FUNCTIONS[node.kind].family if node.op == "elementwise" else op_of(node).family


def slots_of(node: Node) -> dict[str, int | None]:
    """Each slot, with the index of the operand that it casts. The output and the slots inside have none."""
    op = op_of(node)
    if node.op == "elementwise":
        if second := _SECOND_OPERAND.get(family_of(node)):
            return {"input": 0, second: 1, OUTPUT: None}
        return {"input": 0, OUTPUT: None} if len(node.inputs) == 1 else {OUTPUT: None}
    names = op.operand_names(len(node.inputs))
    return {slot: names.index(slot) if slot in names else None for slot in op.slots}


def slot_at(node: Node, index: int) -> str | None:
    """The slot that casts an operand, if it has one."""
    return next((slot for slot, place in slots_of(node).items() if place == index), None)


def value_in(node: Node, slot: str) -> str | None:
    """The value that a slot casts. None for an absent operand, or for a slot inside the operator."""
    index = slots_of(node)[slot]
    return node.name if slot == OUTPUT else None if index is None else node.inputs[index]


def block_axis(node: Node, slot: str) -> int:
    """The axis along which a cast's blocks run, which is the one that a product sums over."""
    return -2 if slot and slot == op_of(node).column_slot else -1


def _floats(constant: Array | Codes, grid: Grid | None) -> Floats:
    return grid.from_bits(constant.unpack()) if grid is not None and isinstance(constant, Codes) else constant  # type: ignore[return-value]


def bound_format(cast: Cast, stored: Stored) -> Format:
    """The cast's format, with its second scale if that is stored."""
    if cast.second_scale and isinstance(cast.format, NvFloat4):
        return cast.format.with_second_scale(np.asarray(stored[cast.second_scale]).item())
    return cast.format


def stored_scaling(cast: Cast, stored: Stored, codes: Array | Codes | None = None) -> Scaling | None:
    """The scales and zero points as floats. Those of tiles are repeated for each row of their `codes`."""
    if cast.scale is None:
        return None
    zero_point = None if cast.zero_point is None else _floats(stored[cast.zero_point], cast.format.grid)
    scaling = Scaling(_floats(stored[cast.scale], bound_format(cast, stored).scale_grid), zero_point)
    if cast.format.tile_rows == 1:
        return scaling
    assert codes is not None
    tiles = np.arange(codes.shape[0]) // cast.format.tile_rows
    return scaling.map(lambda part: part[tiles])


def byte_scaling(cast: Cast, stored: Stored) -> tuple[float, int] | None:
    """The scale and zero point of a static cast to 8 bits, as uint8 codes. None for any other cast."""
    grid = cast.format.grid
    scaling = stored_scaling(cast, stored) if cast.format.whole_tensor else None
    if scaling is None or not isinstance(grid, Integer) or grid.bits != 8:
        return None
    scale = scaling.scale.item()
    zero_point = (0 if scaling.zero_point is None else scaling.zero_point.item()) - grid.lowest
    return (scale, int(zero_point)) if SMALLEST_SCALE <= scale < np.inf and zero_point in range(256) else None


def apply_cast(x: Array | Codes, cast: Cast, stored: Stored, axis: int = -1) -> Array:
    """Rounds values through the cast's format, or dequantizes a constant's codes."""
    scaling = stored_scaling(cast, stored, x)
    if isinstance(x, Codes):
        return cast.format.dequantize(_floats(x, cast.format.grid), scaling)
    if cast.offset is not None and cast.multiplier is not None:
        x = (x - stored[cast.offset]) * stored[cast.multiplier]
        x = rotate(x) if cast.rotated else x
    return np.moveaxis(bound_format(cast, stored).round_trip(np.moveaxis(x, axis, -1), scaling), -1, axis)

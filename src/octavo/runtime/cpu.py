"""The instruction sets that this CPU has."""

from __future__ import annotations

import os

from octavo import _core
from octavo.errors import OctavoError, unknown

_AMX = "amx"  # has never run on real hardware, so only OCTAVO_ISA chooses it


def usable_isas() -> list[str]:
    """The instruction sets that this CPU can run, fastest first. AMX is not listed."""
    return [name for name, usable in _core.instruction_sets() if usable]


def choose_isa() -> str:
    usable, forced = usable_isas(), os.environ.get("OCTAVO_ISA")
    if not forced:
        return usable[0]
    if forced == _AMX:
        try:
            _core.start_instruction_set(forced)
        except _core.RunError as error:
            raise OctavoError(
                f"OCTAVO_ISA is {forced}, but {error}. Unset it, or choose from: {', '.join(usable)}."
            ) from None
        return forced
    if forced not in dict(_core.instruction_sets()):
        raise unknown("instruction set in OCTAVO_ISA", forced, usable)
    if forced not in usable:
        raise OctavoError(
            f"OCTAVO_ISA is {forced}, which this CPU lacks. Unset it, or choose from: {', '.join(usable)}."
        )
    return forced


def measure_int8_limit(isa: str, threads: int) -> float:
    """Multiply-adds a second of the instruction that limits int8 products, by itself: the best of a few tries."""
    rounds = 5_000  # about a millisecond, so that some try escapes being interrupted even on a busy machine
    return max(_core.measure_limit(isa, threads, rounds) for _ in range(16))

"""One rule of a recipe: which nodes, and what to do to them."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from octavo.errors import OctavoError, unknown
from octavo.formats import Format, parse_format
from octavo.graph.casts import OUTPUT
from octavo.graph.ir import OPS
from octavo.graph.ops.elementwise import FUNCTIONS
from octavo.quantization.sparsity import Mask, parse_mask
from octavo.support import pickling

SLOTS = ("input", "residual", "multiplier", "weight", "bias", "output")
ROUNDINGS = ("nearest", "gptq")
# Every operator whose output can be cast is of a family that rules may name. Messages list these first.
_USUAL_FAMILIES = "linear conv embedding recurrent pool matmul attention softmax norm add mul reduce activation"
_OP_FAMILIES = [op.family for op in OPS.values() if OUTPUT in op.slots]
_ACTIVATIONS = [
    name for name, function in FUNCTIONS.items() if function.family == "activation" and not function.approximates
]
FAMILIES = tuple(dict.fromkeys([*_USUAL_FAMILIES.split(), *_OP_FAMILIES, *_ACTIVATIONS]))
_SWITCHES = ("smooth", "rotate", "coarse")
_KEYS = ("module", "family", *SLOTS, "keep_float", "mask", "rounding", *_SWITCHES)


@dataclass(frozen=True, init=False, repr=False)
class Rule(pickling.Portable):
    """One rule of a recipe: it fills cast slots with formats, in the nodes that are in a `module` and of a `family`.

    Both take one name or several, and a module's may have `*`. The slots are `input`, `residual`, `multiplier`,
    `weight`, `bias` and `output`. docs/reference/recipes.md has examples.
    """

    module: tuple[str, ...]
    family: tuple[str, ...]
    slots: tuple[tuple[str, Format], ...]
    keep_float: bool
    mask: Mask | None
    rounding: str | None
    smooth: bool | None
    coarse: bool | None = None  # the first release's pickles have none
    rotate: bool | None = None

    def __init__(
        self,
        /,
        module: str | Iterable[str] | None = None,
        family: str | Iterable[str] | None = None,
        *,
        keep_float: bool = False,
        mask: str | None = None,
        rounding: str | None = None,
        smooth: bool | None = None,
        coarse: bool | None = None,
        rotate: bool | None = None,
        **slots: str | Format | None,
    ) -> None:
        if strays := slots.keys() - SLOTS:
            raise unknown("key in a rule", strays.pop(), _KEYS)
        if not isinstance(keep_float, bool):
            raise OctavoError(f"keep_float must be true or false, not {keep_float!r:.60}")
        switches = {"smooth": smooth, "rotate": rotate, "coarse": coarse}
        for key, switch in switches.items():
            if not isinstance(switch, bool | None):
                raise OctavoError(f"{key} must be true or false, not {switch!r:.60}")
        if rounding is not None and rounding not in ROUNDINGS:
            raise unknown("rounding", rounding, ROUNDINGS)
        fields = {
            "module": _names("module", module),
            "family": _names("family", family),
            "slots": tuple((slot, parse_format(slots[slot])) for slot in SLOTS if slots.get(slot) is not None),
            "keep_float": keep_float,
            "mask": None if mask is None else parse_mask(mask),
            "rounding": rounding,
            **switches,
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        if strays := set(self.family) - set(FAMILIES):
            raise unknown("family", strays.pop(), FAMILIES)
        if not (self.slots or keep_float or self.mask or rounding or set(switches.values()) != {None}):
            raise OctavoError(f"{self} does nothing. Give it one of: {', '.join(_KEYS[2:])}.")

    def to_dict(self) -> dict[str, Any]:
        """What `Rule(**...)` takes."""
        names = {key: getattr(self, key) for key in ("module", "family")}
        fields = {key: value[0] if len(value) == 1 else list(value) for key, value in names.items()}
        fields |= {"keep_float": self.keep_float, **{slot: str(format) for slot, format in self.slots}}
        fields |= {"mask": self.mask and str(self.mask), "rounding": self.rounding}
        given = {key: value for key, value in fields.items() if value}
        return given | {key: getattr(self, key) for key in _SWITCHES if getattr(self, key) is not None}

    def _pickled_values(self) -> tuple[object, ...]:
        return (self.to_dict(),)

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


def _names(key: str, given: Any) -> tuple[str, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    names = tuple(given) if several else (given,)
    if given is not None and not (names and all(isinstance(name, str) and name for name in names)):
        raise OctavoError(f"a rule's {key} must be a name or a list of names, not {given!r:.60}")
    return () if given is None else names


def as_rule(given: Any) -> Rule:
    if isinstance(given, Rule):
        return given
    if not isinstance(given, Mapping):
        raise OctavoError(f"a rule is a mapping such as {{family: linear, weight: mxfp4}}, not {given!r:.60}")
    return Rule(**{str(key): value for key, value in given.items()})


def is_within(path: str, pattern: str) -> bool:
    """Whether a module's path, or that of one around it, matches."""
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*")


def is_in_modules(path: str, rule: Rule) -> bool:
    """Whether a module is among those that a rule names. A rule that names none takes all."""
    return not rule.module or any(is_within(path, pattern) for pattern in rule.module)


pickling.restores("Rule", as_rule)

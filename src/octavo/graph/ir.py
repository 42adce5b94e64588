"""The graph's data. Values are named; a node's result has the node's name. Passes build new graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from numpy.typing import NDArray

from octavo.formats import Codes, Format
from octavo.graph.sizes import Shape

Array: TypeAlias = NDArray[Any]
Stored: TypeAlias = Mapping[str, "Array | Codes"]

DTYPES = ("float32", "int64", "bool")


@dataclass(frozen=True)
class Type:
    dtype: str
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def type_of(constant: Array | Codes) -> Type:
    return Type("float32" if isinstance(constant, Codes) else constant.dtype.name, constant.shape)


@dataclass(frozen=True)
class Cast:
    """What fills a slot: the operand is smoothed, if at all, and then rounded to a format.

    The names are of constants. `scale` and `zero_point` have an entry for each block; without them, a format that
    has scales finds them at each call. Smoothing is `(x - offset) * multiplier` along the last axis, and the node's
    weight and bias already undo it. A `centred` operand of attention is rounded about its mean over the sequence.
    """

    format: Format
    scale: str | None = None
    zero_point: str | None = None
    offset: str | None = None
    multiplier: str | None = None
    centred: bool = False

    @property
    def constants(self) -> list[str]:
        return [name for name in (self.scale, self.zero_point, self.offset, self.multiplier) if name is not None]

    @property
    def mixes_vectors(self) -> bool:
        """Whether a vector's result depends on the other vectors, or on its place among them."""
        return self.format.grid.is_stochastic or (self.format.whole_tensor and self.scale is None)

    @property
    def is_pointwise(self) -> bool:
        """Whether it is one function of each value, wherever that is."""
        return not (self.mixes_vectors or self.offset) and (self.format.scale_grid is None or self.format.whole_tensor)


@dataclass(frozen=True)
class Origin:
    """Where a node came from in the source model."""

    module: str = ""
    module_class: str = ""
    fx_node: str = ""
    source_line: str = ""
    operator: str = ""


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    inputs: tuple[str | None, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    casts: Mapping[str, Cast] = field(default_factory=dict)
    origin: Origin = Origin()

    @property
    def kind(self) -> str:
        """The function of an elementwise node, and otherwise the operator."""
        return self.attrs["function"] if self.op == "elementwise" else self.op

    @property
    def operands(self) -> list[str]:
        """The inputs that are present."""
        return [name for name in self.inputs if name is not None]

    @property
    def reads(self) -> list[str]:
        return self.operands + [name for cast in self.casts.values() for name in cast.constants]

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}" + (f" in {self.origin.module}" if self.origin.module else "")


@dataclass(frozen=True)
class Input:
    """`default` fills an input that the caller leaves out. A mask holds only zeros and ones."""

    type: Type
    default: int | None = None
    is_mask: bool = False


# What a text model's optional inputs are filled with.
INPUT_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}


@dataclass(frozen=True)
class Limits:
    """The range of a named size."""

    least: int = 1
    most: int | None = None

    def nearest(self, size: int) -> int:
        return max(self.least, min(size, self.most or size))


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """`outputs` are the source model's. `extra_outputs`, and any inputs that only they need, serve `predict`.

    `ignored_inputs` are names that the source accepts and never reads. `codes` are constants that are stored
    quantized: each means floats, through the cast that reads it. `ranges` are what calibration saw of some values,
    and `peaks` how far the furthest channels of an activation or a linear layer reach, by the channel's number.
    """

    inputs: Mapping[str, Input]
    limits: Mapping[str, Limits]
    constants: Mapping[str, Array]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, str]
    types: Mapping[str, Type]
    extra_inputs: tuple[str, ...] = ()
    extra_outputs: Mapping[str, str] = field(default_factory=dict)
    ignored_inputs: tuple[str, ...] = ()
    codes: Mapping[str, Codes] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    peaks: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    module_classes: Mapping[str, str] = field(default_factory=dict)  # by path, for the modules around the nodes

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    @property
    def has_casts(self) -> bool:
        return any(node.casts for node in self.nodes)

    @cached_property
    def stored(self) -> Stored:
        return {**self.constants, **self.codes}

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def users(self) -> Mapping[str, list[Node]]:
        """The nodes that read each value, once for each time that they do."""
        users = defaultdict(list)
        for node in self.nodes:
            for name in node.operands:
                users[name].append(node)
        return users

    @cached_property
    def results(self) -> frozenset[str]:
        return frozenset([*self.outputs.values(), *self.extra_outputs.values()])

    def sole_user(self, value: str) -> Node | None:
        """The node that reads this value, if nothing else does."""
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self.results else None

    def nodes_of(self, op: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.op == op)

    def ancestors(self, values: Iterable[str], stop_at: Iterable[str] = ()) -> set[str]:
        """These values and all that they are computed from."""
        needed, given = set(values), set(stop_at)
        for node in reversed(self.nodes):
            if node.name in needed and node.name not in given:
                needed.update(node.reads)
        return needed

    def pruned(self) -> Graph:
        """Without the nodes and constants that no output needs."""
        needed = self.ancestors(self.results) | set(self.inputs)
        return replace(
            self,
            nodes=tuple(node for node in self.nodes if node.name in needed),
            constants={name: array for name, array in self.constants.items() if name in needed},
            codes={name: codes for name, codes in self.codes.items() if name in needed},
            ranges={name: seen for name, seen in self.ranges.items() if name in needed},
            peaks={name: seen for name, seen in self.peaks.items() if name in needed},
            types={name: kind for name, kind in self.types.items() if name in needed},
        )

    def extract(self, outputs: Mapping[str, str], inputs: Sequence[str] | None = None) -> Graph:
        """The part that computes any values from any others, by default from the source model's inputs.

        The graph's other inputs are added where the outputs need them.
        """
        if inputs is None:
            inputs = [name for name in self.inputs if name not in self.extra_inputs]
        needed = self.ancestors(outputs.values(), inputs)
        taken = [*inputs, *(name for name in self.inputs if name in needed)]
        return replace(
            self,
            inputs={name: self.inputs.get(name) or Input(self.types[name]) for name in taken},
            nodes=tuple(node for node in self.nodes if node.name not in taken),
            outputs=dict(outputs),
            extra_inputs=(),
            extra_outputs={},
        ).pruned()

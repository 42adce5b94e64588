"""The graph's data. Values are named; a node's result has the node's name. Passes build new graphs."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from numpy.typing import NDArray

from octavo.errors import unknown
from octavo.formats import Codes, Format
from octavo.graph.sizes import Shape, symbols_in
from octavo.support.lazy_array import is_lazy, loaded

Array: TypeAlias = NDArray[Any]
Stored: TypeAlias = Mapping[str, "Array | Codes"]

DTYPES = ("float32", "int64", "bool")
_CAST_CONSTANTS = ("scale", "zero_point", "offset", "multiplier", "second_scale")


@dataclass(frozen=True)
class Type:
    """A tensor's dtype and symbolic shape."""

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
    """Fake quantization of an operand or a result: it is smoothed, if at all, and then rounded to a format.

    The names are of constants. `scale` and `zero_point` have an entry for each block; without them, a format that
    has scales finds them at each call. Smoothing is `(x - offset) * multiplier` along the last axis, and then, if it
    is `rotated`, a Hadamard transform. The node's weight and bias already undo it. A `centred` operand of attention
    is rounded about its mean over the sequence. `second_scale` is NVFP4's, and a format's tiles have one row of
    scales for all their rows.
    """

    format: Format
    scale: str | None = None
    zero_point: str | None = None
    offset: str | None = None
    multiplier: str | None = None
    centred: bool = False
    rotated: bool = False
    second_scale: str | None = None

    @property
    def constants(self) -> list[str]:
        return [name for field in _CAST_CONSTANTS if (name := getattr(self, field)) is not None]

    def renamed(self, new_name: Callable[[str], str]) -> Cast:
        """The same cast, with other names for its constants."""
        names: dict[str, Any] = {field: new_name(name) for field in _CAST_CONSTANTS if (name := getattr(self, field))}
        return replace(self, **names)

    @property
    def mixes_vectors(self) -> bool:
        """Whether a vector's result depends on the other vectors, or on its place among them."""
        format = self.format
        spans_vectors = (
            format.whole_tensor or format.tile_rows > 1 or (format.has_second_scale and not self.second_scale)
        )
        return format.grid.is_stochastic or (spans_vectors and self.scale is None)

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


# For an axis of the result, the axis of each operand that runs along with it, or None for an operand that is
# the same all along it. No answer at all means that places along the axis affect each other.
Following: TypeAlias = Sequence[int | None] | None


class Trait(enum.Flag):
    """A property that operators share. Code that treats a class of operators alike tests one of these."""

    NONE = 0
    LAYER = enum.auto()  # a neural network's own arithmetic, as opposed to work on masks, positions and shapes
    WEIGHTED = enum.auto()  # its `weight` is a matrix that may be stored quantized
    GEMM = enum.auto()  # multiplies its `input` by that matrix and adds a `bias`, so it has an integer form
    WINDOWED = enum.auto()  # slides a window over an image whose channels are last
    POINTWISE = enum.auto()  # computes each element from the operands' elements at the same place
    ALONG_AXIS = enum.auto()  # works along its `axis` attribute, and leaves the other axes alone
    REARRANGES = enum.auto()  # gives each element of its input exactly once, in another shape or order
    VIEW = enum.auto()  # rearranges or repeats its whole input
    WORTH_PACKING = enum.auto()  # costs enough for each token that skipping padding pays for gathering the real ones
    # Of elementwise functions:
    COMMUTATIVE = enum.auto()
    SMOOTH = enum.auto()  # has no steps or kinks, so it can be identified from samples on a fine grid


@dataclass(frozen=True)
class Op:
    """An operator's record: all that is known about it, apart from its kernel. `graph.ops` declares them."""

    name: str
    family: str
    operands: tuple[str, ...]  # a name ends in `?` if the operand may be None, and the last in `*` if it repeats
    infer: Callable[..., Type]  # the result's type, from the operands' types and the attributes
    follow: Callable[..., Following]
    meaning: Callable[..., Array]  # the reference implementation, from the operands' arrays and the attributes
    attributes: Mapping[str, str]  # each one's kind
    slots: tuple[str, ...]  # what may have a cast: operands by name, and the output
    smoothed_slot: str = ""  # the one whose cast may smooth
    column_slot: str = ""  # the one that is summed down its columns, so that a format's blocks run that way
    inner_casts: bool = False  # whether `meaning` applies all the casts but the output's itself
    traits: Trait = Trait.NONE
    function_traits: Mapping[str, Trait] = field(default_factory=dict)  # more, by the node's `function`
    # What an attribute means where a node or a file leaves it out. A new attribute needs one, and none may change.
    defaults: Mapping[str, object] = field(default_factory=dict)
    later_operands: int = 0  # how many of the last were added later. They are optional, and may all be left out
    aten: str = ""  # the ATen operator and `torch` function that takes its operands and then its attributes, in order
    onnx: str = ""  # the ONNX operator with the same operands and attributes, then any attributes that are inputs there
    related: str = ""  # PyTorch's other names for it
    on_codes: bool = False  # whether PyTorch's form also takes quantized tensors

    @cached_property
    def places(self) -> Mapping[str, int]:
        """Each operand's index, by its name."""
        return {name.rstrip("?*"): index for index, name in enumerate(self.operands)}

    def operand_names(self, count: int) -> list[str]:
        names = list(self.places)
        return names + names[-1:] * (count - len(names))


OPS: dict[str, Op] = {}


def op_of(node: Node) -> Op:
    if node.op not in OPS:
        raise unknown("operator", node.op, OPS)
    return OPS[node.op]


@dataclass(frozen=True)
class Node:
    """One operator applied to named values. `inputs` are in the order of its record's operands."""

    name: str
    op: str
    inputs: tuple[str | None, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    casts: Mapping[str, Cast] = field(default_factory=dict)
    origin: Origin = Origin()

    def __post_init__(self) -> None:
        if (op := OPS.get(self.op)) is None:
            return  # the verifier refuses it
        if not op.defaults.keys() <= self.attrs.keys():
            object.__setattr__(self, "attrs", {**op.defaults, **self.attrs})
        if op.later_operands and len(self.inputs) + op.later_operands == len(op.operands):
            object.__setattr__(self, "inputs", (*self.inputs, *[None] * op.later_operands))

    def has(self, traits: Trait) -> bool:
        """Whether its operator, or its elementwise function, has any of these traits."""
        op = op_of(self)
        return bool(op.traits & traits or op.function_traits.get(self.kind, Trait.NONE) & traits)

    def optional(self, operand: str) -> str | None:
        """The value that is the operand of this name, or None if the node was given none."""
        return self.inputs[op_of(self).places[operand]]

    def operand(self, operand: str) -> str:
        """The value that is the operand of this name, which must be present."""
        value = self.optional(operand)
        assert value is not None, f"{self} has no {operand}"
        return value

    def with_operands(self, **values: str | None) -> Node:
        """A copy that reads other values as the operands of these names."""
        inputs = list(self.inputs)
        for operand, value in values.items():
            inputs[op_of(self).places[operand]] = value
        return replace(self, inputs=tuple(inputs))

    @property
    def input(self) -> str:
        return self.operand("input")

    @property
    def weight(self) -> str:
        return self.operand("weight")

    @property
    def bias(self) -> str | None:
        return self.optional("bias")

    @property
    def carried_cast(self) -> Cast | None:
        """The cast that it applies, if it is an identity node."""
        return self.casts.get("input") if self.op == "identity" else None

    @property
    def parameters(self) -> list[str]:
        """Its weight, and its bias if it was given one."""
        return [name for name in (self.weight, self.bias) if name is not None]

    @property
    def sizes_used(self) -> set[str]:
        """The named sizes that its arithmetic depends on: those in any attribute but a `shape`."""
        return symbols_in(tuple(value for name, value in self.attrs.items() if name != "shape"))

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
    """One of a graph's inputs."""

    type: Type
    default: int | None = None  # fills it if the caller leaves it out
    is_mask: bool = False  # whether it holds only zeros and ones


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
    """A model's computation: its nodes in the order that they run, and the inputs and constants that they read.

    `outputs` are the source model's. `extra_outputs`, and any inputs that only they need, serve `predict`.
    """

    inputs: Mapping[str, Input]
    limits: Mapping[str, Limits]
    constants: Mapping[str, Array]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, str]
    types: Mapping[str, Type]
    extra_inputs: tuple[str, ...] = ()
    extra_outputs: Mapping[str, str] = field(default_factory=dict)
    ignored_inputs: tuple[str, ...] = ()  # names that the source accepts and never reads
    codes: Mapping[str, Codes] = field(default_factory=dict)  # quantized constants, decoded by the cast that reads them
    ranges: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # the least and most that calibration saw
    # For an activation or a linear layer, the absmax of its largest channels, by the channel's number.
    peaks: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    module_classes: Mapping[str, str] = field(default_factory=dict)  # by path, for the modules around the nodes
    # Whether it is from a file of version 1. Casts that had no kernel then must stay emulated, to keep its bits.
    keeps_first_kernels: bool = False

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    @property
    def has_casts(self) -> bool:
        return any(node.casts for node in self.nodes)

    @property
    def is_lazy(self) -> bool:
        """Whether some constants are read from their source at each use. Only a graph being compiled has such."""
        return any(map(is_lazy, self.constants.values()))

    def loaded(self, but_for: Collection[str] = ()) -> Graph:
        """The graph with its lazy constants read into memory."""
        read = {name: loaded(x) for name, x in self.constants.items() if is_lazy(x) and name not in but_for}
        return replace(self, constants={**self.constants, **read}) if read else self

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
        """A copy without the nodes and constants that no output needs."""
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

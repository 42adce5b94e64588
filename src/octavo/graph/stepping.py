"""Derives a decoding step from a decoder's whole pass, and proves that the two compute the same.

The proof is that tokens meet only in causal attention, and that nothing depends on their number. Every other node
then computes a *row*, which is one token of any sequence, from that row's id and position. So the step takes the new
rows of all its sequences as one [1, rows], and whoever runs it keeps each attention's earlier keys and values.

An encoder-decoder's decoder also attends to its *source*, the encoder's states. Those are rows of their own, which a
sequence brings only to its first step.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.casts import OUTPUT
from octavo.graph.ir import Graph, Input, Limits, Node, Trait, Type
from octavo.graph.ops.attention import HALF_CASTS
from octavo.graph.ops.record import following
from octavo.graph.sizes import Size

ROWS, SOURCE_ROWS, PICKS = map(sizes.symbol, ("rows", "source_rows", "picks"))
LOGITS = "logits"


@dataclass(frozen=True)
class Step:
    """A decoding step. The strings name its graph's inputs. Its one output has the logits of the `picked` rows.

    An attention node in it is causal, or attends to the source. Its bias, if any, is [1, heads, 1, keys].
    """

    graph: Graph
    ids: str
    positions: str
    picked: str
    source: str | None
    longest: int | None  # the most tokens that a sequence may have
    longest_source: int | None

    @property
    def vocabulary(self) -> int:
        return sizes.evaluate(self.graph.types[self.graph.outputs[LOGITS]].shape[-1], {})


def derive_step(whole: Graph) -> Step:
    """The decoding step of a whole pass. It raises with the reason if the proof fails."""
    return _Derivation(whole.extract({LOGITS: next(iter(whole.outputs.values()))})).step()


def failed_proof(whole: Graph) -> OctavoError | None:
    try:
        derive_step(whole)
    except OctavoError as error:
        return error
    return None


def cannot_generate(why: str) -> OctavoError:
    return OctavoError(f"this model cannot generate, because {why}")


def with_sizes(node: Node, values: Mapping[str, Size]) -> Node:
    attrs = {name: sizes.substitute(value, values) for name, value in node.attrs.items() if sizes.symbols_in(value)}
    return replace(node, attrs={**node.attrs, **attrs})


class _Derivation:
    def __init__(self, whole: Graph) -> None:
        given = [name for name, spec in whole.inputs.items() if spec.default is None and not spec.is_mask]
        kinds = [(whole.types[name].dtype, whole.types[name].rank) for name in given]
        if kinds not in ([("int64", 2)], [("int64", 2), ("float32", 3)]):
            raise cannot_generate(f"it needs other inputs than token ids: {', '.join(given)}")
        self.ids, self.source = given[0], given[1] if given[1:] else None
        self.lengths = {sizes.symbol_name(whole.types[name].shape[1]) or "": name for name in given}
        if "" in self.lengths or len(self.lengths) < len(given):
            raise cannot_generate("it was compiled for a fixed number of tokens")
        batch = whole.types[self.ids].shape[0]
        logits = whole.types[whole.outputs[LOGITS]]
        if logits.shape[:-1] != whole.types[self.ids].shape or not isinstance(logits.shape[-1], int):
            raise cannot_generate(f"its first output is {logits}, and not logits for each token")
        # The whole pass of one sequence defines the bits.
        self.values: dict[str, Size] = dict.fromkeys(sizes.symbols_in(batch), 1)
        self.values.update(zip(self.lengths, (ROWS, SOURCE_ROWS), strict=False))
        self.ones = _all_ones(whole)
        self.whole = replace(whole, nodes=tuple(map(self._without_mask, whole.nodes))).pruned()
        self.builder = self._builder()
        self.axes: dict[str, int] = {}  # of each value that has rows

    def _builder(self) -> Builder:
        builder = Builder.beside(self.whole)
        builder.inputs, builder.limits = {}, {str(size): Limits(0) for size in (ROWS, SOURCE_ROWS, PICKS)}
        return builder

    def _without_mask(self, node: Node) -> Node:
        if node.op != "attention" or not (mask := node.optional("key_mask")):
            return node
        if mask not in self.ones:
            raise cannot_generate(f"{node} hides keys by more than the attention mask")
        return replace(node.with_operands(key_mask=None), attrs={**node.attrs, "masks_queries": False})

    def step(self) -> Step:
        whole, builder = self.whole, self.builder
        for name, spec in whole.inputs.items():
            kind = Type(spec.type.dtype, sizes.substitute(spec.type.shape, self.values))
            if sizes.symbols_in(kind.shape) - builder.limits.keys():
                raise cannot_generate(f"its input {name} has a size that is neither the batch nor the tokens")
            if name in (self.ids, self.source):
                builder.input(name, Input(kind))
            else:
                filling = builder.scalar(1 if spec.is_mask else spec.default or 0, kind.dtype)
                builder.add(Node(name, "broadcast", (filling,), {"shape": kind.shape}), merge=False)
            self._note_rows(name, name)
        self.positions = builder.input(builder.fresh_name("position_ids"), Input(Type("int64", (1, ROWS))))
        self.axes[self.positions] = 1
        picked = builder.input(builder.fresh_name("picked"), Input(Type("int64", (PICKS,))))
        for old in whole.nodes:
            builder.stand_for(old.name, old.origin)
            self._add(with_sizes(old, self.values))
        limits = [whole.limits[length].most for length in self.lengths]
        tables = filter(None, (node.optional("distance_bias") for node in whole.nodes_of("attention")))
        reaches = [sizes.evaluate(whole.types[table].shape[1], {}) // 2 + 1 for table in tables]
        longest = min(filter(None, [limits[0], *reaches]), default=None)
        graph = self._narrowed(builder.graph(whole.outputs), picked)
        return Step(graph, self.ids, self.positions, picked, self.source, longest, limits[-1] if self.source else None)

    def _note_rows(self, value: str, blamed: object) -> None:
        shape = self.builder.shape(value)
        axes = [axis for axis, size in enumerate(shape) if sizes.symbols_in(size)]
        if len(axes) > 1 or (axes and shape[axes[0]] not in (ROWS, SOURCE_ROWS)):
            raise cannot_generate(f"{blamed} has a value for each pair of tokens, or for more or fewer than there are")
        if axes:
            self.axes[value] = axes[0]

    def _add(self, node: Node) -> None:
        builder = self.builder
        if counted := self._by_position(node):
            node = counted
        elif node.op == "attention":
            node = self._cacheable(node)
        if node.sizes_used:
            raise cannot_generate(f"{node} depends on the number of tokens")
        builder.add(node, merge=False)
        self._note_rows(node.name, node)
        with_rows = [self.axes.get(name or "") for name in node.inputs]
        if node.op == "attention" or (node.name not in self.axes and set(with_rows) <= {None}):
            return
        followed = following(node, builder.types, self.axes[node.name]) if node.name in self.axes else None
        if followed is None or any(axis not in (None, its) for axis, its in zip(with_rows, followed, strict=True)):
            is_cast = any(cast.mixes_vectors or cast.format.by_sample for cast in node.casts.values())
            how = "has a cast whose scale or noise spans tokens" if is_cast else "mixes tokens outside causal attention"
            raise cannot_generate(f"{node} {how}")

    def _by_position(self, node: Node) -> Node | None:
        """The same node in terms of positions, if it counts tokens or cuts a table to their number."""
        builder, attrs = self.builder, node.attrs

        def counting(start: int, step: int, shape: sizes.Shape) -> str:
            value = builder.reshape(self.positions, shape)
            value = value if step == 1 else builder.apply("mul", value, step)
            value = builder.apply("add", value, start) if start else value
            self.axes[value] = shape.index(ROWS)
            return value

        if node.op in ("range", "slice") and attrs["length"] == ROWS and isinstance(attrs["start"], int):
            if node.op == "slice" and node.input in self.axes:
                return None
            places = counting(attrs["start"], attrs["step"], (ROWS,))
            if node.op == "range":
                return replace(node, op="reshape", inputs=(places,), attrs={"shape": (ROWS,)})
            return replace(node, op="gather", inputs=(node.input, places), attrs={"axis": attrs["axis"]})
        if node.op == "cumsum" and node.input in self.ones and builder.shape(node.input) == (1, ROWS) and attrs["axis"]:
            counts = counting(1, 1, (1, ROWS))
            return replace(node, op="convert", inputs=(counts,), attrs={"dtype": builder.dtype(node.input)})
        return None

    def _cacheable(self, node: Node) -> Node:
        builder, attrs = self.builder, node.attrs
        queries, keys = (builder.shape(node.operand(name))[:2] for name in ("query", "key"))
        if queries != (1, ROWS) or keys not in ((1, ROWS), (1, SOURCE_ROWS)) or attrs["query_start"]:
            raise cannot_generate(f"{node} does not attend from each token to the tokens or to the encoder's states")
        if keys == queries and not attrs["causal"]:
            raise cannot_generate(f"{node} lets a token see those after it")
        by_distance = attrs["causal"] or attrs["window"] is not None or node.optional("distance_bias")
        if node.optional("position_rows") or (keys != queries and by_distance):
            raise cannot_generate(f"{node} has relative positions of a kind that the cache lacks")
        if {slot: cast for slot, cast in node.casts.items() if slot != OUTPUT} not in ({}, HALF_CASTS):
            raise cannot_generate(f"{node} has casts that the cache cannot hold. Keys and values may be float16.")
        if (table := node.optional("distance_bias")) and table not in builder.constants:
            raise cannot_generate(f"{node} has a table of relative positions that is not a constant")
        if node.bias is None:
            return node
        if builder.shape(node.bias)[2] != 1:
            raise cannot_generate(f"{node} has a bias that is neither by key nor by distance")
        bias = builder.broadcast(node.bias, (1, attrs["heads"], 1, keys[1]))
        self.axes[bias] = 3
        return node.with_operands(bias=bias)

    def _narrowed(self, graph: Graph, picked: str) -> Graph:
        """What follows the last attention is needed only for the picked rows."""
        builder = Builder.beside(graph)
        early = graph.ancestors(node.name for node in graph.nodes_of("attention")) | graph.inputs.keys()
        late: set[str] = set()

        def of_picks(value: str | None) -> str | None:
            if value is None or value in late or ROWS not in graph.types[value].shape:
                return value
            return builder.emit("gather", value, picked, axis=graph.types[value].shape.index(ROWS))

        for node in graph.nodes:
            if node.name not in early and ROWS in graph.types[node.name].shape:
                builder.stand_for(node.name, node.origin)
                node = with_sizes(replace(node, inputs=tuple(map(of_picks, node.inputs))), {str(ROWS): PICKS})
                late.add(node.name)
            builder.add(node, merge=False)
        return builder.successor_to(graph, outputs={LOGITS: of_picks(graph.outputs[LOGITS])})


def _all_ones(graph: Graph) -> set[str]:
    """The values that hold only ones when a sequence has no padding."""
    ones = {name for name, spec in graph.inputs.items() if spec.is_mask}
    for node in graph.nodes:
        if (node.has(Trait.VIEW) or node.kind in ("convert", "and")) and ones.issuperset(node.operands):
            ones.add(node.name)
    return ones

"""Proves where padding can be skipped.

A *packed* value holds only the tokens that the key mask keeps, as [1, tokens, ...] in place of
[batch, length, ...]. A node may be packed if it computes each token by itself, or through attention under
that mask, and nothing needs its result at padding. These readers need none:

- a packed node, or attention that reads the value as keys or values under the mask;
- one that multiplies by the mask or selects with it, as pooling does;
- a slice of a few columns, which are then *pinned*: computed even where masked, as PyTorch would. Where a masked
  query takes the mean of all values, a sequence that masks a pinned column is computed whole;
- the caller, for whom masked positions of the masked sequence mean nothing.

Every other reader needs the whole value, and so everything that it is computed from stays padded.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from octavo.graph import sizes
from octavo.graph.ir import Graph, Node, Trait, op_of
from octavo.graph.ops.record import following
from octavo.graph.patterns import call, match, number_in
from octavo.graph.sizes import Shape, Size
from octavo.runtime.lowering.support import has_kernel

_MOST_PINNED = 16
_IDENTITIES = {"sum": 0, "max": -math.inf, "min": math.inf}


@dataclass(frozen=True)
class Packing:
    """Which nodes run on real tokens only."""

    mask: str | None = None
    operands: dict[str, list[bool]] = field(default_factory=dict)  # for each one, which inputs it reads packed
    pinned: tuple[tuple[Size, Size], ...] = ()
    reasons: tuple[str, ...] = ()  # why some or all of the work is padded
    depends_on_length: bool = True  # whether more right padding might change a real token's result
    pins_sequences: bool = False  # whether a pinned column that is masked needs all of its sequence

    def __contains__(self, value: object) -> bool:
        return value in self.operands

    @property
    def skips_padding(self) -> bool:
        return bool(self.operands) and not self.reasons


def plan_packing(graph: Graph, other_masks: Collection[str] = (), assumed_by_token: Collection[str] = ()) -> Packing:
    """Packs by the first key mask that is not among `other_masks`.

    The nodes in `assumed_by_token` are taken to compute each token from the same token of their `input` alone.
    """
    key_masks = (node.optional("key_mask") for node in graph.nodes_of("attention"))
    mask = next((mask for mask in key_masks if mask and mask not in other_masks), None)
    if mask is None:
        reason = "its attention has no key mask" if any(graph.nodes_of("attention")) else "it has no attention"
        return Packing(reasons=(f"{reason}, so nothing marks a token as padding",))
    return _Proof(graph, mask, assumed_by_token).packing()


class _Proof:
    def __init__(self, graph: Graph, mask: str, assumed_by_token: Collection[str]) -> None:
        self.graph, self.mask, self.assumed_by_token = graph, mask, assumed_by_token
        self.tokens: Shape = graph.types[mask].shape

    def packing(self) -> Packing:
        graph, candidates = self.graph, self._candidates()
        whole = dict.fromkeys(graph.results - self._masked_sequence(candidates), "")  # value -> the reader to blame
        packed: dict[str, list[bool]] = {}
        pinned: set[tuple[Size, Size]] = set()
        for node in reversed(graph.nodes):
            spared = self._spared_operands(node)
            if node.name in candidates and node.name not in whole:
                packed[node.name] = candidates[node.name]
                spared |= {index for index, follows in enumerate(candidates[node.name]) if follows}
            elif self._reads_few_columns(node) and node.input in candidates:
                pinned.add((node.attrs["start"], node.attrs["length"]))
                continue
            elif spared and node.attrs.get("masks_queries"):
                count = graph.types[node.name].shape[1]
                if isinstance(count, int) and count <= _MOST_PINNED:
                    pinned.add((node.attrs["query_start"], count))
                else:
                    spared = set()
            blame = whole[node.name] if node.name in candidates and node.name in whole else str(node)
            for index, name in enumerate(node.inputs):
                if name is not None and index not in spared and not whole.get(name):
                    whole[name] = blame

        blamed = [
            whole[name] for name in candidates if name in whole and graph.producers[name].op in ("linear", "attention")
        ]
        reasons = tuple(
            f"{reader} reads padded positions" if reader else "an output is not the masked sequence"
            for reader in dict.fromkeys(reversed(blamed))
        )
        reads_length = any(sizes.symbols_in(node.attrs.get("start")) for node in graph.nodes)
        # Also before the first layer, which may still be packed: MobileBERT joins each embedding to the next one.
        reads_padding = any(whole.get(name) for name in candidates.keys() - self._pooled_values(candidates))
        depends_on_length = bool(reasons) or reads_length or reads_padding
        pins_sequences = bool(pinned) and any(node.attrs["masks_queries"] for node in graph.nodes_of("attention"))
        return Packing(self.mask, packed, tuple(sorted(pinned, key=str)), reasons, depends_on_length, pins_sequences)

    def _candidates(self) -> dict[str, list[bool]]:
        """The nodes that compute each token by itself, where that saves work, and the operands that hold tokens."""
        before_layout = self.graph.ancestors([self.mask])
        candidates: dict[str, list[bool]] = {}
        for node in self.graph.nodes:
            worthwhile = node.has(Trait.WORTH_PACKING) or any(name in candidates for name in node.operands)
            if worthwhile and node.name not in before_layout and (operands := self._token_operands(node)):
                candidates[node.name] = operands
        return candidates

    def _pooled_values(self, candidates: Collection[str]) -> set[str]:
        """The values whose padding holds one known number, which changes nothing in the reductions that read them."""
        graph, fills = self.graph, dict[str, float]()
        for name in candidates:
            node = graph.producers[name]
            if node.kind not in ("mul", "where") or node.casts:
                continue
            spared, first = self._spared_operands(node), int(node.kind == "where")
            others = [one for index, one in enumerate(node.operands) if index >= first and index not in spared]
            numbers = {fills.get(one, number_in(graph, one)) for one in others}
            if node.kind == "mul" and (spared or 0 in numbers):
                fills[name] = 0
            elif node.kind == "where" and len(numbers) == 1 and (number := numbers.pop()) is not None:
                fills[name] = number

        def passes_over(user: Node, fill: float) -> bool:
            if user.op != "reduce":
                return user.name in fills
            return user.attrs["axis"] == 1 and _IDENTITIES.get(user.attrs["reduction"]) == fill

        return {name for name, fill in fills.items() if all(passes_over(user, fill) for user in graph.users[name])}

    def _token_operands(self, node: Node) -> list[bool] | None:
        types = self.graph.types
        if types[node.name].shape[:2] != self.tokens or node.op in ("matmul", "gather"):
            return None
        if node.name in self.assumed_by_token:
            return [operand == "input" for operand in op_of(node).places]
        if node.op == "attention":
            native = has_kernel(self.graph, node) and not node.attrs["query_start"]
            return [operand == "query" for operand in op_of(node).places] if native else None
        rows, columns = following(node, types, 0), following(node, types, 1)
        if rows is None or columns is None:
            return None
        holds_tokens = []
        for name, row, column in zip(node.inputs, rows, columns, strict=True):
            # Broadcasting lines a shorter operand up at its last axes.
            missing = types[node.name].rank - types[name].rank if name and node.has(Trait.POINTWISE) else 0
            if row not in (None, -missing) or column not in (None, 1 - missing):
                return None
            holds_tokens.append(row is not None or column is not None)
        return holds_tokens if any(holds_tokens) else None

    def _masked_sequence(self, candidates: dict[str, list[bool]]) -> set[str]:
        """The values that follow from self-attention under the mask.

        Another sequence may have the same shape. Queries are the mask's own tokens only if they are computed,
        token by token, from the very values that the keys are.
        """
        graph = self.graph
        roots = {name: frozenset([name]) for name in graph.types}
        found: set[str] = set()
        for node in graph.nodes:
            followed = zip(node.inputs, self._token_operands(node) or (), strict=False)
            sources = [name for name, flag in followed if name and flag and graph.types[name].shape[:2] == self.tokens]
            roots[node.name] = frozenset().union(*map(roots.__getitem__, sources)) or roots[node.name]
            attends_to_itself = (
                self._is_masked_attention(node) and roots[node.operand("query")] == roots[node.operand("key")]
            )
            if node.name in candidates and (attends_to_itself or found.intersection(sources)):
                found.add(node.name)
        return found

    def _is_masked_attention(self, node: Node) -> bool:
        return node.op == "attention" and node.optional("key_mask") == self.mask and has_kernel(self.graph, node)

    def _reads_few_columns(self, node: Node) -> bool:
        if node.op != "slice" or (node.attrs["axis"], node.attrs["step"]) != (1, 1):
            return False
        return isinstance(node.attrs["length"], int) and node.attrs["length"] <= _MOST_PINNED

    def _spared_operands(self, node: Node) -> set[int]:
        """The operands whose padded positions cannot reach the node's result."""
        if self._is_masked_attention(node):
            return {op_of(node).places[operand] for operand in ("key", "value")}
        types = self.graph.types
        full_rank = [name is not None and types[name].rank == types[node.name].rank for name in node.inputs]
        if node.kind == "mul" and all(full_rank):
            return {index for index in (0, 1) if self._mask_sense(node.operands[1 - index]) is True}
        if node.kind == "where" and full_rank[0] and (sense := self._mask_sense(node.operands[0])) is not None:
            return {index for index in [1 if sense else 2] if full_rank[index]}
        return set()

    def _mask_sense(self, value: str) -> bool | None:
        """Compares a value with the mask: True if it is zero exactly at padding, False if at real tokens, else None."""
        (source, sense), (mask_source, mask_sense) = self._trace_mask(value), self._trace_mask(self.mask)
        return sense == mask_sense if source == mask_source else None

    def _trace_mask(self, value: str) -> tuple[str, bool]:
        graph, sense = self.graph, True
        while (node := graph.producers.get(value)) and graph.types[value].shape[:2] == self.tokens:
            zero_test = match(graph, node, call("equal", "x", 0))
            truncates = node.attrs.get("dtype") == "int64" and graph.types[node.input].dtype == "float32"
            if zero_test is None and (truncates or node.kind not in ("reshape", "broadcast", "convert", "not")):
                break
            inner = zero_test["x"] if zero_test else node.input
            if graph.types[inner].shape[:2] != self.tokens or (
                node.op != "reshape" and graph.types[inner].rank != graph.types[value].rank
            ):
                break
            value, sense = inner, sense != (node.kind in ("not", "equal"))
        return value, sense

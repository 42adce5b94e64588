"""Where each attention of a decoding step keeps its keys and values, within a page of the KV cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from octavo import _core
from octavo.graph import sizes
from octavo.graph.ir import Graph, Input, Limits, Type

# The inputs that lowering adds, as `CachePlace` in native/steps/steps.h describes them, and the sizes that they add.
SPANS, SOURCE_SPANS, PAGES = "<spans>", "<source spans>", "<pages>"
_SIZES = _SEQUENCES, _LISTED_PAGES, _CACHE_PAGES = "sequences", "listed_pages", "cache_pages"


@dataclass(frozen=True)
class CacheLayout:
    """A page holds 16 tokens of a sequence for all layers, or 16 of its source's."""

    offsets: Mapping[str, int]
    page_bytes: int

    @classmethod
    def of(cls, step: Graph) -> CacheLayout:
        offsets, used = {}, {True: 0, False: 0}  # by whether the attention is causal
        for node in step.nodes_of("attention"):
            heads, is_causal = node.attrs["key_heads"], node.attrs["causal"]
            depths = (sizes.evaluate(step.types[node.operand(name)].shape[2], {}) // heads for name in ("key", "value"))
            biased_heads = node.attrs["heads"] // heads if node.bias else 0
            offsets[node.name] = used[is_causal]
            used[is_causal] += heads * _core.cached_head_bytes(*depths, biased_heads, bool(node.casts))
        return cls(offsets, max(64, *used.values()))

    @property
    def shape(self) -> sizes.Shape:
        """The shape of the cache's memory, in bytes.

        That is the program's last output, which each call changes in place.
        """
        return sizes.symbol(_CACHE_PAGES), self.page_bytes


def with_page_tables(step: Graph) -> Graph:
    spans = Type("int64", (sizes.symbol(_SEQUENCES), 4))
    tables = {SPANS: spans, SOURCE_SPANS: spans, PAGES: Type("int64", (sizes.symbol(_LISTED_PAGES),))}
    return replace(
        step,
        inputs={**step.inputs, **{name: Input(kind) for name, kind in tables.items()}},
        types={**step.types, **tables},
        limits={**step.limits, **dict.fromkeys(_SIZES, Limits(0))},
    )

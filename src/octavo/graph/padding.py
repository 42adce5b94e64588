"""Finds the layers whose dynamic scales would span a sequence's padding, and so change its real tokens' bits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from octavo.graph import sizes
from octavo.graph.ir import Graph, Node, Trait
from octavo.graph.patterns import number_in, producer


def _computed_from(graph: Graph, sources: Iterable[str]) -> set[str]:
    """These values, and those that follow from them with no layer between, as masks do."""
    found = set(sources)
    for node in graph.nodes:
        if not node.has(Trait.LAYER) and found.intersection(node.operands):
            found.add(node.name)
    return found


def _addends(graph: Graph, value: str) -> Iterator[str]:
    pending, visited = [value], set[str]()
    while pending:
        if (term := pending.pop()) not in visited:
            visited.add(term)
            if node := producer(graph, term, "add"):
                pending += node.operands
            else:
                yield term


def masks_in_bias(graph: Graph, attention: Node) -> list[str]:
    """The terms of an attention's bias that may hide padding in place of a key mask, as in older files of DeBERTa."""
    if attention.bias is None or attention.optional("key_mask"):
        return []
    from_inputs = _computed_from(graph, graph.inputs)
    return [term for term in _addends(graph, attention.bias) if term in from_inputs]


def _token_masks(graph: Graph) -> list[str]:
    """The [batch, tokens] values that tell real tokens from padding. An input may be true for either."""
    key_masks = filter(None, (node.optional("key_mask") for node in graph.nodes_of("attention")))
    return [*key_masks, *(name for name, spec in graph.inputs.items() if spec.is_mask and spec.type.rank == 2)]


def mask_of_pointwise_conv(graph: Graph, conv: Node) -> str | None:
    """The mask of a convolution's tokens, if it has one and computes each token by itself."""
    window = [conv.attrs[name] for name in ("kernel", "stride", "before", "after")]
    if window != [(1,), (1,), (0,), (0,)]:
        return None
    tokens = graph.types[conv.input].shape[:2]
    return next((mask for mask in _token_masks(graph) if graph.types[mask].shape == tokens), None)


def slides_over_padding(graph: Graph, conv: Node) -> bool:
    """Whether a convolution's window runs along a masked sequence whose padding the model has not set to zero."""
    masks, image = _token_masks(graph), graph.types[conv.input].shape
    along_tokens = any(
        image[:2] == shape or set(sizes.symbols_in(shape[1])).intersection(sizes.symbols_in(image[1:]))
        for shape in (graph.types[mask].shape for mask in masks)
    )
    return along_tokens and not mask_of_pointwise_conv(graph, conv) and not _is_zeroed(graph, conv.input, masks)


def _is_zeroed(graph: Graph, value: str, masks: list[str]) -> bool:
    while view := producer(graph, value, Trait.REARRANGES):
        value = view.input
    if node := producer(graph, value, "where"):
        condition, *choices = node.operands
        return _is_mask(graph, condition, masks) and any(number_in(graph, choice) == 0 for choice in choices)
    node = producer(graph, value, "mul")
    return node is not None and any(_is_mask(graph, factor, masks) for factor in node.operands)


def _is_mask(graph: Graph, value: str, masks: list[str]) -> bool:
    """Whether a value is one of the masks, or its opposite, in any shape and type."""
    while value not in masks:
        node = producer(graph, value, Trait.VIEW, "convert", "not", "equal")
        if node is None:
            return False
        value = node.operands[0]
    return True

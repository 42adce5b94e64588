"""Einstein sums, as products of two operands at a time. A pass makes a product with a constant a linear layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.sizes import Size
from octavo.interop.pytorch.importer.aten.registry import handles

_UNNAMED = "01234567"  # labels for the axes that an ellipsis stands for


class _Term(NamedTuple):
    value: str
    labels: str


@handles("einsum")
def _einsum(b: Builder, out: Type, equation: str, operands: Sequence[str], path: Any = None) -> str:
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    result = _spelled(result, out.rank)
    terms = [
        _Term(b.convert(x, out.dtype), _spelled(labels, b.types[x].rank))
        for x, labels in zip(operands, given.split(","), strict=True)
    ]
    lengths = {label: size for x, labels in terms for label, size in zip(labels, b.shape(x), strict=True) if size != 1}
    done, *waiting = (_diagonal(b, _without_ones(b, term)) for term in terms)
    while waiting:
        term = waiting.pop(0)
        done = _contract(b, done, term, result + "".join(later.labels for later in waiting), lengths)
    return b.reshape(_arranged(b, _summed(b, done, result), result), out.shape)


def _spelled(labels: str, rank: int) -> str:
    count = rank - len(labels.replace("...", ""))
    return labels.replace("...", _UNNAMED[len(_UNNAMED) - count :])


def _without_ones(b: Builder, term: _Term) -> _Term:
    """Drops the axes of 1, which broadcast as absent ones do."""
    kept = [(label, size) for label, size in zip(term.labels, b.shape(term.value), strict=True) if size != 1]
    return _Term(b.reshape(term.value, [size for _, size in kept]), "".join(label for label, _ in kept))


def _diagonal(b: Builder, term: _Term) -> _Term:
    for label, count in Counter(term.labels).items():
        if count > 1:
            others = [axis for axis, other in enumerate(term.labels) if other != label]
            x = b.transpose(term.value, others + [axis for axis, other in enumerate(term.labels) if other == label])
            picked = b.emit("gather", x, *[b.range(b.shape(x)[-1])] * count, axis=len(others))
            term = _Term(picked, term.labels.replace(label, "") + label)
    return term


def _summed(b: Builder, term: _Term, needed: Collection[str]) -> _Term:
    x = term.value
    for axis, label in enumerate(term.labels):
        x = x if label in needed else b.reduce("sum", x, axis)
    return _without_ones(b, _Term(x, term.labels))


def _arranged(b: Builder, term: _Term, order: str) -> str:
    return b.transpose(term.value, [term.labels.index(label) for label in order if label in term.labels])


def _is_constant(b: Builder, x: str) -> bool:
    node = b.producers.get(x)
    return x in b.constants or (node is not None and len(node.operands) == 1 and _is_constant(b, node.input))


def _contract(b: Builder, left: _Term, right: _Term, needed: str, lengths: Mapping[str, Size]) -> _Term:
    def in_groups(term: _Term, groups: Sequence[str]) -> str:
        shape = [sizes.product(lengths[label] for label in group if label in term.labels) for group in groups]
        return b.reshape(_arranged(b, term, "".join(groups)), shape)

    if _is_constant(b, left.value):
        left, right = right, left
    left, right = _summed(b, left, needed + right.labels), _summed(b, right, needed + left.labels)
    depth = "".join(label for label in left.labels if label not in needed)
    shared = "".join(label for label in left.labels if label in right.labels and label in needed)
    rows = "".join(label for label in left.labels if label not in right.labels)
    columns = "".join(label for label in right.labels if label not in left.labels)
    labels = shared + rows + columns
    if not depth or b.dtype(left.value) != "float32":
        products = b.apply("mul", *(in_groups(term, labels + depth) for term in (left, right)))
        return _summed(b, _Term(products, labels + depth), labels)
    # Rows stay apart where they can, so that batch and tokens can still be told from each other.
    row_groups = [rows] if shared or not rows else list(rows)
    product = b.emit(
        "matmul", in_groups(left, [*shared, *row_groups, depth]), in_groups(right, [*shared, depth, columns])
    )
    return _Term(b.reshape(product, [lengths[label] for label in labels]), labels)

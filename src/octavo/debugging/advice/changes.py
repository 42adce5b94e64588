"""The rules that might mend a model, from where the report says that its error is."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from octavo.debugging.breakdown import by_kind
from octavo.debugging.records import LayerRecord
from octavo.formats import INT8_CHANNEL, UINT8_TOKEN
from octavo.graph.ir import Graph, Node
from octavo.quantization.rule import FAMILIES, Rule, is_in_modules

_LEAST_SHARE = 0.15  # for a layer to be named by itself
_MOST_NAMED, _MOST_KINDS = 3, 3
_NEARLY_ALL = 0.8


class Change(NamedTuple):
    """Rules that put the model's `nodes` in int8, or else in float."""

    text: str
    rules: tuple[Rule, ...]
    nodes: frozenset[str]
    to_int8: bool


def changes_for(
    graph: Graph, layers: Sequence[LayerRecord], nodes_of: Mapping[str, Node], has_masks: bool
) -> Iterator[Change]:
    """The changes to try for the worst layers, and for the worst kinds of layer.

    `nodes_of` has the model's node for a record's name.
    """
    mendable = [layer for layer in layers if layer.cause and layer.name in nodes_of]
    worst = sorted((layer for layer in mendable if layer.share >= _LEAST_SHARE), key=lambda layer: -layer.share)
    targets = [
        (_listed([one.title for one in worst[:count]]), worst[:count], False)
        for count in range(1, min(len(worst), _MOST_NAMED) + 1)
    ]
    kinds = list(by_kind(mendable).items())[:_MOST_KINDS]
    targets += [(f"the {len(members)} {kind} layers", members, True) for kind, members in kinds if _is_shared(members)]
    for name, members, is_kind in targets:
        chosen = [nodes_of[layer.name] for layer in members]
        tied = {name for node in chosen for name in node.operands[:2] if name in graph.codes}
        chosen += [user for name in sorted(tied) for user in graph.users[name] if user not in chosen]
        for to_int8 in (True, False) if any(map(_gains_in_int8, chosen)) or has_masks else (False,):
            if rules := _rules(chosen, to_int8, is_kind, has_masks):
                nodes = frozenset(node.name for node in graph.nodes if any(_reaches(rule, node) for rule in rules))
                reached = [layer for layer in mendable if nodes_of[layer.name].name in nodes]
                more = (
                    f" and the {count} more that its rule reaches" if (count := len(reached) - len(members)) > 0 else ""
                )
                change = f"Put {name}{more} in int8" if to_int8 else f"Keep {name}{more} in float"
                why = f"{'They have' if reached[1:] else 'It has'} {sum(one.share for one in reached):.0%} of the error"
                yield Change(f"{change}. {why}.", rules, nodes, to_int8)


def _is_shared(layers: Sequence[LayerRecord]) -> bool:
    shares = [layer.share for layer in layers]
    return max(shares) < _NEARLY_ALL * sum(shares)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _gains_in_int8(node: Node) -> bool:
    return any(
        cast.format.grid.bits < 8 or cast.format.is_static or cast.format.whole_tensor for cast in node.casts.values()
    )


def _reaches(rule: Rule, node: Node) -> bool:
    return node.kind in rule.family and is_in_modules(node.origin.module, rule)


def _rules(nodes: Sequence[Node], to_int8: bool, is_kind: bool, has_masks: bool) -> tuple[Rule, ...]:
    """The rules that change these nodes, one for each family.

    A kind's have a `?` for each digit, since a `*` would reach into other modules.
    """
    families = list(dict.fromkeys(node.kind for node in nodes))
    if not set(families) <= ({"linear", "embedding"} if to_int8 else set(FAMILIES)):
        return ()
    rules = []
    for family in families:
        members = [node for node in nodes if node.kind == family]
        paths = [glob.escape(node.origin.module) for node in members]
        paths = list(dict.fromkeys(re.sub(r"\d", "?", path) for path in paths)) if is_kind else paths
        slots = {"weight": INT8_CHANNEL, "input": UINT8_TOKEN if family == "linear" else None} if to_int8 else {}
        resets = not to_int8 or has_masks or any(node.casts.keys() - slots.keys() for node in members)
        rules.append(Rule(paths if all(paths) else None, family, keep_float=resets, **slots))  # type: ignore[arg-type]
    return tuple(rules)

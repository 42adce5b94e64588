"""Reads a recipe against a graph, and says which format goes in each slot. No data is needed for that."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from octavo.errors import OctavoError, did_you_mean
from octavo.formats import BFLOAT16, INT8_CHANNEL, SAME, UINT8_SAMPLE, UINT8_STATIC, Format, Integer, Scaled
from octavo.graph.casts import OUTPUT, PARAMETER_SLOTS, family_of, slots_of, value_in
from octavo.graph.ir import Cast, Graph, Node, Trait
from octavo.graph.ops.attention import HALF_CASTS, INT8_CASTS
from octavo.graph.ops.elementwise import COARSE_FORMS
from octavo.graph.padding import masks_in_bias, slides_over_padding
from octavo.quantization.bases import BASES, Integers
from octavo.quantization.recipe import Recipe
from octavo.quantization.roles import (
    DEEPEST,
    is_stored,
    large_layers,
    masked_values,
    shortcuts,
    signal_values,
    vocabulary_heads,
)
from octavo.quantization.rule import Rule, is_in_modules, is_within
from octavo.quantization.sparsity import DENSE, Mask

_OUTSIDE_THE_GEMM = ("bias", OUTPUT)
_TINY_TABLE_ROWS = 16  # such as segment embeddings, whose error every token would share
_FINE_TABLE = Scaled(Integer(8), 64, scales=BFLOAT16)

# To a rule, attention is two products with a softmax between them.
_MATMUL_SLOTS: dict[str, tuple[str, ...]] = {
    "input": ("query", "weights"),
    "multiplier": ("key", "value"),
    "output": ("product", OUTPUT),
}
_ATTENTION_PARTS: dict[str, dict[str, tuple[str, ...]]] = {
    "attention": _MATMUL_SLOTS,
    "matmul": _MATMUL_SLOTS,
    "softmax": {"input": ("scores",), "output": ("probabilities",)},
}
_SOFTMAX_FAMILIES = frozenset({"attention", "softmax"})


@dataclass
class Choice:
    """What a recipe asks of one node."""

    casts: dict[str, Cast] = field(default_factory=dict)
    mask: Mask = DENSE
    rounding: str = "nearest"
    tentative: bool = False  # a base's casts are dropped if they measure badly, and a rule's always stay
    smooth: bool | None = None  # by default, an integer base smooths where that lowers the layer's error
    rotate: bool | None = None  # by default, it rotates where it smooths and that lowers the error well
    coarse: bool | None = None  # by default, an integer base's functions are coarse where that measures as harmless

    def format(self, slot: str) -> Format | None:
        return self.casts[slot].format if slot in self.casts else None

    @property
    def kind(self) -> object:
        """All that two linear layers must have in common to share their smoothing."""
        formats = self.format("input"), self.format("weight")
        return formats, self.mask, self.rounding, self.tentative, self.smooth, self.rotate

    @property
    def may_be_spared(self) -> bool:
        """Whether its casts are the base's, and taking them off would undo nothing that a rule asked for."""
        is_ruled = self.mask != DENSE or "bias" in self.casts or self.smooth or self.coarse
        return self.tentative and not (is_ruled or (self.rotate and "input" in self.casts))

    def withdraw(self) -> None:
        """Drops the tentative casts."""
        self.casts = {slot: cast for slot, cast in self.casts.items() if slot in _OUTSIDE_THE_GEMM}
        self.tentative = False


def assign(
    graph: Graph, recipe: Recipe, has_images: bool = False, carefully: bool = False, has_cache: bool = False
) -> dict[str, Choice]:
    """Each node's choice. With `has_images`, convolutions get static scales, so that their inputs stay in int8.

    `carefully`, an integer base does what costs compiling time and none at run time: GPTQ, and finer tables. In a
    graph that `has_cache`, it has float16 keys and values.
    """
    base, assigner = BASES[recipe.base], _Assigner(graph)
    if base.integers is not None:
        assigner.use_integers(base.integers, has_images, carefully)
        if has_cache:
            assigner.narrow_cache()
    for fields in base.rules:
        assigner.apply(Rule(**fields))
    for number, rule in enumerate(recipe.rules, 1):
        with _naming_rule(number, rule):
            assigner.check_matches(rule)
            assigner.apply(rule)
    for node in graph.nodes_of("linear") if carefully else ():
        if (choice := assigner.choices.get(node.name)) and choice.tentative and node.name not in assigner.ruled:
            choice.rounding = "gptq"
    return {
        name: choice
        for name, choice in assigner.choices.items()
        if choice.casts or choice.mask != DENSE or choice.coarse is not None
    }


def check_coarse_softmax(graph: Graph, recipe: Recipe, int8_attention: Collection[str]) -> None:
    """Refuses a rule that asks for a coarse softmax in vain. Which attention is int8 is known only once it is tried."""
    for number, rule in enumerate(recipe.rules, 1):
        if rule.coarse:
            with _naming_rule(number, rule):
                _Assigner(graph).check_softmax(rule, int8_attention)


def has_match(graph: Graph, rule: Rule) -> bool:
    try:
        _Assigner(graph).check_matches(rule)
    except OctavoError:
        return False
    return True


@contextlib.contextmanager
def _naming_rule(number: int, rule: Rule) -> Iterator[None]:
    try:
        yield
    except OctavoError as error:
        raise OctavoError(f"rule {number}, {rule}: {error}") from None


def rounded_gemms(graph: Graph, choices: Mapping[str, Choice], op: str) -> list[Node]:
    """The linear layers or the convolutions that have stored parameters, and a cast on their input or weight."""
    return [
        node
        for node in graph.nodes_of(op)
        if node.name in choices and choices[node.name].casts.keys() & {"input", "weight"} and is_stored(graph, node)
    ]


class _Assigner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.signal = graph, signal_values(graph)
        self.masked = masked_values(graph, self.signal)
        self.nodes = [node for node in graph.nodes if node.name in self.signal and slots_of(node)]
        self.choices = {node.name: Choice() for node in self.nodes}
        self.ruled: set[str] = set()  # the nodes whose rounding a rule has chosen
        self.narrow_caches: set[str] = set()  # the attention nodes that still have the base's float16

    def use_integers(self, integers: Integers, has_images: bool, carefully: bool) -> None:
        graph, weight = self.graph, Cast(integers.weights)
        for choice in self.choices.values():
            choice.rounding = integers.rounding
        layers = large_layers(graph)
        heads = dict.fromkeys(vocabulary_heads(graph, layers), Cast(integers.head_weights))
        proposed = {
            layer.name: {"input": Cast(integers.activations), "weight": heads.get(layer.weight, weight)}
            for layer in layers
        }
        for node in graph.nodes_of("embedding"):
            if len(graph.constants.get(node.weight, ())) > _TINY_TABLE_ROWS and not node.optional("gain"):
                is_tied = any(layer.weight == node.weight for layer in layers)
                is_refined = not is_tied and (carefully or integers.weights.grid.bits < 8)
                own = Cast(_FINE_TABLE) if is_refined and integers.weights == INT8_CHANNEL else weight
                proposed[node.name] = {"weight": heads.get(node.weight, own)}
                self.choices[node.name].rotate = is_refined
        pixels = Cast(UINT8_STATIC if has_images or integers.activations.is_static else UINT8_SAMPLE)
        for node in graph.nodes:
            if node.op == "conv" and not pixels.format.is_static and slides_over_padding(graph, node):
                continue  # a sequence's dynamic scale would depend on its padding
            if node.op in ("conv", "recurrent") and is_stored(graph, node):
                inputs = {"input": pixels} if node.has(Trait.GEMM) else {}
                if graph.constants[node.weight].shape[1] <= DEEPEST:
                    proposed[node.name] = {**inputs, "weight": Cast(integers.other_weights)}
        if pixels.format.is_static:
            proposed |= {name: {slot: pixels} for name, slot in shortcuts(graph, proposed.keys())}
        # Int8 attention takes its scales from all keys, through which a query would see those that are hidden from it.
        for node in graph.nodes_of("attention"):
            if not node.attrs["causal"] and not masks_in_bias(graph, node):
                proposed[node.name] = dict(INT8_CASTS)
        for name, casts in proposed.items():
            self.choices[name].casts, self.choices[name].tentative = casts, True

    def narrow_cache(self) -> None:
        self.narrow_caches = {node.name for node in self.graph.nodes_of("attention")}
        self.choices |= {name: Choice(dict(HALF_CASTS)) for name in self.narrow_caches}

    def _matches(self, rule: Rule) -> Iterator[Node]:
        for node in self.nodes:
            if is_in_modules(node.origin.module, rule) and (not rule.family or self._families(node) & set(rule.family)):
                yield node

    def _families(self, node: Node) -> set[str]:
        return set(_ATTENTION_PARTS) if node.op == "attention" else {family_of(node), node.kind}

    def _slots(self, node: Node, rule: Rule, slot: str) -> list[str]:
        """The node's slots that a rule means by `slot`. Only attention has other names for them."""
        if node.op == "attention":
            parts = [parts for family, parts in _ATTENTION_PARTS.items() if not rule.family or family in rule.family]
            return [inner for part in parts for inner in part.get(slot, ())]
        value = value_in(node, slot) if slot in slots_of(node) else None
        if value is None or value in self.masked or not self.graph.types[value].rank:
            return []
        is_work = value in self.signal or value in self.graph.constants
        return [slot] if is_work or (node.has(Trait.LAYER) and slot not in PARAMETER_SLOTS) else []

    def _is_masked_by(self, node: Node, rule: Rule) -> bool:
        wanted = node.has(Trait.GEMM) or (node.op == "embedding" and "embedding" in rule.family)
        return wanted and node.weight in self.graph.constants

    def _is_coarsened_by(self, node: Node, rule: Rule) -> bool:
        if node.op == "attention":
            return not rule.family or not _SOFTMAX_FAMILIES.isdisjoint(rule.family)
        return node.kind in COARSE_FORMS

    def check_softmax(self, rule: Rule, int8_attention: Collection[str]) -> None:
        nodes = [node for node in self._matches(rule) if self._is_coarsened_by(node, rule)]
        means_softmax = _SOFTMAX_FAMILIES.intersection(rule.family) or all(node.op == "attention" for node in nodes)
        if means_softmax and not any(node.name in int8_attention for node in nodes):
            raise OctavoError(
                "only int8 attention has a coarse softmax, and it matches none. An integer base makes attention int8 "
                "if it is not causal, has no casts from a rule, and keeps 30 dB on calibration data or built-in text."
            )

    def check_matches(self, rule: Rule) -> None:
        paths = {node.origin.module for node in self.nodes}
        for pattern in rule.module:
            if not any(is_within(path, pattern) for path in paths):
                raise OctavoError(f"no layer is in a module that matches {pattern!r}.{_suggest(pattern, paths)}")
        nodes = list(self._matches(rule))
        if not nodes:
            nearby = self._matches(Rule(rule.module or None, keep_float=True))
            present = ", ".join(sorted({family_of(node) for node in nearby})) or "none"
            raise OctavoError(f"it matches no layer. The families {'there' if rule.module else 'here'} are: {present}.")
        for slot, _ in rule.slots:
            if not any(self._slots(node, rule, slot) for node in nodes):
                have = {
                    name for node in nodes for name in (_MATMUL_SLOTS if node.op == "attention" else slots_of(node))
                }
                others = ", ".join(sorted(have - {slot}))
                raise OctavoError(f"none of the layers that it matches has a {slot} to cast. They have: {others}.")
        if rule.rounding and not any("weight" in slots_of(node) for node in nodes):
            raise OctavoError("none of the layers that it matches has a weight to round")
        for verb, switch in (("smooth", rule.smooth), ("rotate", rule.rotate)):
            if switch is not None and not any(node.op == "linear" for node in nodes):
                raise OctavoError(f"it matches no linear layer to {verb}")
        if rule.coarse is not None and not any(self._is_coarsened_by(node, rule) for node in nodes):
            raise OctavoError("it matches nothing that has a coarse form: a GELU, a SiLU or int8 attention's softmax")
        if rule.mask and not any(self._is_masked_by(node, rule) for node in nodes):
            raise OctavoError("it matches no linear layer to mask. To mask a table, add the family 'embedding'.")

    def apply(self, rule: Rule) -> None:
        for node in self._matches(rule):
            choice = self.choices[node.name]
            if rule.keep_float:
                choice.casts, choice.mask, choice.tentative, choice.coarse = {}, DENSE, False, False
            for slot, format in rule.slots:
                if node.name in self.narrow_caches and set(self._slots(node, rule, slot)) - {OUTPUT}:
                    self.narrow_caches.remove(node.name)  # a rule that casts inside attention says all that is cast
                    choice.withdraw()
                for node_slot in self._slots(node, rule, slot):
                    _fill(choice, node, node_slot, _fit_to_slot(format, slot, node_slot, node.op))
            if rule.mask and self._is_masked_by(node, rule):
                choice.mask = rule.mask
            if rule.rounding:
                choice.rounding = rule.rounding
                self.ruled.add(node.name)
            choice.smooth = choice.smooth if rule.smooth is None else rule.smooth
            if rule.rotate is not None and (node.op == "linear" or not rule.rotate):
                choice.rotate = rule.rotate
            if rule.coarse is not None and self._is_coarsened_by(node, rule):
                choice.coarse = rule.coarse


def _fill(choice: Choice, node: Node, slot: str, format: Format) -> None:
    if choice.tentative and slot not in _OUTSIDE_THE_GEMM:
        if node.op == "attention":  # its int8 casts only make sense together
            choice.withdraw()
        choice.tentative = False
    if format == SAME:
        choice.casts.pop(slot, None)
    else:
        choice.casts[slot] = Cast(format)


def _fit_to_slot(format: Format, slot: str, node_slot: str, op: str) -> Format:
    """Adapts a rule's format to a slot. A bare integer gets the usual scales, since whole numbers are never meant."""
    is_parameter = slot in PARAMETER_SLOTS
    if isinstance(format, Integer):
        per = "sample" if (op, slot) == ("conv", "input") else "token"
        format = Format.parse(f"{format}:{'channel' if is_parameter or slot == 'multiplier' else per}")
    if not isinstance(format, Scaled):
        return format
    if format.rows > 1 and (slot != "weight" or op == "norm"):
        raise OctavoError(
            f"{format} is for matrices of weights. For the {slot}, use '{format.grid}:group{format.per}'."
        )
    if is_parameter:
        return replace(format, static=False, per="channel" if format.per in ("token", "sample") else format.per)
    if format.per == "channel" and not format.static and slot != "multiplier":
        raise OctavoError(
            f"an activation's channels need fixed scales. Use '{format}:static', or '{format.grid}:token'."
        )
    if format.static and node_slot in ("product", "scores"):
        raise OctavoError("calibration cannot see attention's scores, so their cast cannot be static")
    if format.static and node_slot != OUTPUT and node_slot != slot and not format.whole_tensor:
        raise OctavoError(
            f"a static scale inside attention must be for the whole tensor: '{format.grid}:tensor:static'"
        )
    return format


def _suggest(pattern: str, paths: set[str]) -> str:
    around = {
        ".".join(parts[:end]) for parts in (path.split(".") for path in paths) for end in range(1, len(parts) + 1)
    }
    if any(is_within(path, f"*.{pattern}") for path in paths):
        return f" Did you mean '*.{pattern}'?"
    tails = {f"*.{path.rpartition('.')[2]}" for path in around if "." in path}
    some = ", ".join(sorted(filter(None, around), key=lambda path: (len(path), path))[:8])
    return did_you_mean(pattern, sorted(around | tails), 2) or f" Some are: {some or 'none, as it has no submodules'}."

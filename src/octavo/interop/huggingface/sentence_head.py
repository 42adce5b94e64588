"""Adds a sentence-transformers pipeline's pooling, Dense, LayerNorm and Normalize modules to a graph."""

from __future__ import annotations

import functools
import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from octavo.errors import OctavoError, unknown
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Graph, Input, Origin, Type
from octavo.interop.huggingface.repository import Repository
from octavo.interop.pytorch.importer.dtypes import to_numpy
from octavo.storage.task_settings import EMBEDDING, PROMPT_LENGTH, UNNORMALIZED

# Each mode, in the order that their results are joined, with its flag in older files.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "Sigmoid": "sigmoid", "SiLU": "silu"}
_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")


@dataclass(frozen=True)
class SentenceModule:
    kind: str
    path: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)


def default_pooling(config: Any) -> tuple[SentenceModule]:
    """The pooling that sentence-transformers chooses for a model that lists no modules."""
    architecture = (getattr(config, "architectures", None) or [""])[0]
    is_causal = architecture.endswith("ForCausalLM") and getattr(config, "is_causal", True)
    return (SentenceModule("Pooling", config={"pooling_mode": "lasttoken" if is_causal else "mean"}),)


def read_modules(repository: Repository, listing: Any) -> list[SentenceModule]:
    """The modules of a modules.json, of which the first is the transformer."""
    if not isinstance(listing, list) or not all(isinstance(entry, dict) and "type" in entry for entry in listing):
        raise OctavoError(f"modules.json in {repository.name} is not a list of modules")
    modules = []
    for entry in listing:
        kind, path = entry["type"].rpartition(".")[2], entry.get("path", "")
        if not entry["type"].startswith("sentence_transformers.") or kind not in _KINDS:
            raise OctavoError(
                f"modules.json names the module {entry['type']!r}, which Octavo lacks. It has: {', '.join(_KINDS)}."
            )
        config = repository.json(
            posixpath.join(path, "sentence_bert_config.json" if kind == "Transformer" else "config.json")
        )
        if config is None and kind in ("Pooling", "Dense"):
            raise OctavoError(f"the {kind} module of {repository.name} has no {path}/config.json")
        tensors = repository.weights(path) if kind in ("Dense", "LayerNorm") else {}
        weights = {name: to_numpy(tensor) for name, tensor in tensors.items()}
        modules.append(SentenceModule(kind, path, config or {}, weights))
    if [module.kind == "Transformer" for module in modules] != [True] + [False] * (len(modules) - 1):
        raise OctavoError(f"modules.json in {repository.name} must start with its one Transformer module")
    return modules


def pooling_modes(config: dict[str, Any]) -> tuple[str, ...]:
    flagged = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    listed = config.get("pooling_mode") or [mode for mode, flag in _MODES.items() if flag in flagged] or "mean"
    modes = (listed,) if isinstance(listed, str) else tuple(listed)
    for name in [*modes, *(flag for flag in flagged if flag not in _MODES.values())]:
        if name not in _MODES:
            raise unknown("pooling mode", name, _MODES)
    return modes


def add_embedding_output(graph: Graph, modules: Sequence[SentenceModule]) -> Graph:
    builder = Builder.extending(graph)
    value = next(iter(graph.outputs.values()))
    outputs: dict[str, str] = {}
    for module in modules:
        outputs = {UNNORMALIZED: value} if module.kind == "Normalize" else {}
        is_per_token = builder.types[value].rank == 3
        for key in ("module_input_name", "module_output_name"):
            if module.config.get(key) not in (None, "sentence_embedding"):
                raise OctavoError(
                    f"the module {module.path!r} works on {module.config[key]!r}, not the sentence embedding"
                )
        if module.kind != "Dropout" and is_per_token != (module.kind == "Pooling"):
            raise OctavoError(
                f"the {module.kind} module cannot take {builder.types[value]}: pooling must come first, and once"
            )
        name = module.path or module.kind.lower()
        try:
            value = builder.compose(
                builder.fresh_name(name),
                Origin(name, module.kind),
                functools.partial(_BUILDERS[module.kind], builder, module, value),
            )
        except KeyError as error:
            raise OctavoError(f"the module {name!r} lacks the weight {error}") from None
    if builder.types[value].rank != 2:
        raise OctavoError(f"an embedding must be [batch, features], but this model gives {builder.types[value]}")
    extra_inputs = tuple(name for name in builder.inputs if name not in graph.inputs)
    return builder.successor_to(graph, extra_inputs=extra_inputs, extra_outputs={EMBEDDING: value, **outputs})


def _pool(b: Builder, module: SentenceModule, tokens: str) -> str:
    batch, length, width = b.shape(tokens)
    has_mask = "attention_mask" in b.inputs
    real = (
        b.reshape(b.convert("attention_mask", "bool"), (batch, length, 1))
        if has_mask
        else b.broadcast(b.scalar(True, "bool"), (batch, length, 1))
    )
    pooled, columns = real, b.reshape(b.range(length), (1, length, 1))
    if not module.config.get("include_prompt", True):
        prompt_length = b.input(PROMPT_LENGTH, Input(Type("int64", (batch,)), default=0))
        pooled = b.apply("and", real, b.apply("less_equal", b.reshape(prompt_length, (batch, 1, 1)), columns))

    def masked(fill: float, keep: str = pooled) -> str:
        # Selecting with the mask itself is what proves to the runtime that padding is ignored.
        values = b.apply("where", real, tokens, fill)
        return values if keep == real else b.apply("where", keep, values, fill)

    def total(values: str) -> str:
        return b.reduce("sum", values, 1)

    def one_token(column: str) -> str:
        return total(masked(0, b.apply("equal", columns, column)))

    def pool(mode: str) -> str:
        counted = b.convert(pooled, "float32")
        if mode == "cls":
            return (
                b.slice(tokens, 1, 0, 1)
                if pooled == real
                else one_token(b.reduce("min", b.apply("where", pooled, columns, 2**31), 1))
            )
        if mode == "lasttoken":
            return one_token(b.reduce("max", b.apply("where", pooled, columns, -1), 1))
        if mode == "max":
            return b.reduce("max", masked(-math.inf), 1)
        if mode == "weightedmean":
            weights = b.apply("mul", counted, b.convert(b.apply("add", columns, 1), "float32"))
            return b.apply("div", total(b.apply("mul", masked(0), weights)), b.apply("maximum", total(weights), 1e-9))
        count = b.apply("maximum", total(counted), 1e-9)
        return b.apply("div", total(masked(0)), count if mode == "mean" else b.apply("sqrt", count))

    parts = [b.reshape(pool(mode), (batch, width)) for mode in pooling_modes(module.config)]
    return parts[0] if len(parts) == 1 else b.emit("concat", *parts, axis=1)


def _weight(b: Builder, module: SentenceModule, name: str) -> str:
    return b.constant(module.weights[name], f"{module.path}.{name}")


def _dense(b: Builder, module: SentenceModule, x: str) -> str:
    spelled = module.config.get("activation_function", "torch.nn.Tanh")
    activation = spelled.rpartition(".")[2]
    if not spelled.startswith("torch.") or activation not in _ACTIVATIONS:
        raise unknown(f"activation in the module {module.path!r}", spelled, _ACTIVATIONS)
    bias = _weight(b, module, "linear.bias") if module.config.get("bias", True) else None
    y = b.emit("linear", x, _weight(b, module, "linear.weight"), bias)
    if function := _ACTIVATIONS[activation]:
        y = b.apply(function, y)
    if module.config.get("use_residual"):
        y = b.apply(
            "add",
            y,
            x if b.shape(x) == b.shape(y) else b.emit("linear", x, _weight(b, module, "residual.weight"), None),
        )
    return y


def _layer_norm(b: Builder, module: SentenceModule, x: str) -> str:
    return b.emit(
        "norm", x, _weight(b, module, "norm.weight"), _weight(b, module, "norm.bias"), epsilon=1e-5, centre=True
    )


def _normalize(b: Builder, module: SentenceModule, x: str) -> str:
    return b.apply("div", x, b.apply("maximum", b.apply("sqrt", b.reduce("sum", b.apply("mul", x, x), 1)), 1e-12))


_BUILDERS = {
    "Pooling": _pool,
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
    "Dropout": lambda b, module, x: x,
}

"""Adds the modules that follow a sentence-transformers model's first, such as pooling and Dense, to its graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from octavo.errors import OctavoError, unknown
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Graph, Input, Origin, Type
from octavo.interop.huggingface.sentence_files import LOGITS, MASK, SENTENCE, TOKENS, SentenceModule, pooling_modes
from octavo.interop.huggingface.unread import report_weights
from octavo.interop.pytorch.importer.dtypes import to_numpy
from octavo.storage.task_settings import EMBEDDING, PROMPT_LENGTH, SCORES, TOKEN_VECTORS, UNNORMALIZED

_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "Sigmoid": "sigmoid", "SiLU": "silu"}
_FIXED_FEATURES = {
    "Pooling": (TOKENS, SENTENCE),
    "SpladePooling": (TOKENS, SENTENCE),
    "LogitScore": (LOGITS, SCORES),
    MASK: (TOKENS, TOKENS),
}
_SPLADE_LOGARITHMS = {"relu": 1, "log1p_relu": 2}


def add_head(graph: Graph, features: dict[str, str], modules: Sequence[SentenceModule], wanted: str) -> Graph:
    """The graph with the feature `wanted` as an extra output. `features` are those that its outputs are."""
    builder, features, unnormalized = Builder.extending(graph), dict(features), {}
    for module in modules:
        name = module.path or module.kind.lower()
        source, target = _FIXED_FEATURES.get(module.kind, (module.input, None))
        target = target or module.config.get("module_output_name") or source
        if source not in features and module.kind == "Normalize":  # which the library passes over
            continue
        if source not in features:
            raise OctavoError(f"the {module.kind} module {name!r} reads {source!r}, which no module before it gives")
        value, weights = features[source], _weights_of(module)
        build = functools.partial(_BUILDERS[module.kind], builder, module, value, weights)
        try:
            features[target] = builder.compose(builder.fresh_name(name), Origin(name, module.kind), build)
        except KeyError as error:
            raise OctavoError(f"the module {name!r} lacks the weight {error}") from None
        report_weights(f"the module {name!r}", weights)
        if module.kind == "Normalize":
            unnormalized[features[target]] = value
    axes = ("batch", "tokens", "features") if wanted == TOKENS else ("batch", "features")
    if wanted not in features or builder.types[features[wanted]].rank != len(axes):
        given = ", ".join(f"{name} {builder.types[value]}" for name, value in features.items())
        raise OctavoError(f"the model must give {wanted} as [{', '.join(axes)}], but its modules give: {given}")
    value = features[wanted]
    outputs = {{SCORES: SCORES, SENTENCE: EMBEDDING, TOKENS: TOKEN_VECTORS}[wanted]: value}
    if wanted == SENTENCE and value in unnormalized:
        outputs[UNNORMALIZED] = unnormalized[value]
    if wanted == SENTENCE and features.get(TOKENS) not in (None, next(iter(graph.outputs.values()))):
        outputs[TOKEN_VECTORS] = features[TOKENS]
    extra_inputs = tuple(name for name in builder.inputs if name not in graph.inputs)
    return builder.successor_to(graph, extra_inputs=extra_inputs, extra_outputs=outputs)


def truncate_embedding(graph: Graph, width: int) -> Graph:
    """Keeps an embedding's first values, as a Matryoshka model's `truncate_dim` does. They are not normalized again."""
    builder, outputs = _shortening(graph), {**graph.extra_outputs}
    outputs.pop(UNNORMALIZED, None)
    outputs[EMBEDDING] = builder.slice(outputs[EMBEDDING], 1, 0, width)
    return builder.successor_to(graph, extra_outputs=outputs)


def truncate_tokens(graph: Graph, width: int) -> Graph:
    """The same for a multi-vector model, whose vectors are then normalized."""
    builder = _shortening(graph)
    value = _unit_length(builder, builder.slice(graph.extra_outputs[TOKEN_VECTORS], 2, 0, width))
    return builder.successor_to(graph, extra_outputs={TOKEN_VECTORS: value})


def _shortening(graph: Graph) -> Builder:
    builder = Builder.extending(graph)
    builder.stand_for("truncation", Origin("truncation", "Truncation"))
    return builder


def _weights_of(module: SentenceModule) -> dict[str, Array]:
    if module.kind not in ("Dense", "LayerNorm") or module.repository is None:
        return {}
    saved = module.repository.weights(module.path)
    return {name: to_numpy(saved[name]) for name in saved if name in (module.only_weights or saved)}


def _real_tokens(b: Builder, tokens: str) -> str:
    """The mask, as [batch, tokens, 1]."""
    if b.types[tokens].rank != 3:
        raise OctavoError(f"pooling takes [batch, tokens, features], but this model gives {b.types[tokens]}")
    shape = (*b.shape(tokens)[:2], 1)
    if "attention_mask" not in b.inputs:
        return b.filled(True, "bool", shape)
    return b.reshape(b.convert("attention_mask", "bool"), shape)


def _splade(b: Builder, module: SentenceModule, logits: str, weights: dict[str, Array]) -> str:
    """Pools log(1 + relu(logits)). That never falls, so a maximum is taken first, and it is applied to that alone."""
    strategy, activation = (
        module.config.get("pooling_strategy", "max"),
        module.config.get("activation_function", "relu"),
    )
    if strategy not in ("max", "sum"):
        raise unknown("pooling strategy", strategy, ("max", "sum"))
    if activation not in list(_SPLADE_LOGARITHMS):
        raise unknown("activation of SpladePooling", activation, _SPLADE_LOGARITHMS)

    def saturated(values: str) -> str:
        values = b.apply("relu", values)
        for _ in range(_SPLADE_LOGARITHMS[activation]):
            values = b.apply("log", b.apply("add", values, 1))
        return values

    real = _real_tokens(b, logits)
    if strategy == "max":
        pooled = saturated(b.reduce("max", b.apply("where", real, logits, -math.inf), 1))
    else:
        pooled = b.reduce("sum", b.apply("where", real, saturated(logits), 0), 1)
    return b.reshape(pooled, b.shape(logits)[::2])


def _pool(b: Builder, module: SentenceModule, tokens: str, weights: dict[str, Array]) -> str:
    real = _real_tokens(b, tokens)
    batch, length, width = b.shape(tokens)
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
            by_place = b.apply("mul", counted, b.convert(b.apply("add", columns, 1), "float32"))
            return b.apply("div", total(b.apply("mul", masked(0), by_place)), b.apply("maximum", total(by_place), 1e-9))
        count = b.apply("maximum", total(counted), 1e-9)
        return b.apply("div", total(masked(0)), count if mode == "mean" else b.apply("sqrt", count))

    parts = [b.reshape(pool(mode), (batch, width)) for mode in pooling_modes(module.config)]
    return parts[0] if len(parts) == 1 else b.emit("concat", *parts, axis=1)


def _take(b: Builder, module: SentenceModule, weights: dict[str, Array], name: str) -> str:
    """A weight as a constant. Those that are left at the end were not used."""
    return b.constant(weights.pop(name), f"{module.path}.{name}".lstrip("."))


def _logit_score(b: Builder, module: SentenceModule, logits: str, weights: dict[str, Array]) -> str:
    """The last token's logit for yes, less that for no. Loading has cut the head down to those."""
    last = _pool(b, replace(module, config={"pooling_mode": "lasttoken"}), logits, weights)
    return last if b.shape(last)[1] == 1 else b.apply("sub", b.slice(last, 1, 0, 1), b.slice(last, 1, 1, 1))


def _dense(b: Builder, module: SentenceModule, x: str, weights: dict[str, Array]) -> str:
    spelled = module.config.get("activation_function", "torch.nn.Tanh") or "torch.nn.Identity"
    activation = spelled.rpartition(".")[2]
    if not spelled.startswith("torch.") or activation not in _ACTIVATIONS:
        raise unknown(f"activation in the module {module.path!r}", spelled, _ACTIVATIONS)
    bias = _take(b, module, weights, "linear.bias") if module.config.get("bias", True) else None
    y = b.emit("linear", x, _take(b, module, weights, "linear.weight"), bias)
    if function := _ACTIVATIONS[activation]:
        y = b.apply(function, y)
    if module.config.get("use_residual"):
        y = b.apply(
            "add",
            y,
            x if b.shape(x) == b.shape(y) else b.emit("linear", x, _take(b, module, weights, "residual.weight"), None),
        )
    return y


def _layer_norm(b: Builder, module: SentenceModule, x: str, weights: dict[str, Array]) -> str:
    return b.emit(
        "norm",
        x,
        _take(b, module, weights, "norm.weight"),
        _take(b, module, weights, "norm.bias"),
        epsilon=1e-5,
        centre=True,
    )


def _unit_length(b: Builder, x: str) -> str:
    return b.apply(
        "div", x, b.apply("maximum", b.apply("sqrt", b.reduce("sum", b.apply("mul", x, x), b.types[x].rank - 1)), 1e-12)
    )


_BUILDERS = {
    "Pooling": _pool,
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda b, module, x, weights: _unit_length(b, x),
    "SpladePooling": _splade,
    MASK: lambda b, module, x, weights: x,  # the task drops those tokens
    "Dropout": lambda b, module, x, weights: x,
    "LogitScore": _logit_score,
}

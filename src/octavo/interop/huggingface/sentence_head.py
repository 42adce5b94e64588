"""Adds the modules that follow a sentence-transformers model's first, such as pooling and Dense, to its graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from octavo.errors import OctavoError, unknown
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Graph, Input, Origin, Type
from octavo.interop.huggingface.sentence_files import SentenceModule, pooling_modes
from octavo.interop.huggingface.unread import report_weights
from octavo.interop.pytorch.importer.dtypes import to_numpy
from octavo.storage.task_settings import EMBEDDING, PROMPT_LENGTH, SCORES, UNNORMALIZED

# The library passes a dict of features from module to module. These are its keys.
TOKENS, SENTENCE, LOGITS = "token_embeddings", "sentence_embedding", "causal_logits"

_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "Sigmoid": "sigmoid", "SiLU": "silu"}
_FIXED_FEATURES = {"Pooling": (TOKENS, SENTENCE), "LogitScore": (LOGITS, SCORES)}


def add_head(graph: Graph, features: dict[str, str], modules: Sequence[SentenceModule], wanted: str) -> Graph:
    """The graph with the feature `wanted` as an extra output. `features` are those that its outputs are."""
    builder, features, unnormalized = Builder.extending(graph), dict(features), {}
    for module in modules:
        name = module.path or module.kind.lower()
        source, target = _FIXED_FEATURES.get(module.kind, (module.config.get("module_input_name") or SENTENCE, None))
        target = target or module.config.get("module_output_name") or source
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
    if wanted not in features or builder.types[features[wanted]].rank != 2:
        given = ", ".join(f"{name} {builder.types[value]}" for name, value in features.items())
        raise OctavoError(f"the model must give {wanted} as [batch, features], but its modules give: {given}")
    value = features[wanted]
    outputs = {SCORES: value} if wanted == SCORES else {EMBEDDING: value}
    if wanted == SENTENCE and value in unnormalized:
        outputs[UNNORMALIZED] = unnormalized[value]
    extra_inputs = tuple(name for name in builder.inputs if name not in graph.inputs)
    return builder.successor_to(graph, extra_inputs=extra_inputs, extra_outputs=outputs)


def truncate_embedding(graph: Graph, width: int) -> Graph:
    """Keeps an embedding's first values, as a Matryoshka model's `truncate_dim` does. They are not normalized again."""
    builder, value = Builder.extending(graph), graph.extra_outputs[EMBEDDING]
    builder.stand_for("truncation", Origin("truncation", "Truncation"))
    return builder.successor_to(graph, extra_outputs={EMBEDDING: builder.slice(value, 1, 0, width)})


def _weights_of(module: SentenceModule) -> dict[str, Array]:
    if module.kind not in ("Dense", "LayerNorm") or module.repository is None:
        return {}
    return {name: to_numpy(tensor) for name, tensor in module.repository.weights(module.path).items()}


def _pool(b: Builder, module: SentenceModule, tokens: str, weights: dict[str, Array]) -> str:
    if b.types[tokens].rank != 3:
        raise OctavoError(f"pooling takes [batch, tokens, features], but this model gives {b.types[tokens]}")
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
            by_place = b.apply("mul", counted, b.convert(b.apply("add", columns, 1), "float32"))
            return b.apply("div", total(b.apply("mul", masked(0), by_place)), b.apply("maximum", total(by_place), 1e-9))
        count = b.apply("maximum", total(counted), 1e-9)
        return b.apply("div", total(masked(0)), count if mode == "mean" else b.apply("sqrt", count))

    parts = [b.reshape(pool(mode), (batch, width)) for mode in pooling_modes(module.config)]
    return parts[0] if len(parts) == 1 else b.emit("concat", *parts, axis=1)


def _take(b: Builder, module: SentenceModule, weights: dict[str, Array], name: str) -> str:
    """A weight as a constant. Those that are left at the end were not used."""
    return b.constant(weights.pop(name), f"{module.path}.{name}")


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


def _normalize(b: Builder, module: SentenceModule, x: str, weights: dict[str, Array]) -> str:
    return b.apply(
        "div", x, b.apply("maximum", b.apply("sqrt", b.reduce("sum", b.apply("mul", x, x), b.types[x].rank - 1)), 1e-12)
    )


_BUILDERS = {
    "Pooling": _pool,
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
    "Dropout": lambda b, module, x, weights: x,
    "LogitScore": _logit_score,
}

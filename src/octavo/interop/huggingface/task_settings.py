"""Fills in what each task's `predict` needs, as transformers and sentence-transformers would read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from octavo.errors import OctavoError, positive_integer, unknown
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Graph, Origin
from octavo.interop.huggingface.sentence_head import add_embedding_output, default_pooling, pooling_modes
from octavo.interop.huggingface.text_model import Checkpoint
from octavo.interop.huggingface.tokenizer import tokenizer_settings
from octavo.storage.task_settings import IMAGE_TASKS, TaskSettings, check_task_fits

_RERANKER_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid"}


def prepare_for_text(
    graph: Graph, checkpoint: Checkpoint, prompts: Mapping[str, str] | None, max_length: int | None
) -> tuple[Graph, TaskSettings]:
    config, task = checkpoint.config, checkpoint.task
    if task in IMAGE_TASKS:
        raise OctavoError(f"{checkpoint.name} takes text, so it cannot do {task}")
    transformer = checkpoint.sentence_modules[0].config if checkpoint.sentence_modules else {}
    settings = tokenizer_settings(checkpoint.tokenizer, transformer.get("do_lower_case", False))
    graph = _with_start_and_end(graph) if task == "question-answering" else graph
    check_task_fits(graph, task)
    settings = replace(
        settings,
        task=task,
        max_length=_max_length(graph, config, transformer.get("max_seq_length") or settings.max_length, max_length),
        prompts=_prompts(checkpoint, prompts),
        default_prompt=checkpoint.sentence_config.get("default_prompt_name"),
    )
    if settings.default_prompt is not None and settings.default_prompt not in settings.prompts:
        raise unknown("default prompt", settings.default_prompt, settings.prompts)

    output = graph.types[next(iter(graph.outputs.values()))]
    if task == "embedding":
        modules = checkpoint.sentence_modules[1:] or (default_pooling(config) if output.rank == 3 else ())
        modes = [mode for module in modules if module.kind == "Pooling" for mode in pooling_modes(module.config)]
        normalized = bool(modules) and modules[-1].kind == "Normalize"
        return add_embedding_output(graph, modules), replace(settings, pooling=tuple(modes), normalized=normalized)
    if task == "fill-mask" and settings.mask_id is None:
        raise OctavoError("fill-mask needs a tokenizer with a mask token")
    if task in ("text-classification", "token-classification", "rerank"):
        labels = class_labels(graph, config)
        count = len(labels)
        if task == "rerank" and count != 1:
            raise OctavoError(
                f"a reranker gives one score, but this model has {count} labels. Use text-classification."
            )
        return graph, replace(settings, labels=labels, activation=_activation(checkpoint, config, count))
    return graph, settings


def class_labels(graph: Graph, config: Any) -> tuple[str, ...]:
    count = sizes.evaluate(graph.types[next(iter(graph.outputs.values()))].shape[-1], {})
    named = getattr(config, "id2label", None) or {}
    named = named if len(named) == count else {}  # a wrapper may have put its own head on
    return tuple(str(named.get(index, f"LABEL_{index}")) for index in range(count))


def _with_start_and_end(graph: Graph) -> Graph:
    """Splits logits that come as one [batch, tokens, 2] tensor."""
    logits = next(iter(graph.outputs.values()))
    if graph.types[logits].shape[2:] != (2,):
        return graph
    builder = Builder.extending(graph)
    builder.stand_for("logits", Origin())
    parts = [builder.reshape(builder.slice(logits, 2, place, 1), builder.shape(logits)[:2]) for place in (0, 1)]
    return builder.successor_to(graph, outputs=dict(zip(("start_logits", "end_logits"), parts, strict=True)))


def _max_length(graph: Graph, config: Any, declared: int | None, asked: int | None) -> int | None:
    hard = graph.limits["tokens"].most if "tokens" in graph.limits else None
    if asked is None:
        positions = getattr(config, "max_position_embeddings", None)
        return min(
            (limit for limit in (hard, declared, positions) if isinstance(limit, int) and limit > 0), default=None
        )
    if positive_integer("max_length", asked) > (hard or asked):
        raise OctavoError(f"max_length is {asked}, but the model takes at most {hard} tokens")
    return int(asked)


def _prompts(checkpoint: Checkpoint, added: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(added, Mapping | None) or not all(
        isinstance(text, str) for pair in (added or {}).items() for text in pair
    ):
        raise OctavoError('prompts must map names to text, such as {"query": "query: "}')
    own = {name: text or "" for name, text in (checkpoint.sentence_config.get("prompts") or {}).items()}
    return own | dict(added or {})


def _activation(checkpoint: Checkpoint, config: Any, labels: int) -> str:
    if checkpoint.task == "rerank":
        spelled = (
            checkpoint.sentence_config.get("activation_fn")
            or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
            or getattr(config, "sbert_ce_default_activation_function", None)
            or "Sigmoid"
        )
        if spelled.rpartition(".")[2] not in _RERANKER_ACTIVATIONS:
            raise unknown("reranker activation", spelled, _RERANKER_ACTIVATIONS)
        return _RERANKER_ACTIVATIONS[spelled.rpartition(".")[2]]
    problem = getattr(config, "problem_type", None) if checkpoint.task == "text-classification" else None
    return class_activation(problem, labels)


def class_activation(problem: str | None, labels: int) -> str:
    if problem == "regression":
        return "none"
    return "sigmoid" if problem == "multi_label_classification" or labels == 1 else "softmax"

"""Fills in what each task's `predict` needs, as transformers and sentence-transformers would read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from octavo.errors import OctavoError, positive_integer, unknown
from octavo.graph import sizes
from octavo.graph.ir import Graph
from octavo.interop.huggingface.sentence_head import add_embedding_output, default_pooling, pooling_modes
from octavo.interop.huggingface.text_model import Checkpoint
from octavo.interop.huggingface.tokenizer import tokenizer_settings
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.registry import task_class
from octavo.tasks.task import Role, Task

_RERANKER_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid"}


def prepare_for_text(
    graph: Graph, checkpoint: Checkpoint, prompts: Mapping[str, str] | None, max_length: int | None
) -> tuple[Graph, TaskSettings]:
    config, task = checkpoint.config, checkpoint.task
    kind = task_class(task)
    if kind.takes_images:
        raise OctavoError(f"{checkpoint.name} takes text, so it cannot do {task}")
    transformer = checkpoint.sentence_modules[0].config if checkpoint.sentence_modules else {}
    settings = tokenizer_settings(checkpoint.tokenizer, transformer.get("do_lower_case", False))
    graph = kind.adapted(graph)
    kind.check_graph(graph)
    settings = replace(
        settings,
        task=task,
        max_length=_max_length(graph, config, transformer.get("max_seq_length") or settings.max_length, max_length),
        prompts=_prompts(checkpoint, prompts),
        default_prompt=checkpoint.sentence_config.get("default_prompt_name"),
        labels=class_labels(graph, config) if kind.has_labels else (),
    )
    if settings.default_prompt is not None and settings.default_prompt not in settings.prompts:
        raise unknown("default prompt", settings.default_prompt, settings.prompts)
    kind.check_imported(settings)

    if kind.pools:
        output = graph.types[next(iter(graph.outputs.values()))]
        modules = checkpoint.sentence_modules[1:] or (default_pooling(config) if output.rank == 3 else ())
        modes = [mode for module in modules if module.kind == "Pooling" for mode in pooling_modes(module.config)]
        normalized = bool(modules) and modules[-1].kind == "Normalize"
        return add_embedding_output(graph, modules), replace(settings, pooling=tuple(modes), normalized=normalized)
    if kind.role is Role.RERANKER:
        return graph, replace(settings, activation=_reranker_activation(checkpoint))
    if kind.has_labels:
        return graph, replace(settings, activation=class_activation(kind, config, len(settings.labels)))
    return graph, settings


def class_labels(graph: Graph, config: Any) -> tuple[str, ...]:
    count = sizes.evaluate(graph.types[next(iter(graph.outputs.values()))].shape[-1], {})
    named = getattr(config, "id2label", None) or {}
    named = named if len(named) == count else {}  # a wrapper may have put its own head on
    return tuple(str(named.get(index, f"LABEL_{index}")) for index in range(count))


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
    declared = {name: text or "" for name, text in (checkpoint.sentence_config.get("prompts") or {}).items()}
    return declared | dict(added or {})


def _reranker_activation(checkpoint: Checkpoint) -> str:
    spelled = (
        checkpoint.sentence_config.get("activation_fn")
        or (getattr(checkpoint.config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(checkpoint.config, "sbert_ce_default_activation_function", None)
        or "Sigmoid"
    )
    if spelled.rpartition(".")[2] not in _RERANKER_ACTIVATIONS:
        raise unknown("reranker activation", spelled, _RERANKER_ACTIVATIONS)
    return _RERANKER_ACTIVATIONS[spelled.rpartition(".")[2]]


def class_activation(kind: type[Task], config: Any, labels: int) -> str:
    problem = getattr(config, "problem_type", None) if kind.has_problem_type else None
    if problem == "regression":
        return "none"
    return "sigmoid" if problem == "multi_label_classification" or labels == 1 else "softmax"

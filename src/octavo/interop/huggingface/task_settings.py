"""Fills in what each task's `predict` needs, as transformers and sentence-transformers would read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.errors import OctavoError, positive_integer, unknown
from octavo.graph import sizes
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Graph
from octavo.graph.patterns import producer
from octavo.interop.huggingface import colbert
from octavo.interop.huggingface.checkpoint import Checkpoint, reranker_activation_in
from octavo.interop.huggingface.decoder_heads import NO_PAD
from octavo.interop.huggingface.processing import with_processing
from octavo.interop.huggingface.sentence_files import (
    LOGITS,
    MASK,
    SENTENCE,
    SPARSE_STATIC,
    STATIC,
    TOKENS,
    default_pooling,
    pooling_modes,
    splade_pipeline,
)
from octavo.interop.huggingface.sentence_head import add_head, truncate_embedding, truncate_tokens
from octavo.interop.huggingface.tokenizer import tokenizer_settings
from octavo.interop.huggingface.towers import TextTower, Tower
from octavo.interop.huggingface.unread import warn
from octavo.interop.judge import pooled_output
from octavo.storage.task_settings import EMBEDDING, SCORES, TOKEN_VECTORS, UNNORMALIZED, Expansion, TaskSettings
from octavo.tasks.registry import task_class
from octavo.tasks.task import Role, Task
from octavo.tasks.zero_shot import ZeroShotText

_RERANKER_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_SIGLIP_LENGTH = 64
_FIRST_FEATURES = {"sequence-classification": SCORES, "text-generation": LOGITS}


def prepare_for_text(
    graph: Graph, checkpoint: Checkpoint, prompts: Mapping[str, str] | None, max_length: int | None
) -> tuple[Graph, TaskSettings]:
    config, task, pipeline = checkpoint.config, checkpoint.task, checkpoint.pipeline
    kind = task_class(task)
    if kind.takes_images:
        raise OctavoError(f"{checkpoint.name} takes text, so it cannot do {task}")
    graph = kind.adapted(graph)
    if kind.has_labels and pipeline.head:
        graph = add_head(graph, _first_features(graph, checkpoint), pipeline.head, SCORES)
    kind.check_graph(graph)
    settings = _with_tokenization(graph, checkpoint, max_length)
    settings = replace(
        settings,
        prompts=_prompts(checkpoint, prompts),
        default_prompt=pipeline.config.get("default_prompt_name"),
        labels=class_labels(graph, kind, None if pipeline.head else config) if kind.has_labels else (),
    )
    if settings.default_prompt not in (None, *settings.prompts, *kind.implied_prompts):
        raise unknown("default prompt", settings.default_prompt, settings.prompts)
    kind.check_imported(settings)

    if kind.embeds:
        settings = _with_search_settings(graph, checkpoint, settings, max_length)
    if kind.role is Role.MULTI_VECTOR:
        return _with_token_vectors(graph, checkpoint, settings)
    if kind.pools:
        return with_embedding(graph, checkpoint, settings)
    if kind.role is Role.CLASSIFIER:
        spelled = _spelled_activation(checkpoint)
        settings = replace(settings, saved_activation=spelled and _RERANKER_ACTIVATIONS.get(spelled, spelled))
    if kind.role is Role.RERANKER:
        return graph, replace(settings, activation=_saved_activation(checkpoint) or "sigmoid")
    if pipeline.is_cross_encoder and (saved := _saved_activation(checkpoint)) not in (None, "none"):
        return graph, replace(settings, activation=saved)
    if kind.has_labels:
        return graph, replace(settings, activation=class_activation(kind, config, len(settings.labels)))
    return graph, settings


def _with_tokenization(graph: Graph, checkpoint: Checkpoint, max_length: int | None) -> TaskSettings:
    """The settings that turn a text into ids."""
    config, pipeline, kind = checkpoint.config, checkpoint.pipeline, task_class(checkpoint.task)
    settings = tokenizer_settings(checkpoint.tokenizer, pipeline.first.config.get("do_lower_case", False))
    if (saved := pipeline.first.config.get("max_seq_length")) is not None:
        saved = positive_integer(f"max_seq_length of {checkpoint.name}", saved)
    saved = pipeline.options("processor_kwargs").get("model_max_length") or saved
    # A classifier that finds its last token by the pad id must be padded with that one.
    pad_id = getattr(config, "pad_token_id", None) if hasattr(checkpoint.model, "score") else None
    settings = replace(
        settings,
        task=checkpoint.task,
        max_length=saved or _least(settings.max_length, getattr(config, "max_position_embeddings", None)),
        pad_id=settings.pad_id if pad_id in (None, NO_PAD) else pad_id,
        adds_special_tokens=pipeline.first.kind not in (STATIC, SPARSE_STATIC),
        truncation="only_first" if kind is ZeroShotText else settings.truncation,  # as in transformers' pipeline
        drops_empty_pair=kind.role is Role.CLASSIFIER and not pipeline.is_cross_encoder,
    )
    reads_as_library = kind.embeds or kind.role is Role.RERANKER or pipeline.is_cross_encoder
    if reads_as_library and pipeline.first.kind != SPARSE_STATIC:
        settings = with_processing(settings, checkpoint.name, pipeline, checkpoint.tokenizer, config)
    hard = graph.limits["tokens"].most if "tokens" in graph.limits else None
    if max_length is not None and positive_integer("max_length", max_length) > (hard or max_length):
        raise OctavoError(f"max_length is {max_length}, but the model takes at most {hard} tokens")
    return replace(settings, max_length=_least(hard, settings.max_length) if max_length is None else int(max_length))


def _with_search_settings(
    graph: Graph, checkpoint: Checkpoint, settings: TaskSettings, max_length: int | None
) -> TaskSettings:
    """An embedder's settings for queries and documents, and for comparing them. `max_length` is the caller's."""
    pipeline, saved, tower = checkpoint.pipeline, checkpoint.pipeline.first.config, checkpoint.model
    hard = graph.limits["tokens"].most if "tokens" in graph.limits else None
    lengths = {
        route: _least(length, hard, max_length) or length for route, length in colbert.route_lengths(saved).items()
    }
    expansion = colbert.query_expansion(checkpoint.name, saved, checkpoint.tokenizer)
    if isinstance(tower, TextTower) and tower.is_siglip:
        length = _least(tokenizer_settings(checkpoint.tokenizer).max_length, hard) or _SIGLIP_LENGTH
        expansion = Expansion(settings.pad_id, length, is_attended=not tower.takes_mask, only_queries=False)
    if expansion and settings.chat:
        raise OctavoError(f"{checkpoint.name} has both a chat template and query expansion, which cannot go together")
    most = pipeline.config.get("max_active_dims") if task_class(checkpoint.task).role is Role.SPARSE else None
    return replace(
        settings,
        route_lengths=lengths,
        expansion=expansion,
        max_active_dims=None if most is None else positive_integer("max_active_dims", most),
        similarity=pipeline.config.get("similarity_fn_name"),
    )


def _with_token_vectors(graph: Graph, checkpoint: Checkpoint, settings: TaskSettings) -> tuple[Graph, TaskSettings]:
    pipeline = checkpoint.pipeline
    graph = add_head(graph, _first_features(graph, checkpoint), pipeline.head, TOKENS)
    last = [module for module in pipeline.head if module.kind != MASK][-1:]
    settings = replace(
        settings,
        token_filter=colbert.token_filter(pipeline, checkpoint.tokenizer),
        normalized=any((module.kind, module.input) == ("Normalize", TOKENS) for module in last),
    )
    if (width := _saved_width(graph, checkpoint, TOKEN_VECTORS)) is None:
        return graph, settings
    return truncate_tokens(graph, width), replace(settings, normalized=True, is_shortened=True)


def _saved_width(graph: Graph, checkpoint: Checkpoint, output: str) -> int | None:
    """A Matryoshka model's `truncate_dim`, if that is less than all."""
    width, whole = checkpoint.pipeline.config.get("truncate_dim"), graph.types[graph.extra_outputs[output]].shape[-1]
    return width if width is not None and positive_integer("truncate_dim", width) < sizes.evaluate(whole, {}) else None


def _least(*limits: object) -> int | None:
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def _first_features(graph: Graph, checkpoint: Checkpoint) -> dict[str, str]:
    """The output that the first module hands on, under its feature's name."""
    saved, first = checkpoint.pipeline.first.config, next(iter(graph.outputs))
    modalities = saved.get("modality_config") or {}
    call = modalities.get("message") or modalities.get("text") or {}
    output = call.get("method_output_name", first)
    if checkpoint.model is None and output not in list(graph.outputs):  # an exporter has renamed it
        output = first
    if call.get("method", "forward") != "forward" or output not in list(graph.outputs):
        raise OctavoError(f"{checkpoint.name} reads {output!r} of {call.get('method')}(), which Octavo cannot capture")
    usual = _FIRST_FEATURES.get(saved.get("transformer_task", ""), TOKENS)
    is_pooled = usual == TOKENS and graph.types[graph.outputs[output]].rank == 2
    return {SENTENCE if is_pooled else saved.get("module_output_name") or usual: graph.outputs[output]}


def with_embedding(graph: Graph, checkpoint: Checkpoint, settings: TaskSettings) -> tuple[Graph, TaskSettings]:
    pipeline, modules = checkpoint.pipeline, checkpoint.pipeline.head
    if pipeline.first.kind == STATIC:
        modules = (default_pooling(None), *modules)
    if (name := pooled_output(graph)) and not isinstance(checkpoint.model, Tower):
        graph = replace(graph, extra_outputs={EMBEDDING: graph.outputs[name], **_before_normalizing(graph, name)})
    else:
        features = _first_features(graph, checkpoint)
        if not modules and task_class(checkpoint.task).role is Role.SPARSE:
            modules = splade_pipeline().head
        elif not modules and TOKENS in features:
            modules = (default_pooling(checkpoint.config),)
            _report_other_vectors(graph, checkpoint.name)
        graph = add_head(graph, features, modules, SENTENCE)
    if (width := _saved_width(graph, checkpoint, EMBEDDING)) is not None:
        graph, settings = truncate_embedding(graph, width), replace(settings, is_shortened=True)
    modes = [mode for module in modules if module.kind == "Pooling" for mode in pooling_modes(module.config)]
    return graph, replace(settings, pooling=tuple(modes), normalized=UNNORMALIZED in graph.extra_outputs)


def _report_other_vectors(graph: Graph, name: str) -> None:
    """Warns of outputs that may be the real embedding, when tokens are pooled by default. BERT's pooler is none."""
    vectors = [
        output
        for output, value in graph.outputs.items()
        if (kind := graph.types[value]).rank == 2 and isinstance(kind.shape[1], int) and output != "pooler_output"
    ]
    if vectors and not vectors[0].isdigit():  # an exporter's number for a pooler that was given no name
        warn(f"{name} embeds by pooling its tokens, and leaves its output {vectors[0]!r} to run")


def _before_normalizing(graph: Graph, output: str) -> dict[str, str]:
    """The value that a source's pooled output is the unit vector of, if there is one."""
    value = graph.outputs[output]
    while copy := producer(graph, value, "identity"):
        value = copy.input
    if not (division := producer(graph, value, "div")) or graph.types[division.operands[0]] != graph.types[value]:
        return {}
    vector = division.operands[0]
    if graph.ancestors([value], [vector]) & graph.inputs.keys():
        return {}
    probe = np.arange(1, sizes.evaluate(graph.types[value].shape[-1], {}) + 1, dtype=np.float32)[None]
    (found,) = evaluate(graph, [value], {vector: probe}, dict.fromkeys(graph.limits, 1))
    return {UNNORMALIZED: vector} if np.allclose(found, probe / np.linalg.norm(probe)) else {}


def class_labels(graph: Graph, kind: type[Task], config: Any) -> tuple[str, ...]:
    count = sizes.evaluate(kind.last_axis(graph), {})
    named = getattr(config, "id2label", None) or {}
    named = named if len(named) == count else {}  # a wrapper may have put its own head on
    return tuple(str(named.get(index, f"LABEL_{index}")) for index in range(count))


def _prompts(checkpoint: Checkpoint, added: Mapping[str, str] | None) -> dict[str, str]:
    declared = checkpoint.pipeline.config.get("prompts") or {}
    if isinstance(declared, Mapping):
        declared = {name: text or "" for name, text in declared.items()}
    for what, prompts in ((f"the prompts of {checkpoint.name}", declared), ("prompts", {} if added is None else added)):
        if not isinstance(prompts, Mapping) or not all(isinstance(text, str) for text in (*prompts, *prompts.values())):
            raise OctavoError(f'{what} must map names to text, such as {{"query": "query: "}}')
    return {**declared, **(added or {})}


def _saved_activation(checkpoint: Checkpoint) -> str | None:
    """A CrossEncoder's activation, if its files name one."""
    spelled = _spelled_activation(checkpoint)
    if spelled is not None and spelled not in _RERANKER_ACTIVATIONS:
        raise unknown("reranker activation", spelled, _RERANKER_ACTIVATIONS)
    return spelled and _RERANKER_ACTIVATIONS[spelled]


def _spelled_activation(checkpoint: Checkpoint) -> str | None:
    """The name of that activation's class."""
    spelled = checkpoint.pipeline.config.get("activation_fn") or reranker_activation_in(checkpoint.config)
    return spelled and spelled.rpartition(".")[2]


def class_activation(kind: type[Task], config: Any, labels: int) -> str:
    problem = getattr(config, "problem_type", None) if kind.has_problem_type else None
    if problem == "regression":
        return "none"
    return "sigmoid" if problem == "multi_label_classification" or labels == 1 else "softmax"

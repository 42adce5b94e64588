"""Reads ColBERT in PyLate's layout and the original's as the modules that sentence-transformers makes of them."""

from __future__ import annotations

import string
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tokenizers

from octavo.errors import OctavoError, positive_integer, unknown
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.sentence_files import MASK, MULTI_VECTOR, SENTENCE, TOKENS, Pipeline, SentenceModule
from octavo.interop.huggingface.unread import report_settings, warn
from octavo.storage.task_settings import DOCUMENT, QUERY, Expansion, TokenFilter

ORIGINAL_CLASS, PROJECTION = "HF_ColBERT", "linear.weight"
_METADATA = "artifact.metadata"
_QUERY_LENGTH = 32
_LENGTHS = ("query_length", "document_length", "query_expansion")
_NORMALIZE = SentenceModule("Normalize", config={"module_input_name": TOKENS})


def as_multi_vector(repository: Repository, pipeline: Pipeline, architectures: list[str]) -> Pipeline:
    """The pipeline, ending in vectors for tokens. The library would add a random projection where Octavo refuses."""
    if not pipeline.modules and ORIGINAL_CLASS in architectures:
        return _original(repository)
    kind, config = pipeline.config.get("model_type"), pipeline.config
    modules, is_converted = list(pipeline.modules), kind not in (MULTI_VECTOR, "ColBERT")
    if is_converted and not any(module.kind == "Dense" for module in modules):
        raise OctavoError(f"{repository.name} has no trained projection of its tokens, so it is no multi-vector model")
    if is_converted:
        modules = [one for one in modules if one.kind != "Pooling" and (one.kind, one.input) != ("Normalize", SENTENCE)]
    for place, module in enumerate(modules):
        if module.kind == "Dense" and (
            module.input == SENTENCE if is_converted else "module_input_name" not in module.config
        ):
            features = {"module_input_name": TOKENS, "module_output_name": TOKENS}
            modules[place] = replace(module, config={**module.config, **features})
    modules[0] = replace(modules[0], config={**_pylate_lengths(config), **modules[0].config})

    prefixes = {route: config[f"{route}_prefix"] or "" for route in (QUERY, DOCUMENT) if f"{route}_prefix" in config}
    prompts = dict(config.get("prompts") or {})
    prompts |= {route: prefix + (prompts.get(route) or "").removeprefix(prefix) for route, prefix in prefixes.items()}
    if kind != MULTI_VECTOR:
        words = config.get("skiplist_words")
        words = list(string.punctuation) if words is None and (prefixes or not is_converted) else words
        modules += [SentenceModule(MASK, config={"skiplist_words": words}), _NORMALIZE]
    return replace(
        pipeline, modules=tuple(modules), config={**config, "prompts": prompts}, markers=tuple(prefixes.values())
    )


def _pylate_lengths(config: Mapping[str, Any]) -> dict[str, Any]:
    """The Transformer module's settings that PyLate keeps with those of the whole."""
    found = {key: config[key] for key in _LENGTHS if config.get(key) is not None}
    is_pylate = any(key in config for key in Pipeline.PYLATE_SETTINGS)
    if is_pylate and "query_expansion" not in config and config.get("do_query_expansion") is not False:
        attends = config.get("attend_to_expansion_tokens", config.get("attend_to_mask_tokens"))
        length = found.pop("query_length", None) or _QUERY_LENGTH
        found["query_expansion"] = {"strategy": "fixed", "attend": bool(attends), "length": length}
    return found


def _original(repository: Repository) -> Pipeline:
    """The original keeps its projection among the encoder's weights, and its settings among those of its training."""
    saved = repository.settings(_METADATA)
    if saved is None:
        warn(f"{repository.name} has no {_METADATA}, so it gets ColBERT's usual markers and query length")
    saved = saved or {}
    if saved.get("similarity") not in (None, "cosine"):
        warn(
            f"{_METADATA} in {repository.name} has the similarity {saved['similarity']!r:.40}, and MaxSim takes cosines"
        )
    markers = {
        route: f"{saved.get(key) or usual} "
        for route, key, usual in ((QUERY, "query_token_id", "[unused0]"), (DOCUMENT, "doc_token_id", "[unused1]"))
    }
    attends, length = bool(saved.get("attend_to_mask_tokens")), saved.get("query_maxlen") or _QUERY_LENGTH
    lengths = {
        "document_length": saved.get("doc_maxlen"),
        "query_expansion": {"strategy": "fixed", "attend": attends, "length": length},
    }
    projection = {"bias": False, "activation_function": None, "module_input_name": TOKENS}
    modules = (
        SentenceModule("Transformer", config=lengths),
        SentenceModule("Dense", config=projection, repository=repository, only_weights=(PROJECTION,)),
        SentenceModule(
            MASK, config={"skiplist_words": string.punctuation if saved.get("mask_punctuation", True) else ()}
        ),
        _NORMALIZE,
    )
    return Pipeline(modules, {"model_type": MULTI_VECTOR, "prompts": markers}, markers=tuple(markers.values()))


def add_markers(tokenizer: Any, markers: tuple[str, ...]) -> None:
    """Makes each marker, such as "[unused0]", one token, which those libraries put in by its id."""
    vocabulary, added = tokenizer.get_vocab() if markers else {}, []
    for marker in filter(str.split, markers):
        token = next((token for token in (marker, marker.split()[0]) if token in vocabulary), None)
        if token is not None and tokenizer.tokenize(token) != [token]:
            added.append(tokenizers.AddedToken(token, normalized=False, special=True))
    if added:
        tokenizer.add_special_tokens({"additional_special_tokens": added})


def route_lengths(saved: Mapping[str, Any]) -> dict[str, int]:
    """The most tokens of a query and of a document, where a Transformer module's settings give them."""
    lengths = {route: saved.get(f"{route}_length") for route in (QUERY, DOCUMENT)}
    if (expansion := saved.get("query_expansion")) and expansion.get("strategy") == "fixed":
        lengths[QUERY] = expansion.get("length")
    return {route: positive_integer(f"{route}_length", most) for route, most in lengths.items() if most is not None}


def query_expansion(name: str, saved: Mapping[str, Any], tokenizer: Any) -> Expansion | None:
    expansion = saved.get("query_expansion")
    if expansion is None:
        return None
    report_settings(f"query_expansion in {name}", expansion, ("strategy", "attend", "token", "length"))
    if expansion.get("strategy") not in ("fixed", "min"):
        raise unknown("strategy of query expansion", expansion.get("strategy"), ("fixed", "min"))
    usual = getattr(tokenizer, "mask_token", None) or getattr(tokenizer, "eos_token", None)
    token = tokenizer.get_vocab().get(expansion.get("token") or usual)
    if token is None:
        raise OctavoError(f"{name} expands its queries with a token that its tokenizer does not have")
    return Expansion(
        token, positive_integer("an expansion's length", expansion.get("length")), bool(expansion.get("attend"))
    )


def token_filter(pipeline: Pipeline, tokenizer: Any) -> TokenFilter | None:
    """What the MultiVectorMask module leaves out. A word that is not one token skips nothing."""
    masks = [module.config for module in pipeline.head if module.kind == MASK]
    if len(masks) > 1:
        raise OctavoError(f"the model has {len(masks)} {MASK} modules, and Octavo takes one")
    if not masks:
        return None
    vocabulary, routes = tokenizer.get_vocab(), masks[0].get("skiplist_tasks")
    return TokenFilter(
        tuple(vocabulary[word] for word in masks[0].get("skiplist_words") or () if word in vocabulary),
        (DOCUMENT,) if routes is None else (routes,) if isinstance(routes, str) else tuple(routes),
        tuple(masks[0].get("keep_only_token_ids") or ()),
    )

"""How sentence-transformers prepares text beyond its tokenizer: saved `processing_kwargs`, and the chat template."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from octavo.errors import OctavoError, positive_integer, unknown
from octavo.interop.huggingface.sentence_files import Pipeline
from octavo.interop.huggingface.unread import report_settings, warn
from octavo.storage.task_settings import ChatFormat, TaskSettings
from octavo.tasks.chat_template import ChatTemplate
from octavo.tasks.tokenizer import TRUNCATIONS

_GROUPS = ("text", "common", "chat_template", "image", "audio", "video")  # the last three do not touch text
_SIZES = ("padding", "truncation", "max_length", "return_tensors")  # which the template's group may set too
_TEXT_OPTIONS = (
    *(*_SIZES, "add_special_tokens", "split_special_tokens"),
    *("padding_side", "pad_to_multiple_of", "return_attention_mask", "logits_to_keep", "verbose"),
)
_UNSUPPORTED_RENDERING = ("chat_template", "continue_final_message", "tools", "sanitize_control_tokens")
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_ALWAYS_FLAT = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")  # whose templates show those signs


def with_processing(settings: TaskSettings, name: str, pipeline: Pipeline, tokenizer: Any, config: Any) -> TaskSettings:
    """An embedder's or a reranker's settings, with its saved processing and its chat template."""
    saved = pipeline.first.config.get("processing_kwargs") or {}
    report_settings(f"processing_kwargs in {name}", saved, _GROUPS)
    text = {**(saved.get("text") or {}), **(saved.get("common") or {})}
    report_settings(f"processing_kwargs in {name}", text, _TEXT_OPTIONS)
    rendering = dict(saved.get("chat_template") or {})
    chat = _chat_format(name, pipeline, tokenizer, config, rendering)
    if chat and settings.task == "rerank" and not pipeline.modules and not _shows_pairs(chat):
        warn(f"the chat template of {name} has no place for a query and a document, so pairs are given without it")
        chat = None
    if chat:
        text |= {key: rendering[key] for key in _SIZES if key in rendering} | {"add_special_tokens": False}

    strategy = text.get("truncation", True)
    truncates = strategy not in (False, "do_not_truncate") and (strategy is not None or text.get("max_length"))
    if truncates and strategy not in (True, None, *TRUNCATIONS):
        raise unknown("truncation", strategy, TRUNCATIONS)
    limit = positive_integer("max_length", text["max_length"]) if text.get("max_length") else settings.max_length
    return replace(
        settings,
        max_length=limit if truncates else None,
        truncation=strategy if strategy in TRUNCATIONS else settings.truncation,
        adds_special_tokens=bool(text.get("add_special_tokens", settings.adds_special_tokens)),
        splits_special_tokens=bool(text.get("split_special_tokens", settings.splits_special_tokens)),
        chat=chat,
    )


def _chat_format(
    name: str, pipeline: Pipeline, tokenizer: Any, config: Any, rendering: Mapping[str, Any]
) -> ChatFormat | None:
    """The template, if the model uses it. A saved model says so, and a plain checkpoint uses any that it has."""
    template = getattr(tokenizer, "chat_template", None)
    modality = (pipeline.first.config.get("modality_config") or {}).get("message")
    if modality is None and (pipeline.modules or template is None):
        return None
    source = template.get("default") if isinstance(template, Mapping) else template
    if not isinstance(source, str):
        raise OctavoError(f"{name} sends text through a chat template, but its tokenizer has no default one")
    asked = {"sanitize_control_tokens": getattr(tokenizer, "sanitize_control_tokens", False), **rendering}
    if unsupported := [key for key in _UNSUPPORTED_RENDERING if asked.get(key)]:
        raise OctavoError(f"{name} sets {unsupported[0]} for its chat template, which Octavo lacks")
    layout = (modality or {}).get("format", "auto")
    if layout == "auto":
        has_signs = source is not template or any(sign in str(source) for sign in _SIGNS_OF_PARTS)
        layout = "structured" if has_signs and getattr(config, "model_type", None) not in _ALWAYS_FLAT else "flat"
    variables = {key: value for key, value in rendering.items() if key not in (*_SIZES, "restore_suffix")}
    special = {key: str(token) for key, token in tokenizer.special_tokens_map.items()}
    return ChatFormat(source, special | variables, layout != "flat", bool(rendering.get("restore_suffix", True)))


def _shows_pairs(chat: ChatFormat) -> bool:
    """Whether both texts of a pair reach the output. A template made for conversation drops their roles."""
    pairs = [("a", "b"), ("cd", "b"), ("a", "ef")]
    return len({_rendered(chat, *pair) for pair in pairs} - {None}) == len(pairs)


def _rendered(chat: ChatFormat, text: str, pair: str | None) -> str | None:
    """What the template makes of a text or a pair, or None if it refuses it."""
    template = ChatTemplate(chat.template, chat.variables)
    try:
        return template.render(chat.messages("", text, pair))
    except OctavoError:
        return None

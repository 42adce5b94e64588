"""Writes the tokenizer, labels and pooling beside an exported model, as Hugging Face's libraries read them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from octavo.atomic import replacing
from octavo.graph.ir import Graph
from octavo.text_settings import PROMPT_LENGTH, TextSettings, parse_tokenizer

_HEADS = {
    "text-classification": "ForSequenceClassification",
    "rerank": "ForSequenceClassification",
    "token-classification": "ForTokenClassification",
    "question-answering": "ForQuestionAnswering",
    "fill-mask": "ForMaskedLM",
    "embedding": "Model",
}
_PROBLEMS = {"sigmoid": "multi_label_classification", "none": "regression"}
_MARK = {"written_by": "octavo"}
_TOKENIZER_CONFIG, _MODULES = "tokenizer_config.json", "modules.json"
_POOLING, _PROMPTS = "1_Pooling/config.json", "config_sentence_transformers.json"
_FILES = ("tokenizer.json", "config.json", _MODULES, _POOLING, _PROMPTS, _TOKENIZER_CONFIG)


def write_beside(folder: Path, graph: Graph, text: TextSettings | None) -> list[str]:
    """Returns notes for the user. Files that something else wrote are left alone."""
    if _is_ours(folder / _TOKENIZER_CONFIG):  # an earlier export's would describe another model
        for name in _FILES:
            (folder / name).unlink(missing_ok=True)
    if text is None:
        return []
    describes_task = not _has_layers_after_pooling(graph)
    files = {"tokenizer.json": text.tokenizer, _TOKENIZER_CONFIG: _tokenizer_config(text, graph)}
    files |= {"config.json": _config(text, describes_task)} | (_pipeline(text, graph) if describes_task else {})
    if in_the_way := [name for name in _FILES if (folder / name).exists()]:
        return [f"{folder / in_the_way[0]} exists already, so the tokenizer and config were not written there."]
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with replacing(folder / name) as temporary:
            temporary.write_text(content if isinstance(content, str) else json.dumps(content, indent=2), "utf-8")
    return [] if describes_task else ["The layers that follow the pooling are not among the files beside the model."]


def _is_ours(path: Path) -> bool:
    try:
        return json.loads(path.read_bytes()).items() >= _MARK.items()
    except (OSError, ValueError, AttributeError):
        return False


def _has_layers_after_pooling(graph: Graph) -> bool:
    before = graph.ancestors(graph.outputs.values())
    return any(node.op in ("linear", "norm") and node.name not in before for node in graph.nodes)


def _tokenizer_config(text: TextSettings, graph: Graph) -> dict[str, Any]:
    tokenizer = parse_tokenizer(text)
    fields = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": text.max_length,
        "model_input_names": [
            "input_ids",
            *["token_type_ids"] * (text.uses_token_types and "token_type_ids" in graph.inputs),
            "attention_mask",
        ],
        "truncation_side": "left" if text.truncates_left else "right",
        "pad_token": tokenizer.id_to_token(text.pad_id),
        "mask_token": None if text.mask_id is None else tokenizer.id_to_token(text.mask_id),
    }
    return {key: value for key, value in fields.items() if value is not None} | _MARK


def _config(text: TextSettings, describes_task: bool) -> dict[str, Any]:
    config: dict[str, Any] = {"pad_token_id": text.pad_id}
    if text.task and describes_task:
        config["architectures"] = [f"Exported{_HEADS[text.task]}"]
    if text.labels:
        config["id2label"] = dict(enumerate(text.labels))
    if text.task == "text-classification" and text.activation in _PROBLEMS:
        config["problem_type"] = _PROBLEMS[text.activation]
    if text.task == "rerank":
        activation = "activation.Sigmoid" if text.activation == "sigmoid" else "linear.Identity"
        config["sentence_transformers"] = {"activation_fn": f"torch.nn.modules.{activation}"}
    return config


def _pipeline(text: TextSettings, graph: Graph) -> dict[str, Any]:
    if not text.pooling:
        return {}
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if text.normalized else {})
    return {
        _MODULES: [
            {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for place, (path, kind) in enumerate(kinds.items())
        ],
        _POOLING: {
            "embedding_dimension": graph.types[next(iter(graph.outputs.values()))].shape[-1],
            "pooling_mode": list(text.pooling),
            "include_prompt": PROMPT_LENGTH not in graph.inputs,
        },
        _PROMPTS: {
            "prompts": dict(text.prompts),
            "default_prompt_name": text.default_prompt,
        },
    }

"""Writes what `predict` knows beside an exported model, as Hugging Face's libraries read it."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from octavo.graph.ir import Graph
from octavo.interop.imported import MODEL_FILE, MODULES_FILE, PROCESSOR_FILE, TRANSFORMER_FILES
from octavo.storage.generation_settings import GenerationSettings
from octavo.storage.image_settings import RESAMPLINGS, Preparation
from octavo.storage.task_settings import PROMPT_LENGTH, SCORES, TaskSettings
from octavo.storage.tokenizer import parse_tokenizer
from octavo.support.atomic import replacing
from octavo.tasks.registry import task_class
from octavo.tasks.task import Role

_PROBLEMS = {"sigmoid": "multi_label_classification", "none": "regression"}
_RECORD = ".octavo-files.json"  # the SHA-256 of each file that an export wrote
_TOKENIZER_CONFIG, _POOLING = "tokenizer_config.json", "1_Pooling/config.json"
_GENERATION = "generation_config.json"
_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_FILES = (
    *(TRANSFORMER_FILES[0], "tokenizer.json", "config.json", MODULES_FILE, _POOLING, MODEL_FILE),
    *(_TOKENIZER_CONFIG, PROCESSOR_FILE, _GENERATION, *_TEMPLATES.values()),
)


def write_beside(
    folder: Path, graph: Graph, settings: TaskSettings | None, generation: GenerationSettings | None = None
) -> list[str]:
    """Writes an export's side files, and returns notes. It replaces only files just as an earlier export left them."""
    contents, notes = (_for_generating(graph, settings, generation), []) if generation else _files(graph, settings)
    files = {
        name: (content if isinstance(content, str) else json.dumps(content, indent=2)).encode()
        for name, content in contents.items()
    }
    recorded, found = _read_record(folder), {name: _digest(folder / name) for name in _FILES}
    ours = {name for name, digest in recorded.items() if digest and found[name] == digest}
    theirs = [name for name in _FILES if found[name] is not None and name not in ours]
    if theirs and not recorded:  # another model's folder, whose files ours would be mistaken for a part of
        note = f"{folder / theirs[0]} exists already, so the model's config and its other files were not written there."
        return [note] if files else []

    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    changed = [name for name in _FILES if found[name] != digests.get(name)]
    for name in changed:
        if name in files and name not in theirs:
            (folder / name).parent.mkdir(exist_ok=True)
            with replacing(folder / name) as temporary:
                temporary.write_bytes(files[name])
        elif name in ours:  # it describes another model
            (folder / name).unlink()
    if written := {name: digest for name, digest in digests.items() if name not in theirs}:
        with replacing(folder / _RECORD) as temporary:
            temporary.write_text(json.dumps(written, indent=2))
    elif recorded:
        (folder / _RECORD).unlink()

    outcomes = {
        "Replaced an earlier export's {}.": [name for name in changed if name in ours and name in files],
        "Removed an earlier export's {}.": [name for name in changed if name in ours and name not in files],
        "Left alone, as edited or not written by Octavo, and so perhaps not true of this model: {}.": [
            name for name in changed if name in theirs
        ],
    }
    return notes + [note.format(", ".join(names)) for note, names in outcomes.items() if names]


def _read_record(folder: Path) -> dict[str, str]:
    try:
        return {name: digest for name, digest in json.loads((folder / _RECORD).read_bytes()).items() if name in _FILES}
    except (OSError, ValueError, AttributeError):
        return {}


def _digest(path: Path) -> str | None:
    """A file's SHA-256. It is None if nothing is there, and empty for what cannot be a file of ours."""
    if not os.path.lexists(path):
        return None
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() and not path.is_symlink() else ""
    except OSError:
        return ""


def _for_generating(graph: Graph, settings: TaskSettings | None, generation: GenerationSettings) -> dict[str, Any]:
    files: dict[str, Any] = {_GENERATION: dict(generation.defaults)}
    if settings is not None:
        fields = _tokenizer_config(settings, graph) | dict(generation.template_variables)
        files |= {"tokenizer.json": settings.tokenizer, _TOKENIZER_CONFIG: fields}
    return files | {
        file: generation.templates[name] for name, file in _TEMPLATES.items() if name in generation.templates
    }


def _files(graph: Graph, settings: TaskSettings | None) -> tuple[dict[str, Any], list[str]]:
    """The side files' text or JSON by name, with notes on what they cannot say."""
    if settings is None:
        return {}, []
    is_dense = task_class(settings.task).role not in (Role.SPARSE, Role.MULTI_VECTOR)
    describes_task, notes = is_dense and not _has_layers_after_pooling(graph), []
    if not describes_task:
        lacking = "layers that follow the pooling" if is_dense else "modules that follow the transformer"
        notes.append(f"The {lacking} are not among the files beside the model.")
    if settings.expansion or settings.token_filter or settings.route_lengths or settings.max_active_dims:
        notes.append("The caller must do the model's own expansion, skipping or limits of tokens, as `inspect` lists.")
    files = {"config.json": _config(settings, describes_task)} | (_pipeline(settings, graph) if describes_task else {})
    if settings.prompts and not files.get(MODEL_FILE):
        files[MODEL_FILE] = _prompts(settings)
    if settings.image is None:
        files |= {"tokenizer.json": settings.tokenizer, _TOKENIZER_CONFIG: _tokenizer_config(settings, graph)}
    else:
        files[PROCESSOR_FILE] = processor_config(settings.image)
        if settings.image.rounds_margins:
            notes.append(f"{PROCESSOR_FILE} may put an image's crop one pixel from where timm does.")
    return files, notes


def processor_config(image: Preparation) -> dict[str, Any]:
    """The settings of a transformers image processor that prepares images in this way."""

    def size(edges: tuple[int, ...]) -> dict[str, int]:
        return dict(zip(("height", "width") if len(edges) == 2 else ("shortest_edge",), edges, strict=True))

    fields = {
        "image_processor_type": "BitImageProcessor",  # one that has each usual step, and no other
        "do_convert_rgb": image.on_white,
        "do_resize": bool(image.resize),
        "size": size(image.resize or image.size),
        "resample": RESAMPLINGS.index(image.resample),
        "do_center_crop": True,
        "crop_size": size(image.size),
        "do_rescale": True,
        "rescale_factor": image.scale,
        "do_normalize": True,
        "image_mean": image.mean,
        "image_std": image.std,
    }
    flipping = {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True}
    return fields | (flipping if image.reverses_channels else {})


def _has_layers_after_pooling(graph: Graph) -> bool:
    before = graph.ancestors(graph.outputs.values())
    after = [node for node in graph.nodes if node.name not in before]
    has_layers = any(node.op in ("linear", "norm") or node.origin.module_class == "Truncation" for node in after)
    return has_layers or SCORES in graph.extra_outputs


def _tokenizer_config(settings: TaskSettings, graph: Graph) -> dict[str, Any]:
    tokenizer = parse_tokenizer(settings)
    segments = ["token_type_ids"] if settings.uses_token_types and "token_type_ids" in graph.inputs else []
    fields = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": settings.max_length,
        "model_input_names": ["input_ids", *segments, "attention_mask"],
        "chat_template": settings.chat and settings.chat.template,
        "split_special_tokens": settings.splits_special_tokens or None,
        "truncation_side": "left" if settings.truncates_left else "right",
        "pad_token": tokenizer.id_to_token(settings.pad_id),
        "mask_token": None if settings.mask_id is None else tokenizer.id_to_token(settings.mask_id),
    }
    return {key: value for key, value in fields.items() if value is not None}


def _config(settings: TaskSettings, describes_task: bool) -> dict[str, Any]:
    kind = task_class(settings.task)
    config: dict[str, Any] = {} if settings.image else {"pad_token_id": settings.pad_id}
    if settings.task and describes_task:
        config["architectures"] = [f"Exported{kind.heads[0]}"]
    if settings.labels:
        config["id2label"] = dict(enumerate(settings.labels))
    if kind.has_problem_type and settings.activation in _PROBLEMS:
        config["problem_type"] = _PROBLEMS[settings.activation]
    if kind.role is Role.RERANKER:
        activation = "activation.Sigmoid" if settings.activation == "sigmoid" else "linear.Identity"
        config["sentence_transformers"] = {"activation_fn": f"torch.nn.modules.{activation}"}
    return config


def _pipeline(settings: TaskSettings, graph: Graph) -> dict[str, Any]:
    """sentence-transformers' files, for an embedder, or a reranker that prepares its text in a way of its own."""
    processing = _processing(settings)
    if not (settings.pooling or processing):
        return {}
    files = {MODEL_FILE: _prompts(settings)} | ({TRANSFORMER_FILES[0]: processing} if processing else {})
    kinds = {"": "Transformer"}
    if settings.pooling:
        kinds |= {"1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if settings.normalized else {})
        files[_POOLING] = {
            "embedding_dimension": graph.types[next(iter(graph.outputs.values()))].shape[-1],
            "pooling_mode": list(settings.pooling),
            "include_prompt": PROMPT_LENGTH not in graph.inputs,
        }
    listing = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (path, kind) in enumerate(kinds.items())
    ]
    return {MODULES_FILE: listing, **files}


def _prompts(settings: TaskSettings) -> dict[str, Any]:
    kind = {} if task_class(settings.task).pools else {"model_type": "CrossEncoder"}
    return {"prompts": dict(settings.prompts), "default_prompt_name": settings.default_prompt, **kind}


def _processing(settings: TaskSettings) -> dict[str, Any]:
    """The Transformer module's settings, if text is not simply tokenized."""
    if settings.adds_special_tokens and settings.truncation == "longest_first":
        return {}
    text = {"truncation": settings.truncation} | (
        {} if settings.chat else {"add_special_tokens": settings.adds_special_tokens}
    )
    pools = task_class(settings.task).pools
    fields: dict[str, Any] = {
        "transformer_task": "feature-extraction" if pools else "sequence-classification",
        "processing_kwargs": {"text": text},
    }
    if chat := settings.chat:
        call = {"method": "forward", "method_output_name": "last_hidden_state" if pools else "logits"}
        fields["modality_config"] = {
            "text": call,
            "message": call | {"format": "structured" if chat.has_parts else "flat"},
        }
        fields["module_output_name"] = "token_embeddings" if pools else "scores"
        fields["processing_kwargs"]["chat_template"] = {**chat.variables, "restore_suffix": chat.restores_suffix}
    return fields

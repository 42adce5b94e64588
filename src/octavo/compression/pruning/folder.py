"""Writes a pruned model as an ordinary Hugging Face folder."""

from __future__ import annotations

import json
import posixpath
import shutil
from pathlib import Path
from typing import Any

import transformers

from octavo.interop.huggingface.checkpoint import Checkpoint
from octavo.interop.huggingface.decoder_heads import NO_PAD, whole_head_weights
from octavo.interop.huggingface.repository import quietly
from octavo.interop.huggingface.side_files import processor_config
from octavo.interop.imported import JOINT_PROCESSOR_FILE, MODEL_FILE, MODULES_FILE, PROCESSOR_FILE, TRANSFORMER_FILES
from octavo.support.atomic import new_folder

_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def write_folder(pruned: Any, checkpoint: Checkpoint, path: Path, has_given_processor: bool = False) -> None:
    """Saves the model, its tokenizer or image processor and any sentence-transformers files, but no made-up weights.

    An image processor that was given takes the place of the source's own.
    """
    modules, tokenizer = checkpoint.pipeline.modules, checkpoint.tokenizer
    weights = {name: tensor for name, tensor in pruned.state_dict().items() if name not in checkpoint.missing}
    if checkpoint.whole_head is not None:
        weights |= whole_head_weights(pruned, checkpoint.whole_head, checkpoint.pipeline.scored_tokens)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    with new_folder(path) as folder, quietly():
        inner = modules[0].path if modules else ""
        copied = (
            [MODULES_FILE, MODEL_FILE, *(posixpath.join(inner, file) for file in TRANSFORMER_FILES)] if modules else []
        )
        copied += [posixpath.join(module.path, file) for module in modules[1:] if module.path for file in _MODULE_FILES]
        if not has_given_processor:
            copied += [posixpath.join(inner, file) for file in (PROCESSOR_FILE, JOINT_PROCESSOR_FILE)]
        for file in copied:
            if checkpoint.repository and (source := checkpoint.repository.path(file)):
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, folder / file)
        pruned.save_pretrained(folder / inner, state_dict=weights)
        if getattr(pruned.config, "pad_token_id", None) == NO_PAD:
            checkpoint.config.save_pretrained(folder / inner)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder / inner)
        if has_given_processor and checkpoint.image is not None:
            (folder / inner / PROCESSOR_FILE).write_text(json.dumps(processor_config(checkpoint.image), indent=2))

"""Reports by name each setting and weight in a model's files that nothing reads, so that none is lost in silence."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import types
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import transformers

from octavo.errors import SourceWarning

_LISTED = 8

# Keys of config.json and tokenizer_config.json that only older versions, training or other programs read. The last
# line's are for slow tokenizers, and a class that does not read them has their effect in its tokenizer.json.
_HARMLESS_KEYS = re.compile(
    r"""_.* | .*_version | .*dropout.* | .*_(token|token_id|token_ids) | summary_\w+ | unsloth_\w+
    | auto_map | transformers\.js_config | sentence_transformers | sbert_ce_default_activation_function
    | finetuning_task | task_specific_params | gradient_checkpointing | output_past | tie_weights_ | torchscript
    | use_bfloat16 | tf_legacy_loss | prefix | tokenizer_class | n_ctx | n_positions | directionality
    | pooler_(fc_size|num_attention_heads|num_fc_layers|size_per_head|type) | max_len | stride
    | name_or_path | special_tokens_map_file | do_basic_tokenize | never_split | max_length | truncation_strategy
    | pad_to_multiple_of | pad_token_type_id | is_local | local_files_only | backend | processor_class
    | sp_model_kwargs | errors | forced_decoder_ids | normalize_before | add_final_layer_norm | layer_norm_eps
    | full_tokenizer_file | is_llama_config | pretraining_tp | reference_compile | deterministic_flash_attn
    | from_slow | use_fast | spaces_between_special_tokens | use_default_system_prompt | trim_offsets | vocab_type
    | xla_device | total_flos | language | model_name
    | do_lower_case | tokenize_chinese_chars | strip_accents | keep_accents | remove_space | split_by_punct""",
    re.VERBOSE,
)
# Keys that transformers once read, with the value that it now assumes.
_ASSUMED = {
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "tie_encoder_decoder": False,
    "rope_interleaved": False,
    "use_mrope": False,
}

# Buffers that are computed again, and the heads of pretraining, which no task here loses by leaving out.
_HARMLESS_WEIGHTS = re.compile(
    r"(.*\.)?(position_ids|token_type_ids|inv_freq|masked_bias|attn\.bias|num_batches_tracked|pooler\..*)"
    r"|(cls\.(predictions|seq_relationship)|lm_head|lm_predictions|mask_predictions|vocab_\w+|sop_classifier)\..*"
)


def warn(message: str) -> None:
    warnings.warn(message, SourceWarning, stacklevel=2)


def _listing(names: Iterable[object]) -> str:
    ordered = sorted(str(name)[:80] for name in names)
    return ", ".join(ordered[:_LISTED]) + (f" and {len(ordered) - _LISTED} more" if len(ordered) > _LISTED else "")


def report_settings(where: str, settings: Mapping[str, object], known: Collection[str]) -> None:
    """Warns of each setting that is not `known` to be honoured or harmless. A null one sets nothing."""
    if unread := [key for key, value in settings.items() if key not in known and value is not None]:
        warn(f"{where} has settings that Octavo does not honour: {_listing(unread)}")


def report_library_settings(where: str, settings: Mapping[str, object], readers: Iterable[object]) -> None:
    """Warns of the settings in a file of transformers' that the classes which it was loaded into never mention."""
    modules = {kind.__module__ for reader in readers for kind in type(reader).__mro__}
    modules = {name for name in modules if name.startswith("transformers")} | {transformers.GenerationConfig.__module__}
    known = [
        key
        for key, value in settings.items()
        if _HARMLESS_KEYS.fullmatch(key)
        or (key, value) in _ASSUMED.items()
        or any(key in _names_in(module) for module in modules)
    ]
    report_settings(where, settings, known)


@functools.cache
def _names_in(module: str) -> frozenset[str]:
    """The attributes, parameters and strings in a module's code. Comments and the words of docstrings are not."""
    names, waiting = set[str](), [sys.modules[module].__loader__.get_code(module)]  # type: ignore[union-attr]
    while waiting:
        part = waiting.pop()
        if isinstance(part, types.CodeType):
            waiting += [*part.co_names, *part.co_varnames, *part.co_consts]
        elif isinstance(part, tuple | frozenset):
            waiting += part
        elif isinstance(part, str):
            names.add(part)
    return frozenset(names)


def report_weights(where: str, unused: Iterable[str], advice: str = "") -> None:
    if unused := list(unused):
        warn(f"{where} has weights that the compiled model does not use: {_listing(unused)}. {advice}".strip())


def report_checkpoint_weights(name: str, model: Any, unused: Iterable[str]) -> None:
    """Warns of a checkpoint's unused weights, but not of its declared class's head when another task was chosen."""
    left = {key for key in unused if not _HARMLESS_WEIGHTS.fullmatch(key)}
    declared = getattr(transformers, (model.config.architectures or [""])[0], None) if left else None
    if declared is not None and not isinstance(model, declared):
        with contextlib.suppress(Exception), torch.device("meta"):  # then all of them are reported
            keys = declared(type(model.config).from_dict(model.config.to_dict())).state_dict().keys()
            left -= {*keys, *(key.partition(".")[2] for key in keys)}
    report_weights(name, left, f"It was loaded as a {type(model).__name__}. If it has a head of its own, that is lost.")

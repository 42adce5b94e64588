"""Reads a folder as sentence-transformers does: its modules, their settings and weights, and its prompts."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from octavo.errors import OctavoError, unknown
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.unread import report_settings, warn
from octavo.tasks.registry import task_class
from octavo.tasks.task import Role

MODULES_FILE, MODEL_FILE = "modules.json", "config_sentence_transformers.json"
TRANSFORMER_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
STATIC = "StaticEmbedding"

# Each mode, in the order that their results are joined, with its flag in older files.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_OLD_NAMES = {"model_args": "model_kwargs", "tokenizer_args": "processor_kwargs", "config_args": "config_kwargs"}
_FEATURES = ("module_input_name", "module_output_name")

# Each module that Octavo has, with the settings that it honours or that change no answer.
_SETTINGS = {
    "Transformer": (
        *("transformer_task", "modality_config", "module_output_name", "processing_kwargs", "max_seq_length"),
        *("do_lower_case", "unpad_inputs", *_OLD_NAMES.values()),
    ),
    STATIC: (),
    "Pooling": ("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension", *_MODES.values()),
    "Dense": ("in_features", "out_features", "bias", "activation_function", "use_residual", *_FEATURES),
    "LayerNorm": ("dimension",),
    "Normalize": _FEATURES,
    "Dropout": ("dropout",),
    "LogitScore": ("true_token_id", "false_token_id", "module_input_name"),
}
_MODEL_SETTINGS = (
    *("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn"),
    *("__version__", "similarity_fn_name", "keep_in_fp32_modules", "requirements"),
)
_HARMLESS_MODEL_OPTIONS = ("dtype", "torch_dtype", "attn_implementation", "device_map", "low_cpu_mem_usage")
_HUB_OPTIONS = ("trust_remote_code", "subfolder", "token", "cache_dir", "revision", "local_files_only")
_ROLES = {"SentenceTransformer": (Role.EMBEDDER,), "CrossEncoder": (Role.RERANKER, Role.CLASSIFIER)}


@dataclass(frozen=True)
class SentenceModule:
    kind: str
    path: str = ""
    config: Mapping[str, Any] = field(default_factory=dict)
    repository: Repository | None = None  # where its weights are


@dataclass(frozen=True)
class Pipeline:
    """A sentence-transformers model: an input module, those after it, and the settings of the whole."""

    modules: tuple[SentenceModule, ...] = ()
    config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def first(self) -> SentenceModule:
        return self.modules[0] if self.modules else SentenceModule("Transformer")

    @property
    def head(self) -> tuple[SentenceModule, ...]:
        return self.modules[1:]

    @property
    def is_cross_encoder(self) -> bool:
        return bool(self.modules) and self.config.get("model_type") == "CrossEncoder"

    @property
    def scored_tokens(self) -> list[int]:
        """The tokens whose logits a LogitScore module reads: a yes, and perhaps a no."""
        scorers = [module.config for module in self.head if module.kind == "LogitScore"]
        return [one[key] for one in scorers for key in ("true_token_id", "false_token_id") if one.get(key) is not None]

    def options(self, name: str) -> dict[str, Any]:
        """The saved options for loading the configuration or the tokenizer. The library sets the hub's itself."""
        return {key: value for key, value in (self.first.config.get(name) or {}).items() if key not in _HUB_OPTIONS}


def read_pipeline(repository: Repository, task: str | None) -> Pipeline:
    """A repository's pipeline. It has no modules if there are none, or if they were made for another task."""
    listing = repository.json(MODULES_FILE)
    if listing is None:
        return Pipeline()
    config = repository.settings(MODEL_FILE) or {}
    kind, role = config.get("model_type", "SentenceTransformer"), task_class(task).role
    if kind not in _ROLES and task is None:
        raise OctavoError(f"{repository.name} is a {kind} model, which Octavo lacks. It has: {', '.join(_ROLES)}.")
    if task is not None and role not in _ROLES.get(kind, ()):
        warn(f"{repository.name} is a {kind} model, so for {task} its modules and settings are left out")
        return Pipeline()
    if not isinstance(listing, list) or not all(isinstance(entry, dict) and "type" in entry for entry in listing):
        raise OctavoError(f"{MODULES_FILE} in {repository.name} is not a list of modules")
    pipeline = Pipeline(tuple(_read_module(repository, entry) for entry in listing), config)
    if [place for place, module in enumerate(pipeline.modules) if module.kind in ("Transformer", STATIC)] != [0]:
        raise OctavoError(f"{MODULES_FILE} in {repository.name} must start with its one Transformer or {STATIC} module")
    report_settings(f"{MODEL_FILE} in {repository.name}", config, _MODEL_SETTINGS)
    report_settings(f"model_kwargs in {repository.name}", pipeline.options("model_kwargs"), _HARMLESS_MODEL_OPTIONS)
    for name in _OLD_NAMES.values():
        repository.check_options(name, pipeline.options(name), may_name_files=False)
    wanted = {MODEL_FILE, posixpath.join(pipeline.first.path, TRANSFORMER_FILES[0])}
    if unfetched := sorted(wanted & repository.unreachable):
        warn(f"cannot fetch {' or '.join(unfetched)} of {repository.name}, so any settings there are left out")
    return pipeline


def _read_module(repository: Repository, entry: Mapping[str, Any]) -> SentenceModule:
    spelled, path = str(entry["type"]), posixpath.normpath(entry.get("path") or ".")
    kind, path = spelled.rpartition(".")[2], "" if path == "." else path
    if not spelled.startswith("sentence_transformers.") or kind not in _SETTINGS:
        raise OctavoError(
            f"{MODULES_FILE} names the module {spelled!r}, which Octavo lacks. It has: {', '.join(_SETTINGS)}."
        )
    report_settings(f"{MODULES_FILE} in {repository.name}", entry, ("idx", "name", "path", "type", "kwargs"))
    names = TRANSFORMER_FILES if kind == "Transformer" else () if kind == STATIC or not path else ("config.json",)
    files = (posixpath.join(path, name) for name in names)
    file, config = next(((file, found) for file in files if (found := repository.settings(file))), ("", {}))
    if not config and kind in ("Pooling", "Dense", "LogitScore"):
        raise OctavoError(f"the {kind} module of {repository.name} has no {path}/config.json")
    config = {_OLD_NAMES.get(key, key): value for key, value in config.items()}
    module = SentenceModule(kind, path, config, repository)
    if kind == "Pooling":
        pooling_modes(config)  # an unknown one is an error
    report_settings(f"{file} in {repository.name}", config, _SETTINGS[kind])
    return module


def default_pooling(config: Any) -> SentenceModule:
    """The pooling that sentence-transformers chooses for a model that lists no modules."""
    architecture = (getattr(config, "architectures", None) or [""])[0]
    is_causal = architecture.endswith("ForCausalLM") and getattr(config, "is_causal", True)
    return SentenceModule("Pooling", config={"pooling_mode": "lasttoken" if is_causal else "mean"})


def yes_or_no_pipeline(name: str, tokenizer: Any) -> Pipeline:
    """The modules that a CrossEncoder gives a language model that lists none: the logit of "yes" less that of "no"."""
    yes, no = (None, None) if tokenizer is None else tokenizer.convert_tokens_to_ids(["yes", "no"])
    if tokenizer is None or {yes, no} & {None, tokenizer.unk_token_id}:
        raise OctavoError(f'{name} is a language model, which reranks only if its tokenizer has "yes" and "no"')
    modalities: dict[str, Any] = {"message": {}} if tokenizer.chat_template else {}
    first = SentenceModule("Transformer", config={"transformer_task": "text-generation", "modality_config": modalities})
    score = SentenceModule("LogitScore", config={"true_token_id": yes, "false_token_id": no})
    return Pipeline((first, score), {"model_type": "CrossEncoder"})


def pooling_modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    flagged = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    listed = config.get("pooling_mode") or [mode for mode, flag in _MODES.items() if flag in flagged] or "mean"
    modes = (listed,) if isinstance(listed, str) else tuple(listed)
    for name in [*modes, *(flag for flag in flagged if flag not in _MODES.values())]:
        if name not in _MODES:
            raise unknown("pooling mode", name, _MODES)
    return modes

"""Reads a folder as sentence-transformers does: its modules, their settings and weights, and its prompts."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from octavo.errors import OctavoError, unknown
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.unread import report_settings, warn
from octavo.interop.imported import MODEL_FILE, MODULES_FILE, TRANSFORMER_FILES
from octavo.tasks.registry import task_class
from octavo.tasks.task import Role

STATIC, SPARSE_STATIC, ROUTER, MASK = "StaticEmbedding", "SparseStaticEmbedding", "Router", "MultiVectorMask"
SPARSE, MULTI_VECTOR = "SparseEncoder", "MultiVectorEncoder"

# The library passes a dict of features from module to module. These are its keys.
TOKENS, SENTENCE, LOGITS = "token_embeddings", "sentence_embedding", "causal_logits"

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
        *("do_lower_case", "unpad_inputs", "query_length", "document_length", "query_expansion", *_OLD_NAMES.values()),
    ),
    STATIC: (),
    SPARSE_STATIC: ("frozen", "path"),
    ROUTER: (),
    MASK: ("skiplist_words", "skiplist_tasks", "keep_only_token_ids"),
    "SpladePooling": (
        *("pooling_strategy", "activation_function", "chunk_size", "embedding_dimension", "word_embedding_dimension"),
    ),
    "Pooling": ("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension", *_MODES.values()),
    "Dense": ("in_features", "out_features", "bias", "activation_function", "use_residual", *_FEATURES),
    "LayerNorm": ("dimension",),
    "Normalize": _FEATURES,
    "Dropout": ("dropout",),
    "LogitScore": ("true_token_id", "false_token_id", "module_input_name"),
}
# Older classes, each with the one that it now is and the settings that it implies.
_OLD_MODULES: dict[str, tuple[str, dict[str, str]]] = {
    "MLMTransformer": ("Transformer", {"transformer_task": "fill-mask"}),
    "CLIPModel": ("Transformer", {}),
    "Asym": (ROUTER, {}),
    "IDF": (SPARSE_STATIC, {}),
}
_PYLATE_DENSE = "pylate.models.Dense.Dense"
_MODEL_SETTINGS = (
    *("model_type", "prompts", "default_prompt_name", "truncate_dim", "activation_fn", "similarity_fn_name"),
    *("__version__", "keep_in_fp32_modules", "requirements"),
)
_HARMLESS_MODEL_OPTIONS = ("dtype", "torch_dtype", "attn_implementation", "device_map", "low_cpu_mem_usage")
_HUB_OPTIONS = ("trust_remote_code", "subfolder", "token", "cache_dir", "revision", "local_files_only")
_ROLES = {
    "SentenceTransformer": (Role.EMBEDDER, Role.MULTI_VECTOR),  # the second if it projects its tokens, as PyLate's do
    "CrossEncoder": (Role.RERANKER, Role.CLASSIFIER),
    SPARSE: (Role.SPARSE,),
    MULTI_VECTOR: (Role.MULTI_VECTOR,),
    "ColBERT": (Role.MULTI_VECTOR,),
}


@dataclass(frozen=True)
class SentenceModule:
    kind: str
    path: str = ""
    config: Mapping[str, Any] = field(default_factory=dict)
    repository: Repository | None = None  # where its weights are
    only_weights: tuple[str, ...] = ()  # if it shares its file with another module

    @property
    def input(self) -> str:
        return self.config.get("module_input_name") or SENTENCE


@dataclass(frozen=True)
class Pipeline:
    """A sentence-transformers model: an input module, those after it, and the settings of the whole."""

    modules: tuple[SentenceModule, ...] = ()
    config: Mapping[str, Any] = field(default_factory=dict)
    routes: tuple[str | None, ...] = (None,)  # those of a Router that lead to these modules. None is a call with none
    markers: tuple[str, ...] = ()  # the prefixes of queries and documents that must each be one token

    PYLATE_SETTINGS: ClassVar = (
        *("query_length", "document_length", "query_expansion", "do_query_expansion", "attend_to_expansion_tokens"),
        *("attend_to_mask_tokens", "query_prefix", "document_prefix", "skiplist_words"),
    )

    @property
    def role(self) -> Role | None:
        """The kind of embedder that the files declare, if it is not a dense one."""
        kind = self.config.get("model_type") if self.modules else None
        is_pylate = kind in (None, "SentenceTransformer") and "query_prefix" in self.config
        return (
            Role.MULTI_VECTOR if is_pylate else _ROLES[kind][0] if kind in (SPARSE, MULTI_VECTOR, "ColBERT") else None
        )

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
    is_listing = isinstance(listing, list) and all(isinstance(entry, dict) and "type" in entry for entry in listing)
    if task is not None and role not in _ROLES.get(kind, ()):
        warn(f"{repository.name} is a {kind} model, so for {task} its modules and settings are left out")
        towers = [entry for entry in listing if str(entry["type"]).endswith(".CLIPModel")] if is_listing else []
        return Pipeline(tuple(read_module(repository, entry) for entry in towers[:1]))  # which lie in its folder
    if not is_listing or not listing:
        raise OctavoError(f"{MODULES_FILE} in {repository.name} is not a list of modules")
    pipeline = Pipeline(tuple(read_module(repository, entry) for entry in listing), config)
    of_role = {Role.SPARSE: ("max_active_dims",), Role.MULTI_VECTOR: Pipeline.PYLATE_SETTINGS, None: ()}
    known = (*_MODEL_SETTINGS, *of_role.get(role or pipeline.role, ()))
    report_settings(f"{MODEL_FILE} in {repository.name}", config, known)
    wanted = {MODEL_FILE, posixpath.join(pipeline.first.path, TRANSFORMER_FILES[0])}
    if unfetched := sorted(wanted & repository.unreachable):
        warn(f"cannot fetch {' or '.join(unfetched)} of {repository.name}, so any settings there are left out")
    return pipeline


def check_pipeline(repository: Repository, pipeline: Pipeline) -> None:
    """Checks the input module, once any Router has been replaced by one route's modules."""
    inputs = [place for place, one in enumerate(pipeline.modules) if one.kind in ("Transformer", STATIC, SPARSE_STATIC)]
    if inputs != [0] and pipeline.modules:
        raise OctavoError(f"{MODULES_FILE} in {repository.name} must start with its one Transformer or {STATIC} module")
    report_settings(f"model_kwargs in {repository.name}", pipeline.options("model_kwargs"), _HARMLESS_MODEL_OPTIONS)
    for name in _OLD_NAMES.values():
        repository.check_options(name, pipeline.options(name), may_name_files=False)


def read_module(repository: Repository, entry: Mapping[str, Any]) -> SentenceModule:
    spelled, path = str(entry["type"]), posixpath.normpath(entry.get("path") or ".")
    kind, path = spelled.rpartition(".")[2], "" if path == "." else path
    kind, implied = _OLD_MODULES.get(kind, (kind, {}))
    if not (spelled.startswith("sentence_transformers.") or spelled == _PYLATE_DENSE) or kind not in _SETTINGS:
        raise OctavoError(
            f"{MODULES_FILE} names the module {spelled!r}, which Octavo lacks. It has: {', '.join(_SETTINGS)}."
        )
    report_settings(f"{MODULES_FILE} in {repository.name}", entry, ("idx", "name", "path", "type", "kwargs"))
    names: tuple[str, ...] = TRANSFORMER_FILES if kind == "Transformer" else ("config.json",)
    if kind in (STATIC, ROUTER) or not (path or kind in ("Transformer", SPARSE_STATIC)):
        names = ()
    files = (posixpath.join(path, name) for name in names)
    file, config = next(((file, found) for file in files if (found := repository.settings(file))), ("", {}))
    if not config and kind in ("Pooling", "Dense", "LogitScore"):
        raise OctavoError(f"the {kind} module of {repository.name} has no {path}/config.json")
    config = implied | {_OLD_NAMES.get(key, key): value for key, value in config.items()}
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


def splade_pipeline() -> Pipeline:
    """The modules that a SparseEncoder gives a masked language model that lists none."""
    first = SentenceModule("Transformer", config={"transformer_task": "fill-mask"})
    return Pipeline((first, SentenceModule("SpladePooling")), {"model_type": SPARSE})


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

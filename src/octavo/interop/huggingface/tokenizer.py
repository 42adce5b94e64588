"""Takes a tokenizer as the `tokenizers` library's own JSON, so that running it needs no transformers."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from octavo.errors import OctavoError, first_line
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.siglip_tokenizer import convert_siglip
from octavo.interop.huggingface.unread import report_library_settings
from octavo.interop.imported import TOKENIZER_FILES
from octavo.storage.task_settings import TaskSettings

_NO_LIMIT = 10**9  # transformers writes 1e30 for "none"


def find_tokenizer(repository: Repository, folder: str = "", options: Mapping[str, Any] | None = None) -> Any:
    """A repository's tokenizer, or None. Given no files, transformers would silently make an empty one."""
    if not any(repository.path(str(Path(folder, file))) for file in TOKENIZER_FILES):
        return None
    for file in ("config.json", "tokenizer_config.json"):
        repository.check_settings(str(Path(folder, file)))
    tokenizer = repository.load(transformers.AutoTokenizer, "tokenizer", subfolder=folder, **options or {})
    saved = (repository.settings(file := posixpath.join(folder, "tokenizer_config.json")) or {}) | dict(options or {})
    report_library_settings(f"{file} in {repository.name}", saved, [tokenizer])
    return tokenizer


def load_tokenizer(source: Any, trust_remote_code: bool) -> Any:
    """The tokenizer of a hub name, a folder, a tokenizer.json or a tokenizer object."""
    if not isinstance(source, str | os.PathLike):
        return source
    source = os.path.expanduser(source)
    if Path(source).is_file():
        try:
            return tokenizers.Tokenizer.from_file(source)
        except Exception as error:
            raise OctavoError(f"{source} is not a tokenizer.json: {first_line(error)}") from error
    tokenizer = find_tokenizer(Repository(source, trust_remote_code=trust_remote_code))
    if tokenizer is None:
        raise OctavoError(f"found no tokenizer in {source!r}")
    return tokenizer


def make_lowercase(backend: tokenizers.Tokenizer) -> None:
    """Applies sentence-transformers' `do_lower_case`, which leaves the spelling of special tokens alone."""
    steps = [tokenizers.normalizers.Lowercase(), *([] if backend.normalizer is None else [backend.normalizer])]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)


def tokenizer_settings(tokenizer: Any, lowercase: bool = False) -> TaskSettings:
    is_siglip = type(tokenizer).__name__ == "SiglipTokenizer" and hasattr(tokenizer, "sp_model")
    backend = convert_siglip(tokenizer) if is_siglip else getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, tokenizers.Tokenizer):
        raise OctavoError(
            f"{type(tokenizer).__name__} is not backed by the `tokenizers` library. Give a tokenizer that is."
        )
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    truncation = copy.truncation or {}
    limit = getattr(tokenizer, "model_max_length", None) or truncation.get("max_length")
    pad_id = getattr(tokenizer, "pad_token_id", None) or (copy.padding or {}).get("pad_id", 0)
    copy.no_truncation()
    copy.no_padding()
    if lowercase:
        make_lowercase(copy)
    masks = (getattr(tokenizer, "mask_token_id", None), copy.token_to_id("[MASK]"), copy.token_to_id("<mask>"))
    return TaskSettings(
        copy.to_str(),
        max_length=int(limit) if limit and limit < _NO_LIMIT else None,
        pad_id=pad_id,
        mask_id=next((mask for mask in masks if mask is not None), None),
        uses_token_types="token_type_ids" in getattr(tokenizer, "model_input_names", ["token_type_ids"]),
        truncates_left=getattr(tokenizer, "truncation_side", truncation.get("direction")) == "left",
        splits_special_tokens=bool(getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)),
    )

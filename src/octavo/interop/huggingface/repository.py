"""The files of a hub model or a local folder, behind one interface."""

from __future__ import annotations

import contextlib
import functools
import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import transformers
from huggingface_hub import errors as hub_errors

from octavo.errors import OctavoError, first_line
from octavo.interop.huggingface.lazy_checkpoint import reading_weights
from octavo.interop.huggingface.quantized import QuantizedCheckpoint
from octavo.interop.imported import HubAccess
from octavo.support.quiet import quiet

_FILE_LISTS = ("fast_tokenizer_files", "configuration_files")
_PATH_SETTINGS = ("vocab", "merges", "gguf_file")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_read_pickled = functools.partial(torch.load, map_location="cpu", weights_only=True)


@dataclass
class Repository:
    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    unreachable: set[str] = field(default_factory=set)  # files that may exist, but are not cached and cannot be fetched
    reads_lazily: bool = False  # whether the models that are loaded from it leave their matrices in its files
    access: HubAccess = field(default_factory=HubAccess)
    quantized: list[QuantizedCheckpoint] = field(default_factory=list)  # those of its folders that have been found

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @functools.cached_property
    def _commit(self) -> str | None:
        """The revision, resolved once, so that every file is of one commit. If that fails, fetching one says why."""
        with contextlib.suppress(Exception), quiet():  # offline, it would warn that it takes the cached commit
            if not self.is_local:
                return huggingface_hub.resolve_revision(self.name, revision=self.revision, **self.access.options)
        return self.revision

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self._commit, "trust_remote_code": self.trust_remote_code, **self.access.options}

    def path(self, file: str) -> Path | None:
        if ".." in Path(file).parts or Path(file).is_absolute():
            raise OctavoError(f"{self.name} names the path {file!r}, which is outside its folder")
        if self.is_local:
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self._commit, **self.access.options))
        except hub_errors.GatedRepoError as error:
            raise OctavoError(
                f"the model {self.name!r} is gated. Ask for access at https://huggingface.co/{self.name}, and log in "
                "with `hf auth login`."
            ) from error
        except hub_errors.LocalEntryNotFoundError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status == HTTPStatus.NOT_FOUND or self._is_known_to_lack(file):
                return None
            if status is None:  # there is no network
                self.unreachable.add(file)
                return None
            # To go on without the file would compile another model than the one that was asked for.
            raise self.not_found(f"it answered {status} for {file}") from error
        except hub_errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise self.not_found(first_line(error)) from error

    def _is_known_to_lack(self, file: str) -> bool:
        return huggingface_hub.try_to_load_from_cache(self.name, file, self.access.cache_dir, self.revision) is not None

    def not_found(self, reason: str) -> OctavoError:
        return OctavoError(
            f"cannot find the model {self.name!r}: it is not a folder here, and Hugging Face did not provide it "
            f"({reason}). Check the name and the revision, and log in if it is private."
        )

    def json(self, file: str) -> Any:
        """A JSON file's contents, or None if there is no such file."""
        path = self.path(file)
        try:
            return None if path is None else json.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise OctavoError(f"{file} in {self.name} is not valid JSON: {first_line(error)}") from error

    def settings(self, file: str) -> dict[str, Any] | None:
        """A JSON file that must hold an object, or None if there is no such file."""
        found = self.json(file)
        if not isinstance(found, dict | None):
            raise OctavoError(f"{file} in {self.name} must hold a JSON object, not {type(found).__name__}")
        return found

    def has_weights(self, folder: str) -> bool:
        files = (*_WEIGHT_FILES, *(f"{file}.index.json" for file in _WEIGHT_FILES))
        return any(self.path(posixpath.join(folder, file)) for file in files)

    def weights(self, folder: str = "", files: Sequence[str] = _WEIGHT_FILES) -> dict[str, Any]:
        for file in files:
            if path := self.path(file := posixpath.join(folder, file)):
                read = safetensors.torch.load_file if file.endswith(".safetensors") else _read_pickled
                try:
                    return dict(read(path))
                except Exception as error:
                    raise OctavoError(f"cannot read {file} in {self.name}: {first_line(error)}") from error
        raise OctavoError(f"{f'the module {folder!r} of ' if folder else ''}{self.name} has no weights file")

    def check_settings(self, file: str) -> None:
        self.check_options(file, self.settings(file) or {})

    def check_options(self, file: str, options: Mapping[str, Any], may_name_files: bool = True) -> None:
        """Refuses options that would have transformers open a path outside the folder, or fetch a kernel's code."""
        for key, value in options.items():
            if key in _FILE_LISTS and isinstance(value, list):
                for name in value:
                    self.path(str(name))
            elif isinstance(value, str) and (key in _PATH_SETTINGS or (key.endswith("_file") and not may_name_files)):
                raise OctavoError(f"{file} in {self.name} names the path {value!r:.80}, which is outside its folder")
            elif "_implementation" in key and "/" in str(value) and not self.trust_remote_code:
                raise OctavoError(f"{self.name} names code in {value!r:.80}. If you trust it, set trust_remote_code.")

    def open_quantized(self, folder: str, config: Mapping[str, Any]) -> None:
        """From now on, the quantized checkpoint in this folder loads as the float model that it stands for."""
        index = self.settings(posixpath.join(folder, f"{_WEIGHT_FILES[0]}.index.json")) or {}
        names = sorted({str(name) for name in index.get("weight_map", {}).values()}) or _WEIGHT_FILES[:1]
        files = [path for name in names if (path := self.path(posixpath.join(folder, name)))]
        if len(files) < len(names):
            raise OctavoError(f"{self.name} is quantized, so its weights must be in {', '.join(names)}")
        self.quantized.append(QuantizedCheckpoint(self.name, config, files))

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """The context in which a library loads its weights."""
        return reading_weights(self.reads_lazily, self.quantized)

    def load(self, loader: Any, what: str, **options: Any) -> Any:
        try:
            with quietly(), self.reading():
                return loader.from_pretrained(self.name, **self.hub_options, **options)
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise OctavoError(
                    f"{self.name} needs its own Python code. If you trust it, set trust_remote_code."
                ) from error
            raise OctavoError(f"cannot load the {what} of {self.name!r}: {first_line(error)}") from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the loading report, whose findings we check ourselves."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    # The hub's download bars stay, since a download is the part that takes long.
    hook = logging.set_tqdm_hook(lambda factory, args, options: factory(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)

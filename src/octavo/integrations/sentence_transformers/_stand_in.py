"""What the four classes share: opening a model, prompts, and the arguments that only concern PyTorch."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from octavo.errors import OctavoError, checked_path, positive_integer
from octavo.integrations.sentence_transformers._arrays import ArgumentError, Results
from octavo.interop.imported import HubAccess, is_sentence_model
from octavo.loading import SUFFIX, open_model
from octavo.loading.order import Order
from octavo.model import Model, contents_of, entry_of, router_of, with_settings
from octavo.quantization.recipe import Recipe, as_recipe
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.embedding_tasks import TokenWeights

# The models that the hub has from before it had organizations. Any other short name is the library's own.
_WITHOUT_ORGANIZATION = re.compile(
    r"albert-\w+-v\d|(distil)?bert-(base|large)-((multilingual-|german-)?(un)?cased|chinese)"
    r"|(xlm-|distil)?roberta-(base|large)|camembert-base|t5-\w+|(distil)?gpt2(-\w+)?"
)
# The library's arguments that Octavo can honour only at these values, which ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("modules", "kernel_config", "model_card_data", "pool", "chunk_size"), (None,)),
    **dict.fromkeys(("model_kwargs", "processor_kwargs", "tokenizer_kwargs", "config_kwargs"), (None, {})),
    "processing_kwargs": (None, {}),
    "keep_in_fp32_modules": (None, []),
    "use_kernels": (False,),
    "backend": ("torch",),
    "num_workers": (None, 0),
    **dict.fromkeys(("automodel_args", "tokenizer_args", "config_args"), (None, {})),
}

Self = TypeVar("Self", bound="StandIn")


def refuse_others(arguments: Mapping[str, Any]) -> None:
    """Raises for any of these arguments that asks for something."""
    for name, value in arguments.items():
        if name == "device":
            if value is not None and str(value) not in ("cpu", "cpu:0"):
                raise ArgumentError(f"Octavo runs on the CPU, so it cannot honour device={value!r:.60}")
        elif name not in _NEUTRAL:
            raise ArgumentError(f"Octavo does not know the argument {name!r}, so it cannot honour it")
        elif not any(type(value) is type(neutral) and value == neutral for neutral in _NEUTRAL[name]):
            raise ArgumentError(f"Octavo cannot honour {name}={value!r:.60}. Leave it out.")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuses what is not a whole number. Unlike `positive_integer`'s, the error is also a ValueError."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r:.40}")


class _ModelCard:
    """Where the library's evaluators leave their results."""

    def __init__(self, model: Model) -> None:
        self.metrics: dict[str, Any] = {}
        self.base_model = f"{contents_of(model).source} in {model.recipe}"  # the key of `mine_hard_negatives`' cache

    def set_evaluation_metrics(self, evaluator: object, metrics: Mapping[str, Any], *_: Any, **__: Any) -> None:
        self.metrics.update(metrics)


class _Device(str):
    """What a program reads of a `torch.device`."""

    type = "cpu"


class StandIn:
    """A compiled model, which is `octavo_model`, behind the library's interface."""

    _tasks: ClassVar[tuple[str, ...]]  # the first is the one to compile for
    _organization: ClassVar[str | None] = None
    _default_prompts: ClassVar[Mapping[str, str]] = {}
    device = _Device("cpu")

    def __init__(
        self,
        model_name_or_path: Any,
        *,
        recipe: str | os.PathLike[str] | Recipe | None = None,
        threads: int | None = None,
        prompts: Mapping[str, str] | None = None,
        default_prompt_name: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        token: str | bool | None = None,
        cache_folder: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        **others: Any,
    ) -> None:
        refuse_others(others)
        cache_folder = cache_folder or os.environ.get("SENTENCE_TRANSFORMERS_HOME")
        access = HubAccess(token, checked_path(cache_folder) if cache_folder else None, local_files_only)
        is_cross_encoder = "rerank" in self._tasks
        task = None if is_cross_encoder else self._tasks[0]
        asked = None if recipe is None else as_recipe(recipe)
        order = Order(asked, task, revision, trust_remote_code, access, is_cross_encoder)
        self.octavo_model, self._came_compiled = self._open(model_name_or_path, threads, order)
        if self.octavo_model.task not in self._tasks:
            wanted, found = " or ".join(self._tasks), self.octavo_model.task
            raise ArgumentError(f"a {type(self).__name__} needs a model whose task is {wanted}, and not {found}")
        self.prompts = {**self._default_prompts, **self.octavo_model.prompts, **(prompts or {})}
        self.default_prompt_name = default_prompt_name or self._settings.default_prompt
        self._prompt(None, None)  # checks the default
        self.model_card_data = _ModelCard(self.octavo_model)

    def _open(self, source: Any, threads: int | None, order: Order) -> tuple[Model, bool]:
        """The model, and whether it came compiled."""
        if isinstance(source, Model):
            if (mismatch := order.mismatch(source)) or order.revision or threads not in (None, source.threads):
                raise ArgumentError(f"the model is loaded already, {mismatch or 'with its revision and threads'}")
            return source, True
        if is_sentence_model(source):
            from octavo.compiler.pipeline import compile_and_warn

            options = {"task": order.task, "trust_remote_code": order.trust_remote_code, "revision": order.revision}
            return compile_and_warn(source, recipe=order.recipe, threads=threads, **options), False
        name = checked_path(source)
        is_short = "/" not in name and not name.endswith(SUFFIX) and not os.path.exists(name)
        if self._organization and is_short and not _WITHOUT_ORGANIZATION.fullmatch(name):
            name = f"{self._organization}/{name}"
        model, file = open_model(name, threads, order)
        return model, file is not None

    @property
    def _settings(self) -> TaskSettings:
        settings = entry_of(self.octavo_model).settings
        assert settings is not None
        return settings

    @property
    def _results(self) -> Results:
        return Results(may_import_torch=not self._came_compiled)

    @property
    def max_seq_length(self) -> int | None:
        return self.octavo_model.max_length

    @max_seq_length.setter
    def max_seq_length(self, length: int) -> None:
        entries = router_of(self.octavo_model).entries
        uncut = {name for name, entry in entries.items() if entry.kind.takes_images or entry.kind is TokenWeights}
        for name in entries.keys() - uncut:
            entries[name].text_task.request({"max_length": length})  # which checks it
        length = positive_integer("max_seq_length", length)
        self.octavo_model = with_settings(self.octavo_model, uncut, max_length=length)
        vars(self).pop("tokenizer", None)

    def get_max_seq_length(self) -> int | None:
        return self.max_seq_length

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' tokenizer if there is PyTorch, and else that of `tokenizers`. Changing it changes no result."""
        backend = self.octavo_model.tokenizer
        if self._results.torch is None:
            return backend
        try:
            from transformers import PreTrainedTokenizerFast
        except ImportError:
            return backend
        settings, frame = self._settings, backend.encode("").ids  # the tokens around every text say which is which
        special = {"pad_token": settings.pad_id, "mask_token": settings.mask_id}
        special |= zip(("cls_token", "sep_token") if len(frame) == 2 else ("eos_token",), frame, strict=False)
        named = {name: backend.id_to_token(token) for name, token in special.items() if token is not None}
        segments = ["token_type_ids"] if settings.uses_token_types else []
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            model_max_length=self.max_seq_length,
            model_input_names=["input_ids", *segments, "attention_mask"],
            unk_token=getattr(backend.model, "unk_token", None),
            **named,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the compiled model, with the settings that it now has, to a .octavo file or into a folder."""
        file, model = Path(checked_path(path)), with_settings(self.octavo_model, **self._settings_to_save())
        if file.suffix != SUFFIX:
            try:
                file.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise OctavoError(f"cannot make the folder {file}: {error.strerror}") from error
            file /= f"model{SUFFIX}"
        model.save(file)

    save_pretrained = save

    def _settings_to_save(self) -> dict[str, Any]:
        """Raises for one that a file cannot hold."""
        return {"prompts": dict(self.prompts), "default_prompt": self.default_prompt_name}

    def to(self: Self, device: Any) -> Self:
        refuse_others({"device": device})
        return self

    def eval(self: Self) -> Self:
        return self

    cpu = eval

    def evaluate(self, evaluator: Callable[..., Any], output_path: str | None = None) -> Any:
        if output_path is not None:
            os.makedirs(output_path, exist_ok=True)
        return evaluator(self, output_path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.octavo_model!r})"

    def _prompt(self, prompt: str | None, prompt_name: str | None) -> str:
        if prompt is not None and prompt_name is not None:
            raise ArgumentError("give either prompt or prompt_name")
        name = prompt_name or self.default_prompt_name
        if prompt is None and name is not None and name not in self.prompts:
            raise ArgumentError(f"the prompt {name!r} is not among the model's: {', '.join(self.prompts)}")
        return (self.prompts[name] or "" if name is not None else "") if prompt is None else prompt

    def _predict(self, items: list[Any], batch_size: int, show_progress_bar: bool | None, **options: Any) -> list[Any]:
        """The model's results.

        `batch_size` is only checked. Octavo cuts batches by tokens, and no result depends on them.
        """
        check_count("batch_size", batch_size)
        if show_progress_bar is None:
            show_progress_bar = logging.getLogger("sentence_transformers").isEnabledFor(logging.INFO)
        router = router_of(self.octavo_model)
        if not show_progress_bar:
            return router.predict(items, options)
        from tqdm.auto import tqdm

        with tqdm(total=len(items), desc="Items") as bar:
            return router.predict(items, options, on_done=bar.update)

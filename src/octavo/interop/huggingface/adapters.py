"""Folders that hold a PEFT adapter, such as LoRA. It is merged into its base, so that it costs nothing to run."""

from __future__ import annotations

import copy
import posixpath
import warnings
from typing import Any

from octavo.errors import OctavoError, blaming
from octavo.interop.huggingface.repository import Repository, quietly
from octavo.interop.huggingface.unread import report_settings, report_weights
from octavo.support.extras import importing_extra

_FILE = "adapter_config.json"
_HEADS = {
    "FEATURE_EXTRACTION": "Model",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
}
_CLASSIFIERS = ("classifier.out_proj.weight", "classifier.weight", "score.weight")


class Adapter:
    def __init__(self, repository: Repository, folder: str, settings: dict[str, Any]) -> None:
        self._repository, self._folder, self._settings = repository, folder, settings
        self._weights = repository.weights(folder, ("adapter_model.safetensors", "adapter_model.bin"))
        if not isinstance(base := settings.get("base_model_name_or_path"), str):
            raise OctavoError(f"{_FILE} in {repository.name} does not name its base model")
        self.base = Repository(base, settings.get("revision"), repository.trust_remote_code, access=repository.access)

    @classmethod
    def find(cls, repository: Repository, folder: str) -> Adapter | None:
        settings = repository.settings(posixpath.join(folder, _FILE))
        return None if settings is None else cls(repository, folder, settings)

    @property
    def head(self) -> str | None:
        """How the name of the class that it was trained on ends, if it says."""
        return _HEADS.get(self._settings.get("task_type") or "")

    @property
    def label_count(self) -> int | None:
        counts = (len(weight) for end in _CLASSIFIERS for key, weight in self._weights.items() if key.endswith(end))
        return next(counts, None)

    @property
    def is_dora(self) -> bool:
        return bool(self._settings.get("use_dora"))

    def merged_into(self, model: Any) -> tuple[Any, set[str]]:
        """The model with the adapter merged, and the names of the whole weights that the adapter brought."""
        with importing_extra("reading an adapter", "torch"):
            import peft
        name, kind = self._repository.name, self._settings.get("peft_type")
        if kind not in list(peft.PEFT_TYPE_TO_CONFIG_MAPPING):
            raise OctavoError(f"{_FILE} in {name} has the peft_type {kind!r:.40}, which peft {peft.__version__} lacks")
        with blaming(f"cannot merge the adapter of {name}", Exception), quietly(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what peft would warn of is reported below
            known = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind].__dataclass_fields__
            config = peft.get_peft_config({key: value for key, value in self._settings.items() if key in known})
            if config.is_prompt_learning:
                raise ValueError(f"{kind} adds tokens and not weights")
            if config.task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM"):  # whose wrappers need a model that generates
                config.task_type = None
            self._fit_vocabulary(model)
            adapted = peft.get_peft_model(model, config)
            expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
            weights = self._renamed_for(model, expected)
            if lacking := sorted(expected - weights.keys()):
                raise ValueError(f"it lacks {lacking[0]}")
            unused = peft.set_peft_model_state_dict(adapted, weights).unexpected_keys
            _untie_adapted_layers(model, peft.tuners.tuners_utils.BaseTunerLayer)
            merged = adapted.merge_and_unload().eval()
        report_settings(f"{_FILE} in {name}", self._settings, known)
        report_weights(f"the adapter of {name}", unused)
        return merged, {key.removeprefix("base_model.model.") for key in weights}

    def _fit_vocabulary(self, model: Any) -> None:
        """Resizes the base's token table to the one that the adapter brings, if it was trained with added tokens."""
        if model.main_input_name != "input_ids":
            return
        table = model.get_input_embeddings()
        name = next(path for path, part in model.named_modules() if part is table).rpartition(".")[2]
        ends = (f".{name}.weight", f".{name}.base_layer.weight")
        rows = next((len(weight) for key, weight in self._weights.items() if key.endswith(ends)), len(table.weight))
        if rows != len(table.weight):
            model.resize_token_embeddings(rows, mean_resizing=False)

    def _renamed_for(self, model: Any, expected: Any) -> dict[str, Any]:
        """The weights under the names that this model has. One with no head lacks the base's prefix."""
        outer, inner = "base_model.model.", f"base_model.model.{model.base_model_prefix}."
        spellings = ((key, outer + key, outer + key.removeprefix(inner)) for key in self._weights)
        names = [next((name for name in names if name in expected), names[0]) for names in spellings]
        return dict(zip(names, self._weights.values(), strict=True))


def _untie_adapted_layers(model: Any, adapted_class: type[Any]) -> None:
    """Gives each adapted layer its own weights. Merging into a tied token table would change the head as well."""
    for layer in model.modules():
        if isinstance(layer, adapted_class):
            base = layer.get_base_layer()
            for name, weight in list(base.named_parameters(recurse=False)):
                setattr(base, name, copy.deepcopy(weight))

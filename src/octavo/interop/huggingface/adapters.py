"""Folders that hold a PEFT adapter, such as LoRA. It is merged into its base, so that it costs nothing to run."""

from __future__ import annotations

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
        self.base = Repository(base, settings.get("revision"), repository.trust_remote_code)

    @classmethod
    def find(cls, repository: Repository, folder: str) -> Adapter | None:
        settings = repository.settings(posixpath.join(folder, _FILE))
        return None if settings is None else cls(repository, folder, settings)

    def fit_config(self, config: Any) -> None:
        """Gives the base's configuration the head that the adapter was trained with, and its number of labels."""
        head, declared = _HEADS.get(self._settings.get("task_type") or ""), (config.architectures or [""])[0]
        if head and not declared.endswith(head):
            config.architectures = [f"Adapted{head}"]
        counts = [len(weight) for end in _CLASSIFIERS for key, weight in self._weights.items() if key.endswith(end)]
        if counts and counts[0] != config.num_labels:
            config.num_labels = counts[0]

    def merged_into(self, model: Any) -> tuple[Any, set[str]]:
        """The model with the adapter merged, and the names of the whole weights that the adapter brought."""
        with importing_extra("reading an adapter", "torch"):
            import peft
        name, kind = self._repository.name, self._settings.get("peft_type")
        with blaming(f"cannot merge the adapter of {name}", Exception), quietly(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what peft would warn of is reported below
            known = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind].__dataclass_fields__
            config = peft.get_peft_config({key: value for key, value in self._settings.items() if key in known})
            if config.is_prompt_learning:
                raise ValueError(f"{kind} adds tokens and not weights")
            adapted = peft.get_peft_model(model, config)
            expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
            weights = self._renamed_for(model, expected)
            if lacking := sorted(expected - weights.keys()):
                raise ValueError(f"it lacks {lacking[0]}")
            unused = peft.set_peft_model_state_dict(adapted, weights).unexpected_keys
            merged = adapted.merge_and_unload().eval()
        report_settings(f"{_FILE} in {name}", self._settings, known)
        report_weights(f"the adapter of {name}", unused)
        return merged, {key.removeprefix("base_model.model.") for key in weights}

    def _renamed_for(self, model: Any, expected: Any) -> dict[str, Any]:
        """The weights under the names that this model has. One with no head lacks the base's prefix."""
        outer, inner = "base_model.model.", f"base_model.model.{model.base_model_prefix}."
        spellings = ((key, outer + key, outer + key.removeprefix(inner)) for key in self._weights)
        names = [next((name for name in names if name in expected), names[0]) for names in spellings]
        return dict(zip(names, self._weights.values(), strict=True))

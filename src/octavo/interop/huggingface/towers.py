"""CLIP and its like, whose forward pass needs both a text and an image, as a module for each."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from octavo.errors import OctavoError
from octavo.interop.huggingface.own_module import OwnModule
from octavo.tasks.registry import task_class


def has_towers(name: str, config: Any, task: str | None) -> bool:
    """Whether the task reads vectors from a model that has a tower for text and one for images."""
    model = transformers.MODEL_MAPPING.get(type(config), None)
    if not hasattr(model, "get_text_features") or not task_class(task_class(task).for_images or task).pools:
        return False
    if not hasattr(model, "get_image_features"):
        raise OctavoError(
            f"{name} is a {config.model_type} model, whose other tower does not take images. Load its text part, and "
            "compile that with its tokenizer."
        )
    return True


class Tower(OwnModule):
    """The parts of a model whose names start alike, under the paths that they have there."""

    def __init__(self, whole: Any, start: str) -> None:
        super().__init__()
        for name, part in whole.named_children():
            if name.startswith(start):
                self.add_module(name, part)
        # SigLIP scores each pair by itself, and its text's vector is that of the last place in a padded sequence.
        self.is_siglip = "siglip" in whole.config.model_type


class TextTower(Tower):
    def __init__(self, whole: Any, tokenizer: Any) -> None:
        super().__init__(whole, "text")
        self._features = whole.get_text_features
        self.takes_mask = "attention_mask" in getattr(tokenizer, "model_input_names", ["attention_mask"])

    def example(self) -> dict[str, torch.Tensor]:
        return {name: ids for name, ids in super().example().items() if self.takes_mask or name == "input_ids"}

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        return {"text_embeds": self._features(input_ids=input_ids, attention_mask=attention_mask).pooler_output}


class ImageTower(Tower):
    def __init__(self, whole: Any, shape: tuple[int, ...]) -> None:
        super().__init__(whole, "vis")
        self._features, self._shape = whole.get_image_features, shape
        scale, bias = getattr(whole, "logit_scale", None), getattr(whole, "logit_bias", None)
        self.logit_scale = None if scale is None else scale.detach().float().exp().item()
        self.logit_bias = 0.0 if bias is None else bias.item()

    def example(self) -> dict[str, torch.Tensor]:
        return {"pixel_values": torch.randn(2, *self._shape, generator=torch.Generator().manual_seed(0))}

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"image_embeds": self._features(pixel_values=pixel_values).pooler_output}

"""What generating needs of a transformers model: its settings, its chat templates, and an encoder-decoder's decoder."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from octavo.generation.options import SETTINGS
from octavo.interop.huggingface.own_module import OwnModule
from octavo.storage.generation_settings import GenerationSettings


def is_text_to_text(config: Any) -> bool:
    return config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING


def generation_settings(model: Any, tokenizer: Any, encoder_output: str | None = None) -> GenerationSettings:
    saved = json.loads(model.generation_config.to_json_string(use_diff=True))
    template, positions = (
        getattr(tokenizer, "chat_template", None),
        getattr(model.config, "max_position_embeddings", None),
    )
    return GenerationSettings(
        defaults={name: value for name, value in saved.items() if name in SETTINGS and value is not None},
        templates=dict(template) if isinstance(template, Mapping) else {"default": template} if template else {},
        template_variables={name: str(token) for name, token in getattr(tokenizer, "special_tokens_map", {}).items()},
        positions=positions if isinstance(positions, int) and positions > 0 else None,
        encoder_output=encoder_output,
        cleans_spaces=_cleans_spaces(tokenizer),
    )


def _cleans_spaces(tokenizer: Any) -> bool:
    """Whether decoding takes out the spaces before punctuation.

    That is found by trying, since transformers passes over the setting for some kinds of tokenizer.
    """
    if not getattr(tokenizer, "clean_up_tokenization_spaces", False):
        return False
    ids = tokenizer.encode("a . b")
    return tokenizer.decode(ids) != tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class Decoder(OwnModule):
    """An encoder-decoder's decoder and head, under the paths that they have there. Neither sequence has padding."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        for name, part in whole.named_children():
            self.add_module(name, part)
        for name, buffer in whole.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        self._whole, self._width = whole.forward, whole.get_encoder().config.hidden_size

    def example(self) -> dict[str, torch.Tensor]:
        states = torch.randn(2, 9, self._width, generator=torch.Generator().manual_seed(0))
        return {"input_ids": torch.arange(3, 17).reshape(2, 7), "encoder_hidden_states": states}

    def dynamic_shapes(self) -> dict[str, dict[int, object]]:
        return {name: dict.fromkeys((0, 1), torch.export.Dim.AUTO) for name in self.example()}

    def forward(self, input_ids: torch.Tensor, encoder_hidden_states: torch.Tensor) -> dict[str, torch.Tensor]:
        encoded = transformers.modeling_outputs.BaseModelOutput(encoder_hidden_states)
        return {"logits": self._whole(decoder_input_ids=input_ids, encoder_outputs=encoded, use_cache=False).logits}

"""Changes to decoders that classify or rerank, which read their answer at the last real token."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from octavo.errors import OctavoError

NO_PAD = -1  # stands in the place of masked tokens while such a classifier looks for the last real one


def lacks_pad_id(model: Any) -> bool:
    """Whether a classifier finds its last token by a pad id that it does not have, and so takes no batch."""
    is_decoder = type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "score")
    return is_decoder and getattr(model.config, "pad_token_id", None) is None


def finding_last_token_by_mask(model: Any) -> Any:
    """A copy that shares the model's weights, and gives each row of a padded batch what the model gives it alone."""
    changed = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    changed.config.pad_token_id = NO_PAD
    changed.register_forward_pre_hook(_mark_padding, with_kwargs=True)
    changed.get_input_embeddings().register_forward_pre_hook(_unmark_padding)
    return changed


def _mark_padding(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    given = dict(zip(inspect.signature(model.forward).parameters, arguments, strict=False)) | options
    if given.get("attention_mask") is not None:
        given["input_ids"] = torch.where(given["attention_mask"] != 0, given["input_ids"], NO_PAD)
    return (), given


def _unmark_padding(table: Any, arguments: tuple[Any, ...]) -> Any:
    return torch.where(arguments[0] == NO_PAD, 0, arguments[0])


def keep_logits(model: Any, tokens: Sequence[int]) -> Any:
    """Cuts a language model's head down to these tokens, so that a reranker computes no others. Returns the whole."""
    head = model.get_output_embeddings()
    if not all(isinstance(token, int) and 0 <= token < head.out_features for token in tokens):
        raise OctavoError(f"the LogitScore module names the tokens {list(tokens)}, which the model does not have")
    kept = torch.nn.Linear(head.in_features, len(tokens), bias=head.bias is not None)
    kept.load_state_dict({name: tensor[list(tokens)] for name, tensor in head.state_dict().items()})
    model.set_output_embeddings(kept)
    model.config.tie_word_embeddings = False
    return head


def whole_head_weights(model: Any, whole: Any, tokens: Sequence[int]) -> dict[str, Any]:
    """The weights that undo `keep_logits` in a saved model. The kept rows are the model's, which may have changed."""
    kept = model.get_output_embeddings()
    path, rows = next(path for path, part in model.named_modules() if part is kept), torch.tensor(tokens)
    return {
        f"{path}.{name}": whole.state_dict()[name].index_copy(0, rows, tensor)
        for name, tensor in kept.state_dict().items()
    }

"""What stands in for a few of PyTorch's own functions while a module is traced and checked."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._decomp import global_decomposition_table
from torch.nn import functional

_MULTIHEAD = functional.multi_head_attention_forward


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """Replaces PyTorch's multi-head attention, which merges heads into the batch and branches on its mask's values."""
    with (
        mock.patch.object(functional, "multi_head_attention_forward", _multihead_attention),
        mock.patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal),
    ):
        yield


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True


def _multihead_attention(*arguments: Any, **options: Any) -> Any:
    bound = inspect.signature(_MULTIHEAD).bind(*arguments, **options)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    if call.static_k is not None or call.static_v is not None or (call.training and call.dropout_p):
        return _MULTIHEAD(*arguments, **options)
    is_batched = call.query.dim() == 3
    weights = (
        (call.q_proj_weight, call.k_proj_weight, call.v_proj_weight)
        if call.use_separate_proj_weight
        else call.in_proj_weight.chunk(3)
    )
    biases = [None] * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
    query, key, value = (
        functional.linear(x.transpose(0, 1) if is_batched else x[None], weight, bias)
        for x, weight, bias in zip((call.query, call.key, call.value), weights, biases, strict=True)
    )
    is_causal = call.is_causal and call.key_padding_mask is None and not call.need_weights
    mask = None if is_causal else _joint_mask(call, query.shape[0])

    added = [] if call.bias_k is None else [(call.bias_k, call.bias_v)]
    if call.add_zero_attn:
        added.append((key.new_zeros(1, 1, key.shape[2]),) * 2)
    for pair in added:
        key, value = (
            torch.cat([x, row.expand(x.shape[0], 1, -1)], 1) for x, row in zip((key, value), pair, strict=True)
        )
        mask = None if mask is None else functional.pad(mask, (0, 1))

    query, key, value = (x.unflatten(2, (call.num_heads, -1)).transpose(1, 2) for x in (query, key, value))
    mixed = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)
    result = functional.linear(mixed.transpose(1, 2).flatten(2), call.out_proj_weight, call.out_proj_bias)
    result = result.transpose(0, 1) if is_batched else result[0]
    if not call.need_weights:
        return result, None
    # Apart from the result, so that they cost nothing where the caller drops them.
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    shares = (scores if mask is None else scores + mask).softmax(-1)
    shares = shares.mean(1) if call.average_attn_weights else shares
    return result, shares if is_batched else shares[0]


def _joint_mask(call: SimpleNamespace, batch: Any) -> Any:
    """The attention and padding masks as one additive mask, which broadcasts to [batch, heads, queries, keys]."""
    pairs, keys = (
        mask if mask is None or mask.is_floating_point() else torch.where(mask, -math.inf, 0.0)
        for mask in (call.attn_mask, call.key_padding_mask)
    )
    if pairs is not None and pairs.dim() == 3:
        pairs = pairs.unflatten(0, (batch, call.num_heads))
    if keys is None:
        return pairs
    keys = keys.reshape(batch, 1, 1, keys.shape[-1])
    return keys if pairs is None else pairs + keys


@contextlib.contextmanager
def without_unrolling() -> Iterator[None]:
    """Finds a recurrent layer's shapes directly. Tracing would unroll it for that, which fixes the length."""
    aten, composite = torch.ops.aten, torch._C.DispatchKey.CompositeImplicitAutograd
    operators = [layer.input for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)]
    with contextlib.ExitStack() as patches:
        for operator in operators:
            patches.callback(operator._dispatch_cache.clear)
            patches.enter_context(mock.patch.dict(operator.py_kernels, {composite: _recurrent_shapes}))
            operator._dispatch_cache.clear()
        table = global_decomposition_table["post_autograd"]
        patches.enter_context(mock.patch.dict(table, dict.fromkeys(operators, _recurrent_shapes)))
        yield


def _recurrent_shapes(
    x: Any, hx: Any, params: Any, has_biases: bool, layers: int, dropout: float, train: bool, both_ways: bool, *_: Any
) -> tuple[Any, ...]:
    states = hx if isinstance(hx, list | tuple) else [hx]
    sequence = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + both_ways))
    return sequence, *(state.new_empty(state.shape) for state in states)


class NoBagsError(Exception):
    """Offsets that do not cut their ids into bags."""


@contextlib.contextmanager
def checked_bags() -> Iterator[None]:
    """Checks an embedding bag's offsets. PyTorch trusts them, and bad ones crash the process."""
    unchecked = torch.embedding_bag

    def embedding_bag(table: Any, ids: Any, offsets: Any, *options: Any) -> Any:
        includes_last = len(options) > 4 and options[4]
        bounds = offsets.tolist() if includes_last else [*offsets.tolist(), len(ids)]
        if len(bounds) < 2 or bounds != sorted(bounds) or (bounds[0], bounds[-1]) != (0, len(ids)):
            raise NoBagsError
        return unchecked(table, ids, offsets, *options)

    with mock.patch.object(torch, "embedding_bag", embedding_bag):
        yield

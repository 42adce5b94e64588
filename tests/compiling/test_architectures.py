"""Encoder and decoder families go through the same capture and passes, with no code of their own."""

import numpy as np
import pytest
import tiny
import torch
from checks import assert_close, decibels, kinds, padded_tokens, plan_of, run_torch

import octavo
from octavo.graph.interpreter import interpret

OFFSET_POSITIONS = {"max_position_embeddings": tiny.POSITIONS + 2, "pad_token_id": 1}
PACKED = {
    "Bert": {},
    "Bert-eager": {"attn_implementation": "eager"},
    "DistilBert": {},
    "Roberta": OFFSET_POSITIONS,
    "XLMRoberta": OFFSET_POSITIONS,
    "MPNet": OFFSET_POSITIONS,
    "Albert": {"embedding_size": 32},
    "Electra": {"embedding_size": 32},
    "ModernBert": {
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
    },
    "DebertaV2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16},
}


@pytest.mark.parametrize("name", PACKED)
def test_float_matches_pytorch_at_any_batch_length_and_mask(name):
    source = tiny.model(family=name.split("-")[0], **PACKED[name])
    model = octavo.compile(source, recipe="float")
    assert plan_of(model).packing.skips_padding and plan_of(model).batch is not None
    assert all(step.native for step in plan_of(model).steps)
    assert not {"softmax", "matmul", "transpose", "log"} & set(kinds(model))
    assert not any(node.optional("bias") for node in model.graph.nodes_of("attention"))
    assert model.max_length == (None if name == "ModernBert" else tiny.POSITIONS)

    scattered = padded_tokens([20, 20, 20])
    scattered["attention_mask"][0, :7] = scattered["attention_mask"][1, 3::4] = 0
    for inputs in [scattered, *map(padded_tokens, ([1], [2, 1], [15, 3, 17], [65], [tiny.POSITIONS, 5], [9] * 33))]:
        expected, real = run_torch(source, inputs), inputs["attention_mask"] == 1
        for output, found in model.run(inputs).items():
            where = real if found.ndim == 3 else ...
            assert_close(found[where], expected[output][where])


ONE_LAYER = {"num_hidden_layers": 1, "use_cache": False, **dict.fromkeys(("bos_token_id", "eos_token_id"), 0)}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
SHARP_CAP = {"attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 4}
# Each one's settings, and the key heads and window that its attention must have.
DECODERS = {
    "GPT2": ({}, 3, None),
    "Llama-eager": (GROUPED | {"attn_implementation": "eager"}, 2, None),
    "Mistral": (GROUPED | {"sliding_window": 5}, 2, 4),
    "Qwen3": ({"num_key_value_heads": 1, "head_dim": 8}, 1, None),
    "OPT": ({"ffn_dim": 80, "word_embed_proj_dim": 48}, 3, None),
    "Bloom": ({}, 3, None),
    "Gemma2-eager": (GROUPED | SHARP_CAP | {"head_dim": 8, "sliding_window": 5, "attn_implementation": "eager"}, 2, 4),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoders_attention_is_causal_grouped_and_packed(name):
    settings, key_heads, window = DECODERS[name]
    source = tiny.model(family=name.split("-")[0], **ONE_LAYER | settings)
    model = octavo.compile(source, recipe="float")
    (node,) = model.graph.nodes_of("attention")
    assert [node.attrs[field] for field in ("causal", "key_heads", "window")] == [True, key_heads, window]
    assert not {"softmax", "matmul", "transpose"} & set(kinds(model))
    assert plan_of(model).packing.skips_padding and all(step.native for step in plan_of(model).steps)

    on_the_left = padded_tokens([20, 20])
    on_the_left["attention_mask"][0, :7] = 0
    for inputs in [on_the_left, *map(padded_tokens, ([1], [33, 2, 17]))]:
        real = inputs["attention_mask"] == 1
        assert_close(model.run(inputs)["last_hidden_state"][real], run_torch(source, inputs).last_hidden_state[real])


@pytest.mark.parametrize("name", ["Llama-eager", "Qwen3"])
def test_a_decoders_layer_takes_no_more_steps_than_berts(name):
    def steps_a_layer(source):
        steps = [step.kind for step in plan_of(octavo.compile(source)).steps]
        first, second = (at for at, kind in enumerate(steps) if kind.endswith(" heads"))
        return second - first

    settings = ONE_LAYER | DECODERS[name][0] | {"num_hidden_layers": 2}
    assert steps_a_layer(tiny.model(family=name.split("-")[0], **settings)) <= 9


def test_relative_positions_become_a_table_that_serves_long_inputs():
    source = tiny.model("EncoderModel", "T5", num_hidden_layers=1, d_kv=8, d_ff=80, feed_forward_proj="gated-gelu")
    model, inputs = octavo.compile(source, recipe="float"), padded_tokens([700, 3])
    (node,) = model.graph.nodes_of("attention")
    assert node.optional("distance_bias") and not node.optional("bias") and plan_of(model).packing.skips_padding
    real = inputs["attention_mask"] == 1
    assert_close(model.run(inputs)["last_hidden_state"][real], run_torch(source, inputs).last_hidden_state[real])


def test_a_classifier_that_masks_its_queries_skips_padding_and_is_right_where_its_first_token_is_padding(tmp_path):
    settings = PACKED["DebertaV2"] | {"share_att_key": True, "norm_rel_ebd": "layer_norm", "num_labels": 3}
    source = tiny.model("ForSequenceClassification", "DebertaV2", pooler_hidden_size=48, **settings)
    model, inputs = octavo.compile(source, recipe="float"), padded_tokens([40, 21, 40, 3])
    inputs["attention_mask"][2, :7] = inputs["attention_mask"][3] = 0
    expected = run_torch(source, inputs).logits
    model.save(tmp_path / "model.octavo")
    assert plan_of(model).packing.skips_padding
    assert_close(octavo.load(tmp_path / "model.octavo").run(inputs)["logits"], expected)
    assert_close(interpret(model.graph, inputs)["logits"], expected)


# By query and key: which pairs are visible, and the fields that say so. None keeps the mask as a bias.
BANDS = [
    (lambda q, k: (q - k).abs() < 3, (False, 2)),
    (lambda q, k: (k <= q) & (k > q - 4), (True, 3)),
    (lambda q, k: ~(2 * k > 2 * q), (True, None)),
    (lambda q, k: (k <= q + 1) & (k >= q - 3), None),
    (lambda q, k: (q - k) % 2 == 0, None),
    (lambda q, k: k <= 2 * q, None),
    (lambda q, k: q // 4 == k // 4, None),
]


def test_a_mask_is_a_window_only_if_it_is_one_at_every_position():
    class Banded(torch.nn.Module):
        def forward(self, x):
            places = torch.arange(x.shape[1])
            masks = [visible(places[:, None], places) for visible, _ in BANDS]
            return [torch.nn.functional.scaled_dot_product_attention(x, x, x, mask) for mask in masks]

    x = torch.randn(2, 21, 8, generator=torch.Generator().manual_seed(0))
    model = octavo.compile(Banded(), (x[:, :6],), recipe="float", dynamic_shapes=({1: torch.export.Dim.AUTO},))
    nodes = model.graph.nodes_of("attention")
    found = [None if node.optional("bias") else (node.attrs["causal"], node.attrs["window"]) for node in nodes]
    assert found == [fields for _, fields in BANDS]
    for ours, theirs in zip(model.run((x,)).values(), Banded()(x), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["Roberta", "MPNet", "Albert"])
def test_int8_stays_close(name):
    source, inputs = tiny.model(family=name, **PACKED[name]), padded_tokens([40] * 4)
    found = octavo.compile(source, tokenizer=tiny.tokenizer()).run(inputs)["last_hidden_state"]
    assert 25 < decibels(found, run_torch(source, inputs).last_hidden_state) < 60


@pytest.mark.parametrize("name", ["Bert", "Roberta"])
def test_text_is_cut_at_the_position_limit_and_raw_ids_past_it_are_refused(name):
    source, tokenizer = tiny.model(family=name, **PACKED[name]), tiny.tokenizer()
    tokenizer.model_max_length = 10**30
    model = octavo.compile(source, tokenizer=tokenizer, recipe="float", prompts={"query": "query: "})
    for count in (tiny.POSITIONS - 1, tiny.POSITIONS, tiny.POSITIONS + 1):
        text = "cat " * (count - 4)
        inputs = tokenizer(["query: " + text], truncation=True, max_length=tiny.POSITIONS, return_tensors="np")
        assert_close(
            model.predict([text], prompt_name="query")[0], run_torch(source, inputs).last_hidden_state[0].mean(0)
        )
    with pytest.raises(octavo.OctavoError, match=f"{tiny.POSITIONS + 1} tokens.*at most {tiny.POSITIONS}"):
        model.run({"input_ids": np.full((1, tiny.POSITIONS + 1), 7)})


def test_a_classifier_computes_one_token_of_its_last_layer(folders):
    steps = [step for step in plan_of(folders.compiled("classifier")).steps if "-> 80" in step.kind]
    assert [step.packed for step in steps] == [True, False]
    assert str(steps[1].multiply_adds) == f"{48 * 80}*batch"


def test_nodes_know_their_module_and_line_and_no_absolute_path(embedder):
    origins = [node.origin for node in embedder.graph.nodes_of("linear")]
    assert origins[0].module == "encoder.layer.0.attention.self.query"
    assert origins[0].module_class.endswith("Linear") and origins[0].fx_node == "linear"
    assert all(origin.source_line.startswith("modeling_bert.py:") for origin in origins)

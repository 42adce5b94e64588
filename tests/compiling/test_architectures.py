"""Encoder families go through the same capture and passes, with no code of their own."""

import numpy as np
import pytest
import tiny
from checks import assert_close, decibels, kinds, padded_tokens, plan_of, run_torch

import octavo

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
}
OTHERS = {
    "DebertaV2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16},
    "ModernBert": {
        "local_attention": 8,
        "num_hidden_layers": 3,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
    },
}


@pytest.mark.parametrize("name", PACKED | OTHERS)
def test_float_matches_pytorch_at_any_batch_length_and_mask(name):
    source = tiny.model(family=name.split("-")[0], **(PACKED | OTHERS)[name])
    model = octavo.compile(source, recipe="float")
    if name in PACKED:
        assert plan_of(model).packing.skips_padding and plan_of(model).batch is not None
        assert all(step.native for step in plan_of(model).steps)
        assert not {"softmax", "matmul", "transpose", "log"} & set(kinds(model))
        assert model.max_length == tiny.POSITIONS

    scattered = padded_tokens([20, 20, 20])
    scattered["attention_mask"][0, :7] = scattered["attention_mask"][1, 3::4] = 0
    for inputs in [scattered, *map(padded_tokens, ([1], [2, 1], [15, 3, 17], [65], [tiny.POSITIONS, 5], [9] * 33))]:
        expected, real = run_torch(source, inputs), inputs["attention_mask"] == 1
        for output, found in model.run(inputs).items():
            where = real if found.ndim == 3 else ...
            assert_close(found[where], expected[output][where])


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

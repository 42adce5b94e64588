"""What `run` and `predict` accept, and what they say of the rest."""

import numpy as np
import pytest
import tiny
import torch
from checks import assert_close, assert_same_bits, padded_tokens, run_torch

import octavo

INPUTS = padded_tokens([6, 4])
IDS, MASK = INPUTS.values()


@pytest.mark.parametrize(
    "inputs",
    [
        (IDS, MASK),
        {"input_ids": IDS.astype(np.int32), "attention_mask": MASK.astype(bool)},
        {"input_ids": IDS.tolist(), "attention_mask": MASK.astype(np.float32)},
        {"input_ids": torch.from_numpy(IDS), "attention_mask": torch.from_numpy(MASK).to(torch.bfloat16)},
        {"input_ids": np.asfortranarray(IDS), "attention_mask": MASK.astype(">u2"), "token_type_ids": 0 * IDS},
        {"input_ids": IDS.astype(np.float64), "attention_mask": MASK, "token_type_ids": None},
    ],
)
def test_every_form_of_an_input_gives_the_same_bits(embedder, inputs):
    assert_same_bits(embedder.run(inputs)["last_hidden_state"], embedder.run(INPUTS)["last_hidden_state"])


def test_segment_ids_are_honoured_and_outputs_are_the_callers_own(folders):
    model = folders.compiled("base")
    inputs = tiny.tokenizer()(["the cat"], ["a dog"], return_tensors="pt")
    first = model.run(inputs)
    model.run(INPUTS)
    assert list(first) == model.outputs == ["last_hidden_state", "pooler_output"]
    assert all(array.flags.owndata and array.flags.writeable for array in first.values())
    assert_close(first["last_hidden_state"], run_torch(tiny.model(), inputs).last_hidden_state)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_id": IDS}, "unknown input 'input_id'. Did you mean 'input_ids'"),
        ({"attention_mask": MASK}, "'input_ids' is missing"),
        ({"input_ids": IDS[0]}, r"'input_ids' has shape \[6\].*\[batch, tokens\]"),
        ({"input_ids": IDS, "attention_mask": MASK[:, :5]}, r"'attention_mask' has shape \[2, 5\].*\[2, 6\]"),
        ({"input_ids": IDS[:, :0]}, "0 tokens.*at least 1"),
        ({"input_ids": [[5, 6], [5]]}, "'input_ids' is not a rectangular array"),
        ({"input_ids": [["cat"]]}, "'input_ids' has dtype"),
        ({"input_ids": IDS + 0.5}, "'input_ids' must hold whole numbers"),
        ({"input_ids": [[np.nan]]}, "'input_ids' must hold whole numbers"),
        ({"input_ids": [[5, -1]]}, r"'input_ids' has the id -1 at \[0, 1\]"),
        ({"input_ids": [[5, 9999]], "attention_mask": [[1, 0]]}, f"id 9999.*vocabulary of {len(tiny.VOCABULARY)}"),
        ({"input_ids": IDS, "token_type_ids": MASK * 2}, "'token_type_ids' has the id 2"),
        ({"input_ids": IDS, "attention_mask": MASK * -10000}, "'attention_mask' is a mask"),
        ((IDS, MASK, MASK, MASK), "got 4 inputs"),
        ("the cat", "mapping by name or a tuple"),
    ],
)
def test_bad_inputs_to_run_are_named(embedder, inputs, message):
    with pytest.raises(octavo.OctavoError, match=message):
        embedder.run(inputs)


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ("the cat", {}, "takes a list"),
        (["cat", None], {}, "item 1: embedding takes text.*NoneType"),
        ([{"txt": "cat"}], {}, "item 0: .*txt: str"),
        (["cat", "\ud800"], {}, "item 1: .*Unicode"),
        (["cat", "cat " * 100], {"truncate": False}, f"item 1: .*102 tokens.*{tiny.POSITIONS}"),
        (["cat"], {"max_length": 1000}, f"at most {tiny.POSITIONS}"),
        (["cat"], {"max_length": 2}, "no room"),
        (["cat"], {"max_length": 2.5}, "whole number"),
        (["cat"], {"top_k": 1}, "unknown option for embedding 'top_k'"),
        (["cat"], {"dimensions": 49}, "have 48"),
        (["cat"], {"prompt": "a", "prompt_name": "query"}, "either prompt"),
    ],
)
def test_bad_items_and_options_are_named(embedder, items, options, message):
    with pytest.raises(octavo.OctavoError, match=message):
        embedder.predict(items, **options)


def test_no_items_give_no_results_and_a_generator_will_do(embedder):
    assert embedder.predict([]) == []
    assert_same_bits(embedder.predict(iter(tiny.TEXTS)), embedder.predict(tiny.TEXTS))


def test_changing_the_exposed_tokenizer_does_not_change_predict(embedder_file):
    model = octavo.load(embedder_file)
    before = model.predict(tiny.TEXTS)
    model.tokenizer.enable_truncation(3)
    assert_same_bits(model.predict(tiny.TEXTS), before)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_a_bad_thread_count_is_named(embedder_file, threads):
    with pytest.raises(octavo.OctavoError, match="threads must be"):
        octavo.load(embedder_file, threads)

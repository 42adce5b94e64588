"""Boolean indexing, whose size the data decides, and the classifiers that find their end token with it."""

import numpy as np
import pytest
import torch
import transformers
from checks import assert_close, padded_tokens, plan_of, run_torch
from layers.nets import Call

import octavo

pytestmark = pytest.mark.filterwarnings("ignore")
END, PAD = 2, 1


def selections(x):
    mask, doubled, replaced = x[..., 0] > 0, x.clone(), x.clone()
    doubled[x < 0] *= 2
    replaced[mask] = torch.nn.functional.linear(x[mask].tanh() + x[mask], x.new_ones(4, 4)) + x[0, 0]
    three = (x[..., 0].argsort(1) < 3).contiguous()
    by_row = x[three].view(x.shape[0], -1, 4)
    picked = [by_row[:, nth] for nth in (0, 1, -2, -1)]
    return [doubled, replaced, x[mask].mean(0), x[x > 0].sum(), x.masked_select(x > 1).mean(), *picked]


def test_a_selection_can_be_assigned_back_reduced_or_picked_from():
    axes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    model = octavo.compile(Call(selections), (torch.randn(2, 5, 4),), recipe="float", dynamic_shapes=(axes,))
    x = torch.randn(3, 9, 4, generator=torch.Generator().manual_seed(0))
    for ours, theirs in zip(model.run((x,)).values(), selections(x), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("function", [lambda x: x[x > 0], lambda x: x[x > 0].cumsum(0).sum()])
def test_any_other_use_is_refused(function):
    with pytest.raises(octavo.OctavoError, match=r"size (would )?depends? on the data"):
        octavo.compile(Call(function), (torch.randn(2, 5),))


def classifier(family):
    sizes = {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": PAD}
    if family != "T5":
        each = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
        sizes |= {"max_position_embeddings": 40, "init_std": 0.3}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=90, d_model=16, eos_token_id=END, pad_token_id=PAD, **sizes
    )
    torch.manual_seed(0)
    return getattr(transformers, f"{family}ForSequenceClassification")(config).eval()


def ended_tokens(lengths):
    inputs = padded_tokens(lengths)
    inputs["input_ids"][inputs["attention_mask"] == 0] = PAD
    inputs["input_ids"][np.arange(len(lengths)), np.array(lengths) - 1] = END
    return inputs


@pytest.mark.parametrize("family", ["Bart", *(pytest.param(name, marks=pytest.mark.slow) for name in ("MBart", "T5"))])
def test_a_classifier_reads_each_rows_last_end_token(family):
    source = classifier(family)
    model = octavo.compile(source, recipe="float")
    assert all(step.native for step in plan_of(model).steps)
    pairs = ended_tokens([9, 14])
    pairs["input_ids"][:, 3] = END
    for inputs in (pairs, *map(ended_tokens, ([1], [6], [15, 3, 40], [2] * 5))):
        assert_close(model.run(inputs)["logits"], run_torch(source, inputs).logits)

    pairs["input_ids"][1, 3] = 7  # transformers refuses rows with unequal counts, but takes each by itself
    alone = [run_torch(source, {name: x[row : row + 1] for name, x in pairs.items()}).logits for row in range(2)]
    assert_close(model.run(pairs)["logits"], torch.cat(alone))
    pairs["input_ids"][1, -1] = 7
    with pytest.raises(octavo.OctavoError, match="row 1 of the input 'input_ids' lacks the id 2"):
        model.run(pairs)

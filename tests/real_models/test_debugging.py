"""Faults planted in one layer of the real DistilBERT."""

import pytest
import torch
import transformers
from debugging.faults import float_layers, with_scaled_constant

import octavo
from octavo.data.samples.sample_text import FOR_CHECKING

pytestmark = pytest.mark.hub

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [passage.question for passage in FOR_CHECKING]
LAYER = "distilbert.transformer.layer.2.ffn.lin1"


@pytest.mark.slow
def test_a_wrong_scale_and_a_clipped_range_are_ranked_first():
    exact = octavo.compile(SST2, recipe="float")
    recipe = octavo.Recipe("int8", [{"module": LAYER, "input": "uint8:tensor:static"}])
    model = octavo.compile(SST2, recipe=recipe, calibration=TEXTS)
    for slot, factor in (("weight", 1.2), ("input", 0.2)):
        report = octavo.compare(exact, with_scaled_constant(model, LAYER, slot, factor), TEXTS[:4], advice=False)
        assert report.culprits[0].module == LAYER


@pytest.mark.slow
def test_outlier_weights_are_ranked_first_and_repaired():
    source = transformers.AutoModelForSequenceClassification.from_pretrained(SST2)
    block = source.distilbert.transformer.layer[2]
    with torch.no_grad():  # two equal channels whose huge weights cancel, which no smoothing can take away
        block.ffn.lin1.weight[1], block.ffn.lin1.bias[1] = block.ffn.lin1.weight[0], block.ffn.lin1.bias[0]
        block.ffn.lin2.weight[:, :2] += torch.tensor([400.0, -400.0])
    faulty, texts = LAYER.replace("lin1", "lin2"), [text for own in FOR_CHECKING for text in own.sentences]
    forced = octavo.Recipe("int8", [{"module": faulty, "weight": "int8"}])  # or compiling would spare it
    report = octavo.compare(source, octavo.compile(source, recipe=forced, tokenizer=SST2), texts[:8], advice=False)
    assert report.culprits[0].module == faulty and report.sqnr < 30
    tuned = octavo.tune(source, data=texts, min_sqnr=32, tokenizer=SST2)
    # Choices are priced by timing them, so a few of the 36 sound layers may be left in float too.
    assert len(set(float_layers(tuned)) - {"classifier", faulty}) <= 6
    assert octavo.compare(source, tuned, texts, advice=False).sqnr >= 32

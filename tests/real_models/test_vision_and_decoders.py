"""A real vision model and a real decoder, compiled by name with no options, against PyTorch."""

import math

import numpy as np
import pytest
import torch
import transformers
from checks import decibels, plan_of
from PIL import Image

import octavo
from octavo.data.samples.sample_images import made_up_image
from octavo.data.samples.sample_text import FOR_CHECKING

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error::octavo.AccuracyWarning")]


@pytest.mark.slow
def test_dinov2_embeds_an_image_as_transformers_does():
    name, image = "facebook/dinov2-small", Image.fromarray(made_up_image(100, 300, 421))
    model, processor = octavo.compile(name), transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**processor(image, return_tensors="pt")).pooler_output
    assert all(step.native for step in plan_of(model).steps)
    assert decibels(expected.numpy(), np.stack(model.predict([image]))) > 20


@pytest.mark.slow
def test_distilgpt2_keeps_its_perplexity():
    name, text = "distilbert/distilgpt2", " ".join(passage.text for passage in FOR_CHECKING)
    model, ids = (
        octavo.compile(name),
        transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids,
    )
    with torch.no_grad():
        loss = transformers.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss
    assert all(step.native for step in plan_of(model).steps)
    assert model.predict([text])[0]["perplexity"] == pytest.approx(math.exp(loss), rel=0.02)

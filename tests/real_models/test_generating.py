"""Real models in float, token for token against transformers."""

import pytest
import torch
import transformers

import octavo
from benchmarks.sweep import library_tokens

pytestmark = [pytest.mark.hub, pytest.mark.slow]
CHAT = [{"role": "user", "content": "Name two rivers in France."}]
TEXTS = ["translate English to German: The house is wonderful.", "summarize: Lyon grew up where two rivers meet. " * 3]


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google/flan-t5-small", "google-t5/t5-small"],
)
def test_greedy_and_beam_search(name):
    model, tokenizer = octavo.compile(name, recipe="float"), transformers.AutoTokenizer.from_pretrained(name)
    loader = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    source, items, prompts = loader.from_pretrained(name, dtype=torch.float32), [*TEXTS], tokenizer(TEXTS)["input_ids"]
    if tokenizer.chat_template:
        items[0], prompts[0] = CHAT, tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    for beams in (1, 3):
        options = {"max_new_tokens": 16, "num_beams": beams}
        for result, prompt in zip(model.generate(items, **options), prompts, strict=True):
            assert result["token_ids"] == library_tokens(source, prompt, **options)
            assert result["text"] == tokenizer.decode(result["token_ids"], skip_special_tokens=True)

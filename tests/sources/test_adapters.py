"""An adapter's folder gives the answers that peft gives before any merging."""

import warnings

import numpy as np
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from checks import assert_close
from sentence_transformers import SentenceTransformer

import octavo
from octavo.interop.imported import SourceOptions
from octavo.interop.torch_source import open_checkpoint

pytestmark = pytest.mark.filterwarnings("error::octavo.SourceWarning", "ignore::UserWarning:peft")
TEXTS = tiny.TEXTS


def trained(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    return model.eval()


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_an_adapter_is_merged_into_its_base(head, folders, tmp_path):
    kind, options = ("FEATURE_EXTRACTION", {}) if head == "Model" else ("SEQ_CLS", {"num_labels": 3})
    base = getattr(transformers, f"Bert{head}").from_pretrained(folders.folder("base"), **options)
    settings = {"target_modules": ["query", "dense"], "rank_pattern": {"query": 2}, "init_lora_weights": False}
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type=kind, r=4, use_rslora=True, **settings)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    if head != "Model":  # the other takes its base's
        tiny.tokenizer().save_pretrained(tmp_path / "adapter")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = octavo.compile(tmp_path / "adapter", recipe="float")
    ids = np.array([model.tokenizer.encode(TEXTS[0]).ids])
    assert_close(next(iter(model.run((ids,)).values())), adapted(input_ids=torch.tensor(ids))[0])
    assert model.task == ("embedding" if head == "Model" else "text-classification")
    assert len(list(model.graph.nodes_of("linear"))) == 13 + (head != "Model")

    weights = safetensors.torch.load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    safetensors.torch.save_file({key: value for key, value in weights.items() if "1.attention" not in key}, path)
    with pytest.raises(octavo.OctavoError, match=r"lacks .*layer\.1\.attention"):
        octavo.compile(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("settings", "added_tokens"),
    [
        ({"target_modules": ["q_proj", "embed_tokens"]}, 0),
        ({"target_modules": ["lm_head"]}, 0),
        ({"modules_to_save": ["lm_head"], "use_dora": True}, 0),
        ({}, 3),
    ],
)
def test_a_language_models_adapter_with_a_tied_or_a_longer_table(tmp_path, settings, added_tokens):
    folder = tiny.save_decoder(tmp_path / "base", "ForCausalLM", tie_word_embeddings=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(base.config.vocab_size + added_tokens, mean_resizing=False)
    adapted = trained(peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **settings)))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=bool(added_tokens))
    merged, ids = open_checkpoint(tmp_path / "adapter", SourceOptions()).model, torch.arange(247, 257)[None]
    with torch.no_grad():
        assert_close(merged(ids + added_tokens).logits, adapted(input_ids=ids + added_tokens).logits)


@pytest.mark.slow
def test_dora_in_a_sentence_transformers_folder_keeps_its_magnitudes(folders, tmp_path):
    library = SentenceTransformer(folders.folder("embedder"))
    library.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", use_dora=True))
    trained(library).save(str(tmp_path), create_model_card=False)
    assert_close(octavo.compile(tmp_path, recipe="float").predict(TEXTS), library.encode(TEXTS))


def test_an_adapter_without_its_bases_modules_says_so(folders, tmp_path):
    base = transformers.AutoModel.from_pretrained(folders.folder("embedder"))
    peft.get_peft_model(base, peft.LoraConfig()).save_pretrained(tmp_path)
    with pytest.warns(octavo.SourceWarning, match="pooling and prompts of its base"):
        open_checkpoint(tmp_path, SourceOptions())

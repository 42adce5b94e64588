"""Every kind of sentence-transformers folder gives that library's answers, on texts that the check did not see."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from checks import assert_close
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

import octavo
from octavo.model import contents_of

pytestmark = pytest.mark.filterwarnings("error::octavo.SourceWarning")
TEXTS = [*tiny.TEXTS, "a [SEP] b <|endoftext|>"]
PAIRS = [("where is the cat", text) for text in TEXTS] + [(TEXTS[6], "dog")]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{{ eos_token }}{% endfor %}"
ENDING = "{% if add_generation_prompt %}{{ cue }}{% endif %}"


def saved(folder, *parts, kind=SentenceTransformer, **options):
    kind(modules=list(parts), device="cpu", **options).save(str(folder), create_model_card=False)
    return str(folder)


def compiled(source, tmp_path, **options):
    octavo.compile(source, recipe="float", **options).save(tmp_path / "model.octavo")
    model = octavo.load(tmp_path / "model.octavo")
    assert contents_of(model).main.checked_against.startswith("sentence-transformers")
    return model


def scores(model, **options):
    return [result["score"] for result in model.predict(PAIRS, **options)]


def test_a_saved_width_and_saved_processing_are_honoured(folders, tmp_path):
    text = {"max_length": 9, "add_special_tokens": False, "split_special_tokens": True}
    base = modules.Transformer(folders.folder("base"), processing_kwargs={"text": text})
    folder = saved(tmp_path / "m", base, modules.Pooling(48), modules.Normalize(), truncate_dim=8)
    model, texts = compiled(folder, tmp_path), [text for text in TEXTS if text]
    assert model.dimension == 8
    assert_close(model.predict(texts), SentenceTransformer(folder).encode(texts))
    assert_close(model.predict(texts, prompt_name="query"), SentenceTransformer(folder).encode_query(texts))


def test_settings_under_old_names_are_honoured(folders, tmp_path):
    folder = saved(tmp_path / "m", modules.Transformer(folders.folder("base")), modules.Pooling(48))
    Path(folder, "sentence_bert_config.json").unlink()
    old = {"max_seq_length": 7, "tokenizer_args": {"truncation_side": "left"}, "config_args": {"hidden_act": "relu"}}
    Path(folder, "sentence_roberta_config.json").write_text(json.dumps(old))
    assert_close(compiled(folder, tmp_path).predict(TEXTS), SentenceTransformer(folder).encode(TEXTS))


def test_an_embedder_wraps_text_in_its_chat_template_and_exports_it(tmp_path):
    plain = tiny.save_decoder(tmp_path / "base", chat_template=TURNS + ENDING)
    rendering = {"chat_template": {"add_generation_prompt": True, "cue": "Vector:"}}
    base = modules.Transformer(plain, processing_kwargs=rendering)
    folder = saved(tmp_path / "m", base, modules.Pooling(48, "lasttoken"), prompts={"query": "Find it"})
    model, library = compiled(folder, tmp_path), SentenceTransformer(folder)
    for options in ({}, {"prompt_name": "query"}):
        assert_close(model.predict(TEXTS, **options), library.encode(TEXTS, batch_size=1, **options))
    (tmp_path / "out").mkdir()
    model.export(tmp_path / "out/model.onnx", "onnx", quiet=True)
    again = octavo.compile(tmp_path / "out/model.onnx", recipe="float")
    assert_close(again.predict(TEXTS, prompt_name="query"), model.predict(TEXTS, prompt_name="query"))


def test_a_template_is_left_out_where_the_saved_model_leaves_it_out(folders, tmp_path):
    folder = saved(tmp_path / "m", modules.Transformer(folders.folder("base")), modules.Pooling(48))
    Path(folder, "chat_template.jinja").write_text(TURNS)
    assert_close(compiled(folder, tmp_path).predict(TEXTS), SentenceTransformer(folder).encode(TEXTS))


def test_a_yes_or_no_reranker_with_a_template_of_typed_parts(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content[0].text }}\n{% endfor %}Answer:"
    plain = tiny.save_decoder(tmp_path / "base", "ForCausalLM", chat_template=template, tie_word_embeddings=True)
    base = modules.Transformer(plain, transformer_task="text-generation")
    folder = saved(tmp_path / "m", base, LogitScore(40, 50), kind=CrossEncoder)
    assert_close(scores(compiled(folder, tmp_path)), CrossEncoder(folder).predict(PAIRS, batch_size=1), 1e-3)


def test_a_reranker_made_of_modules_that_cuts_only_the_passage(folders, tmp_path):
    base = modules.Transformer(folders.folder("base"), processing_kwargs={"text": {"truncation": "only_second"}})
    last = modules.Dense(20, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    head = [modules.Pooling(48, "cls"), modules.Dense(48, 20), modules.LayerNorm(20), last]
    folder = saved(tmp_path / "m", base, *head, kind=CrossEncoder)
    model, pairs = compiled(folder, tmp_path), [("the cat " * 30, TEXTS[6]), *PAIRS[:-1]]
    assert_close([one["score"] for one in model.predict(pairs)], CrossEncoder(folder).predict(pairs))
    with pytest.raises(octavo.OctavoError, match="over the limit"):
        model.predict(PAIRS[-1:])


def test_a_dense_layer_on_each_token_before_pooling(folders, tmp_path):
    dense = modules.Dense(48, 16, module_input_name="token_embeddings")
    parts = [dense, modules.Normalize("token_embeddings"), modules.Pooling(16)]
    folder = saved(tmp_path / "m", modules.Transformer(folders.folder("base")), *parts)
    assert_close(compiled(folder, tmp_path).predict(TEXTS), SentenceTransformer(folder).encode(TEXTS))


@pytest.mark.parametrize("layout", ["sentence-transformers", "Model2Vec"])
def test_a_static_embedder(layout, tmp_path):
    torch.manual_seed(0)
    folder = saved(tmp_path / "m", modules.StaticEmbedding(tiny.tokenizer(), embedding_dim=32), modules.Normalize())
    if layout == "Model2Vec":
        size = len(tiny.VOCABULARY)
        weights = {"embeddings": torch.randn(20, 32), "mapping": torch.arange(size) % 20, "weights": torch.rand(size)}
        safetensors.torch.save_file(weights, Path(folder, "model.safetensors"))
    expected = SentenceTransformer(folder).encode(TEXTS)
    assert_close(compiled(folder, tmp_path).predict(TEXTS), expected)
    assert_close(octavo.compile(folder).predict(TEXTS), expected, 0.02)


def test_the_librarys_objects_compile_as_they_stand(folders, tmp_path):
    embedder = SentenceTransformer(folders.folder("embedder"), default_prompt_name="query", truncate_dim=24).train()
    embedder.max_seq_length = 12
    model = compiled(embedder, tmp_path)
    assert embedder.training
    assert_close(model.predict(TEXTS), embedder.encode(TEXTS))
    reranker = CrossEncoder(folders.folder("reranker"), activation_fn=torch.nn.Identity())
    assert_close(scores(compiled(reranker, tmp_path)), reranker.predict(PAIRS))


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_an_adapter_is_merged_into_its_base(head, folders, tmp_path):
    import peft

    kind, options = ("FEATURE_EXTRACTION", {}) if head == "Model" else ("SEQ_CLS", {"num_labels": 3})
    base = getattr(transformers, f"Bert{head}").from_pretrained(folders.folder("base"), **options)
    settings = {"target_modules": ["query", "dense"], "rank_pattern": {"query": 2}, "init_lora_weights": False}
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type=kind, r=4, use_rslora=True, **settings)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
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

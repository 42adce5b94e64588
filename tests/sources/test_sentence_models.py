"""Every kind of sentence-transformers folder gives that library's answers, on texts that the check did not see."""

import json
from pathlib import Path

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
from octavo.interop.huggingface import task_settings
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


def test_a_misread_prompt_fails_the_check(folders, monkeypatch):
    monkeypatch.setattr(task_settings, "_prompts", lambda *_: {"query": "passage: "})
    with pytest.raises(octavo.OctavoError, match="for the prompt 'query'"):
        octavo.compile(folders.folder("embedder"))


def test_the_library_is_given_the_users_length_and_prompts(tmp_path):
    base = modules.Transformer(tiny.save_decoder(tmp_path / "base"), processing_kwargs={"common": {"max_length": 9}})
    folder = saved(tmp_path / "m", base, modules.Pooling(48), prompts={"query": "a "}, default_prompt_name="query")
    library = SentenceTransformer(folder)
    expected = library.encode(TEXTS, prompt="the ", processing_kwargs={"common": {"max_length": 20}})
    assert_close(compiled(folder, tmp_path, max_length=20, prompts={"query": "the "}).predict(TEXTS), expected)


@pytest.mark.slow
def test_the_library_judges_a_decoder_that_has_no_pad_token(tmp_path):
    folder = tiny.save_decoder(tmp_path / "m")
    library, texts = SentenceTransformer(folder), [text for text in TEXTS if text]
    transformers.AutoTokenizer.from_pretrained(folder, pad_token=None).save_pretrained(folder)
    assert_close(compiled(folder, tmp_path).predict(texts), library.encode(texts, batch_size=1))


@pytest.mark.slow
def test_a_cross_encoder_with_several_labels_keeps_its_softmax(folders, tmp_path):
    library = CrossEncoder(folders.folder("classifier"), activation_fn=torch.nn.Softmax(-1))
    assert_close(scores(compiled(library, tmp_path)), library.predict(PAIRS).max(axis=1))


@pytest.mark.slow
def test_a_plain_language_model_reranks_by_yes_and_no_and_so_does_its_pruned_folder(tmp_path, cli):
    folder = tiny.save_decoder(tmp_path / "m", "ForCausalLM", chat_template=TURNS + "Answer:")
    with pytest.raises(octavo.OctavoError, match='"yes" and "no"'):
        octavo.compile(folder, task="rerank")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1}
    tiny.model("ForCausalLM", "Llama", tie_word_embeddings=True, **sizes).save_pretrained(folder)
    (tmp_path / "pairs.jsonl").write_text("\n".join(json.dumps({"text": a, "text_pair": b}) for a, b in PAIRS))
    options = ["--task", "rerank", "--sparsity", 0.5, "--minutes", 0, "-o", tmp_path / "pruned"]
    cli("prune", folder, tmp_path / "pairs.jsonl", *options)
    for source in (folder, str(tmp_path / "pruned")):
        expected = CrossEncoder(source).predict(PAIRS, batch_size=1)
        assert_close(scores(compiled(source, tmp_path, task="rerank")), expected, 1e-3)


@pytest.mark.slow
def test_a_template_reads_the_route_and_may_not_ask_for_what_octavo_lacks(tmp_path):
    folder = tiny.save_decoder(tmp_path, chat_template="{{ task }}" + TURNS)
    found = octavo.compile(folder, recipe="float").predict(["the cat"], route="query")
    assert_close(found, SentenceTransformer(folder).encode_query(["the cat"]), 1e-3)
    transformers.AutoTokenizer.from_pretrained(folder, sanitize_control_tokens=True).save_pretrained(folder)
    with pytest.raises(octavo.OctavoError, match="sanitize_control_tokens"):
        octavo.compile(folder)

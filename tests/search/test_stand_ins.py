"""Each stand-in against the class that it is named for, with the same arguments."""

import inspect
import subprocess
import sys

import hypothesis
import hypothesis.extra.numpy as arrays
import numpy as np
import pytest
import sentence_transformers as library
import tiny
import torch
from hypothesis import strategies
from sentence_transformers.cross_encoder import evaluation as cross_evaluation
from sentence_transformers.multi_vector_encoder import evaluation as multi_evaluation
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling
from sentence_transformers.sentence_transformer import evaluation
from sentence_transformers.sparse_encoder import evaluation as sparse_evaluation
from tiny_search import IMAGES, TEXTS

import octavo
from octavo.integrations import sentence_transformers as ours

PAIRS = [("where is lyon?", text) for text in tiny.TEXTS]


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        assert_same([found[key] for key in expected], list(expected.values()))
    elif isinstance(expected, str):
        assert found == expected
    elif torch.is_tensor(expected):
        assert (found.layout, found.dtype) == (expected.layout, expected.dtype)
        torch.testing.assert_close(found.to_dense(), expected.to_dense(), atol=2e-4, rtol=1e-4)
    else:
        assert np.shape(found) == np.shape(expected)
        assert not np.size(expected) or np.asarray(found).dtype == np.asarray(expected).dtype
        is_code = np.ndim(expected) and expected.dtype.kind in "iu"  # a value at the edge of a step may fall either way
        np.testing.assert_allclose(np.float64(found), expected, atol=1 if is_code else 2e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def both(folders, searchers):
    """The stand-in and the library's own, for a kind of model."""

    def opened(name, kind, **options):
        if name == "CrossEncoder" or kind == "embedder":
            folder, file = folders.folder(kind), folders.compiled_file(kind, "float")
        else:
            task = "sparse-embedding" if kind == "masked" else None
            folder, file = searchers.folder(kind), searchers.file(kind, "float", task)
        return getattr(ours, name)(file, **options), getattr(library, name)(folder, device="cpu", **options)

    return opened


def assert_calls_agree(models, method, *arguments, **options):
    assert_same(*(getattr(model, method)(*arguments, **options) for model in models))


@pytest.mark.parametrize("name", ours.__all__)
def test_arguments_have_the_library_s_order_and_defaults(name):
    for method in ("predict", "rank") if name == "CrossEncoder" else ("encode",):
        own, theirs = (inspect.signature(getattr(getattr(side, name), method)).parameters for side in (ours, library))
        own = [(one.name, one.default) for one in own.values() if one.kind != one.VAR_KEYWORD][2:]
        assert own == [(one.name, one.default) for one in theirs.values()][2 : 2 + len(own)]


def test_dense_encoding(both):
    models = both("SentenceTransformer", "embedder")
    for options in (
        {},
        {"convert_to_tensor": True},
        {"convert_to_numpy": False, "prompt_name": "query"},
        {"truncate_dim": 8},
        {"truncate_dim": 8, "normalize_embeddings": True, "prompt": "the "},
        {"truncate_dim": 999, "batch_size": 2},
        {"output_value": "token_embeddings"},
        {"precision": "binary"},
        {"precision": "ubinary", "convert_to_tensor": True},
    ):
        for inputs in (tiny.TEXTS, "one text", np.array(TEXTS), []):
            assert_calls_agree(models, "encode", inputs, **options)
    for options in (
        {"precision": "int8"},
        {"precision": "uint8"},
        {"precision": "int8", "output_value": "token_embeddings"},
    ):
        assert_calls_agree(models, "encode", tuple(TEXTS), **options)
    for model in models:
        model.max_seq_length, model.truncate_dim, model.prompts["document"] = 9, 20, "passage: "
    for method in ("encode", "encode_query", "encode_document"):
        assert_calls_agree(models, method, TEXTS)
    assert_calls_agree(models, "get_embedding_dimension")
    assert_same(*(dict(model.tokenizer(*TEXTS[:2])) for model in models))
    for name in ("sep_token", "cls_token", "unk_token", "pad_token", "mask_token", "model_max_length"):
        assert_same(*(getattr(model.tokenizer, name) for model in models))


@pytest.mark.parametrize("function", ["cosine", "dot", "euclidean", "manhattan"])
@pytest.mark.parametrize(("name", "kind"), [("SentenceTransformer", "embedder"), ("SparseEncoder", "masked")])
def test_similarities(both, name, kind, function):
    models = both(name, kind, similarity_fn_name=function)
    vectors = models[1].encode(TEXTS)
    first, second = (
        torch.stack(list(vectors)[part]) if kind == "masked" else 3 * vectors[part] for part in (slice(3), slice(3, 6))
    )
    for method in ("similarity", "similarity_pairwise"):
        assert_calls_agree(models, method, first, second)
    assert_calls_agree(models, "similarity", first[0], second)


def test_routes_and_towers(both, tmp_path):
    for method in ("encode", "encode_query", "encode_document"):
        assert_calls_agree(both("SentenceTransformer", "two_routes"), method, TEXTS)
    models = both("SentenceTransformer", "clip_with_modules")
    IMAGES[0].save(path := str(tmp_path / "a.png"))
    for inputs in (TEXTS, IMAGES, IMAGES[0], [path], [np.array(IMAGES[0].convert("RGB"))]):
        assert_calls_agree(models, "encode", inputs)


@pytest.mark.parametrize("kind", ["masked", "splade_sum", "inference_free"])
def test_sparse_encoding(both, kind):
    models = both("SparseEncoder", kind)
    for options in ({}, {"convert_to_tensor": False}, {"convert_to_sparse_tensor": False}, {"max_active_dims": 3}):
        for method in ("encode", "encode_query", "encode_document"):
            assert_calls_agree(models, method, TEXTS, **options)
        assert_calls_agree(models, "encode", TEXTS[0], **options)
    vectors = models[1].encode(TEXTS)
    assert 0 < models[0].sparsity(vectors)["active_dims"] < len(tiny.VOCABULARY)
    assert_calls_agree(models, "sparsity", vectors)
    for model in models:
        model.max_seq_length = 5
    assert_calls_agree(models, "encode_query", TEXTS)
    for given in (vectors, vectors[1]):
        assert_calls_agree(models, "decode", given, top_k=4)
        assert_calls_agree(models, "intersection", vectors[0], given)


@pytest.mark.parametrize("kind", ["colbert", "pylate", "original_colbert"])
def test_multi_vector_encoding(both, kind):
    models = both("MultiVectorEncoder", kind)
    pooling = HierarchicalTokenPooling(pool_factor=2)
    for options in ({}, {"convert_to_numpy": True, "truncate_dim": 8}):
        for method in ("encode", "encode_query", "encode_document"):
            assert_calls_agree(models, method, tiny.TEXTS, **options)
    assert_calls_agree(models, "encode_document", TEXTS[0], token_pooling=pooling)
    queries, documents = models[1].encode_query(TEXTS), models[1].encode_document(TEXTS)
    padded = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True)
    for method in ("similarity", "similarity_pairwise"):
        assert_calls_agree(models, method, queries, documents)
        assert_calls_agree(models, method, queries, padded, length_normalize=True)
    assert_calls_agree(models, "similarity", queries[0], padded, b_mask=padded[..., 0] > 0)


@hypothesis.given(strategies.data(), strategies.integers(1, 40))
def test_max_sim_is_its_definition(searchers, data, width):
    def matrices(least, most):
        shapes = strategies.tuples(strategies.integers(least, most), strategies.just(width))
        return data.draw(
            strategies.lists(arrays.arrays(np.float32, shapes, elements=strategies.integers(-9, 9)), max_size=4)
        )

    queries, documents = matrices(0, 300), matrices(1, 120)
    found = ours.MultiVectorEncoder(searchers.model("colbert")).similarity(queries, documents)
    assert found.tolist() == [[(query @ one.T).max(axis=1).sum() for one in documents] for query in queries]


@pytest.mark.parametrize("kind", ["reranker", "classifier"])
def test_cross_encoding(both, kind):
    models = both("CrossEncoder", kind, max_length=20)
    for options in (
        {},
        {"convert_to_tensor": True},
        {"convert_to_numpy": False},
        {"apply_softmax": True},
        {"activation_fn": torch.nn.Tanh()},
    ):
        for inputs in (PAIRS, PAIRS[0], list(map(list, PAIRS))):
            assert_calls_agree(models, "predict", inputs, **options)
    assert models[0].config.id2label == models[1].config.id2label
    if kind == "reranker":
        assert_calls_agree(models, "rank", "where is lyon?", TEXTS, top_k=3, return_documents=True)


def test_the_library_s_evaluators_run_unchanged(both):
    queries, corpus = ({f"{letter}{place}": text for place, text in enumerate(TEXTS)} for letter in "qd")
    search = queries, corpus, {f"q{place}": {f"d{(place + 1) % len(TEXTS)}"} for place in range(len(TEXTS))}
    others, scores = TEXTS[1:] + TEXTS[:1], list(range(len(TEXTS)))
    samples = [{"query": TEXTS[0], "positive": TEXTS[1:3], "negative": TEXTS[3:]}]
    for name, kind, evaluators in (
        ("SentenceTransformer", "embedder", [
            evaluation.InformationRetrievalEvaluator(*search),
            evaluation.EmbeddingSimilarityEvaluator(TEXTS, others, scores),
            evaluation.TripletEvaluator(TEXTS, others, TEXTS[::-1][1:] + TEXTS[2:3]),
            evaluation.RerankingEvaluator(samples),
            evaluation.BinaryClassificationEvaluator(TEXTS[:5], others[:5], [0, 1, 1, 0, 1]),
        ]),
        ("SparseEncoder", "masked", [
            sparse_evaluation.SparseInformationRetrievalEvaluator(*search),
            sparse_evaluation.SparseEmbeddingSimilarityEvaluator(TEXTS, others, scores),
            sparse_evaluation.SparseRerankingEvaluator(samples),
        ]),
        ("MultiVectorEncoder", "colbert", [
            multi_evaluation.MultiVectorInformationRetrievalEvaluator(*search),
            multi_evaluation.MultiVectorRerankingEvaluator(samples),
        ]),
        ("CrossEncoder", "reranker", [
            cross_evaluation.CrossEncoderRerankingEvaluator(samples),
            cross_evaluation.CrossEncoderCorrelationEvaluator(PAIRS[2:], scores[:5]),
        ]),
    ):  # fmt: skip
        model, theirs = both(name, kind)
        for evaluator in evaluators:
            assert evaluator(model) == pytest.approx(evaluator(theirs), abs=1e-3)


def test_what_cannot_be_honoured_is_an_error(searchers, embedder_file, capsys):
    model = ours.SentenceTransformer(embedder_file, device="cpu", backend="torch")
    for options in (
        {"device": "cuda"},
        {"pool": {}},
        {"output_value": None},
        {"precision": "int4"},
        {"batch_size": 0},
        {"prompt_name": "absent"},
        {"task": "absent"},
        {"processing_kwargs": {"text": {"max_length": 3}}},
        {"normalise_embeddings": True},
        {"output_value": "token_embeddings", "truncate_dim": 4},
    ):
        with pytest.raises(octavo.OctavoError):
            model.encode(TEXTS, **options)
    for options in (
        {"backend": "onnx"},
        {"model_kwargs": {"dtype": "float16"}},
        {"recipe": "int4"},
        {"revision": "v2"},
    ):
        with pytest.raises(octavo.OctavoError, match=f"{next(iter(options))}"):
            ours.SentenceTransformer(embedder_file, **options)
    with pytest.raises(octavo.OctavoError, match="for multi-vector and not sparse-embedding"):
        ours.SparseEncoder(searchers.file("colbert"))
    with pytest.raises(octavo.OctavoError, match="at most 96"):
        model.max_seq_length = 97
    model.encode(TEXTS, show_progress_bar=True)
    assert f"{len(TEXTS)}/{len(TEXTS)}" in capsys.readouterr().err


def test_a_loaded_model_of_either_library_serves_and_is_saved(searchers, tmp_path):
    theirs = library.SparseEncoder(searchers.folder("inference_free"), device="cpu")
    model = ours.SparseEncoder(theirs, recipe="float", prompts={"query": "the "})
    model.save(tmp_path)
    for same in (model, ours.SparseEncoder(model.octavo_model, prompts=model.prompts), ours.SparseEncoder(tmp_path)):
        assert_same(same.encode_query(TEXTS), theirs.encode_query(TEXTS, prompt="the "))


def test_save_keeps_a_setting_or_refuses(both, tmp_path):
    file = tmp_path / "saved.octavo"
    both("SparseEncoder", "masked", similarity_fn_name="cosine", max_active_dims=3)[0].save(file)
    assert ((model := ours.SparseEncoder(file)).similarity_fn_name, model.max_active_dims) == ("cosine", 3)
    for kind in ("reranker", "classifier"):
        model, theirs = both("CrossEncoder", kind, activation_fn=torch.nn.Identity())
        model.save_pretrained(file)
        assert_same(ours.CrossEncoder(model_name=file).predict(PAIRS), theirs.predict(PAIRS))
    with pytest.raises(octavo.OctavoError, match="cannot keep truncate_dim"):
        both("SentenceTransformer", "embedder", truncate_dim=8)[0].save(file)


_WITHOUT_TORCH = """
import sys, numpy, scipy.sparse
from octavo.integrations.sentence_transformers import *
kinds = SentenceTransformer, SparseEncoder, MultiVectorEncoder, CrossEncoder
dense, sparse, multi, cross = (kind(file) for kind, file in zip(kinds, sys.argv[1:]))
texts = ["the cat", "a dog ran"]
vectors = sparse.encode(texts)
assert scipy.sparse.issparse(vectors) and sparse.encode("the cat").shape == vectors.shape[1:]
assert numpy.allclose(sparse.similarity(vectors, vectors), vectors.toarray() @ vectors.toarray().T)
assert sparse.decode(vectors[0])[0][1] == vectors[0].max() and sparse.intersection(vectors[0], vectors).nnz
found = [model.similarity(model.encode(texts), model.encode(texts)) for model in (dense, multi)]
assert all(type(one) is numpy.ndarray for one in (*found, cross.predict([texts], convert_to_tensor=True)))
assert not {"torch", "transformers", "sentence_transformers"} & sys.modules.keys()
"""


def test_a_compiled_file_needs_no_pytorch(folders, searchers, embedder_file):
    files = (
        embedder_file,
        searchers.file("inference_free"),
        searchers.file("colbert"),
        folders.compiled_file("reranker"),
    )
    subprocess.run([sys.executable, "-c", _WITHOUT_TORCH, *files], check=True)

"""Embedders against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from checks import assert_close, assert_same_bits
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import octavo

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def edited_copy(folder, target, file, **changes):
    copy = shutil.copytree(folder, target)
    (copy / file).write_text(json.dumps(changes))
    return copy


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_every_prompt(folders, tmp_path, include_prompt):
    prompts = {"query": "query: ", "document": "the passage is: "}
    pooling = modules.Pooling(48, MODES, include_prompt)
    reference = tiny.sentence_model(
        folders.folder("base"), tmp_path, pooling, prompts=prompts, default_prompt_name="document"
    )
    model = octavo.compile(tmp_path, recipe="float")
    assert (model.task, model.dimension, len(model.inputs)) == ("embedding", 48 * len(MODES), 3)
    found = []
    for options in ({}, {"prompt_name": "query"}, {"prompt": "a cat "}, {"prompt": ""}):
        found.append(np.stack(model.predict(tiny.TEXTS, **options)))
        assert_close(found[-1], reference.encode(tiny.TEXTS, **options), 1e-5)
    assert not np.allclose(found[0], found[1])
    assert_same_bits(model.predict(tiny.TEXTS[:1])[0], found[0][0])
    with pytest.raises(octavo.OctavoError, match=r"unknown prompt 'querry'\. Did you mean 'query'"):
        model.predict(["cat"], prompt_name="querry")


def test_older_files_with_flags_a_length_limit_and_lower_casing(tmp_path):
    base = tiny.save(tiny.model(), tmp_path / "cased", do_lower_case=False)
    tiny.sentence_model(base, tmp_path / "new", modules.Pooling(48))
    old = edited_copy(
        tmp_path / "new",
        tmp_path / "old",
        "1_Pooling/config.json",
        word_embedding_dimension=48,
        pooling_mode_cls_token=True,
        pooling_mode_mean_tokens=False,
    )
    (old / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 12, "do_lower_case": True}))
    model = octavo.compile(old, recipe="float")
    assert model.max_length == 12
    assert_close(np.stack(model.predict(tiny.TEXTS)), SentenceTransformer(str(old)).encode(tiny.TEXTS), 1e-5)


def test_dense_modules_under_unusual_names(folders, tmp_path):
    head = [
        modules.Dense(48, 48, use_residual=True),
        modules.LayerNorm(48),
        modules.Dense(48, 70, bias=False, activation_function=torch.nn.Identity()),
    ]
    reference = tiny.sentence_model(folders.folder("base"), tmp_path, modules.Pooling(48), *head)
    listing = json.loads((tmp_path / "modules.json").read_text())
    for entry, name in ((listing[2], "same width"), (listing[4], "projection.v2")):
        (tmp_path / entry["path"]).rename(tmp_path / name)
        entry["path"] = name
    (tmp_path / "modules.json").write_text(json.dumps(listing))
    assert_close(
        np.stack(octavo.compile(tmp_path, recipe="float").predict(tiny.TEXTS)), reference.encode(tiny.TEXTS), 1e-5
    )

    (tmp_path / "modules.json").write_text(json.dumps([*listing, {"path": "x", "type": "mine.Whitening"}]))
    with pytest.raises(octavo.OctavoError, match=r"mine\.Whitening"):
        octavo.compile(tmp_path)


@pytest.mark.parametrize("config", [{"pooling_mode": "median"}, {"pooling_mode_median_tokens": True}])
def test_an_unknown_pooling_mode_is_refused(folders, tmp_path, config):
    with pytest.raises(octavo.OctavoError, match=r"unknown pooling mode.*median"):
        octavo.compile(edited_copy(folders.folder("embedder"), tmp_path / "copy", "1_Pooling/config.json", **config))


@pytest.mark.parametrize("kind", ["embedder", "base"])
def test_norms_match_with_and_without_a_normalize_module(folders, kind):
    model, expected = folders.compiled(kind), SentenceTransformer(folders.folder(kind)).encode(tiny.TEXTS)
    found = np.stack(model.predict(tiny.TEXTS))
    assert found.dtype == np.float32
    assert_close(found, expected, 1e-5)
    assert np.allclose(np.linalg.norm(found, axis=1), 1) == (kind == "embedder")
    short = expected[:, :10] / (np.linalg.norm(expected[:, :10], axis=1, keepdims=True) if kind == "embedder" else 1)
    assert_close(np.stack(model.predict(tiny.TEXTS, dimensions=10)), short, 1e-5)


def test_normalize_overrides_the_models_files_either_way(folders):
    reference = SentenceTransformer(folders.folder("base"), device="cpu")
    normalizing, plain = folders.compiled("embedder"), folders.compiled("base")
    assert_close(np.stack(normalizing.predict(tiny.TEXTS, normalize=False)), reference.encode(tiny.TEXTS), 1e-5)
    unit = reference.encode(tiny.TEXTS, normalize_embeddings=True)
    assert_close(np.stack(plain.predict(tiny.TEXTS, normalize=True)), unit, 1e-5)


def test_truncation_side_keeps_the_other_end(embedder):
    assert_same_bits(
        embedder.predict(["a cat sat"], max_length=4, truncation_side="left"), embedder.predict(["cat sat"])
    )

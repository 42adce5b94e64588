from unittest import mock

import pytest
import tiny
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.interop.huggingface.tokenizer import load_tokenizer, tokenizer_settings
from octavo.tasks.tokenizer import TextTokenizer


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize("strip_accents", [True, False])
def test_token_ids_equal_those_of_transformers(tmp_path, lowercase, strip_accents):
    tiny.tokenizer(do_lower_case=lowercase, strip_accents=strip_accents).save_pretrained(tmp_path)
    ours, theirs = (
        TextTokenizer(tokenizer_settings(load_tokenizer(tmp_path, False))),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    for text in (
        "Caf\u00e9 caf\u00e9",
        "cafe\u0301",
        "北京cat",
        "🙂 dog",
        "a\x00b\x07\u200bc\t\n",
        "  cat  ",
        "[MASK] [mask]",
    ):
        assert ours.encode(text).ids == theirs(text).input_ids


@pytest.mark.parametrize("side", ["right", "left"])
@given(st.integers(1, 20), st.none() | st.integers(1, 20), st.integers(5, 30))
def test_truncation_equals_that_of_transformers(side, first, second, limit):
    theirs = tiny.tokenizer(truncation_side=side)
    settings = tokenizer_settings(theirs)
    text, pair = " ".join("abcdefghijklmnopqrst"[:first]), second and " ".join("01234567890123456789"[:second])
    window = TextTokenizer(settings).encode(text, pair).truncated(limit, settings.truncates_left)
    expected = theirs(text, pair, truncation=True, max_length=limit)
    assert (window.ids, window.type_ids) == (expected.input_ids, expected.token_type_ids)


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 128))
def test_windows_hold_every_token_and_stay_within_their_room(count, room, overlap):
    tokens = TextTokenizer(tokenizer_settings(tiny.tokenizer())).encode("cat " * count)
    special, text, _ = tokens.parts()
    windows = tokens.sliding(special, text, room, overlap)
    assert {place for window in windows for place in window.places} == set(range(count + 2))
    assert all(len(window.ids) <= room + 2 for window in windows)


@pytest.mark.parametrize("from_left", [False, True])
@given(st.text("ab .é\n", min_size=1, max_size=150), st.sampled_from([None, 3, 400, 5000]), st.integers(5, 30))
def test_reading_only_enough_of_a_long_text_changes_no_token(from_left, piece, pair_words, limit):
    tokenizer = TextTokenizer(tokenizer_settings(tiny.tokenizer()))
    texts = "cat " + piece * (12_000 // len(piece)) + " dog", pair_words and "a " * pair_words
    ours = tokenizer.encode_enough(*texts, limit, from_left).truncated(limit, from_left)
    whole = tokenizer.encode(*texts).truncated(limit, from_left)
    assert (ours.ids, ours.type_ids) == (whole.ids, whole.type_ids)


def test_loading_and_predicting_parse_the_tokenizer_once(embedder_file):
    with mock.patch.object(tokenizers, "Tokenizer", wraps=tokenizers.Tokenizer) as watched:
        model = octavo.load(embedder_file, threads=2)
        for options in ({}, {"max_length": 8}, {"truncation_side": "left"}, {"prompt_name": "query"}):
            model.predict(tiny.TEXTS * 20, **options)
    assert watched.from_str.call_count == 1


def test_tokenizers_1_is_refused_with_the_way_out(embedder_file, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    with pytest.raises(octavo.OctavoError, match="pip install 'tokenizers<1'"):
        octavo.load(embedder_file).predict(["a"])

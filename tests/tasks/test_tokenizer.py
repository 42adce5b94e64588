import contextlib
import functools
from unittest import mock

import pytest
import tiny
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.interop.huggingface.tokenizer import load_tokenizer, tokenizer_settings
from octavo.tasks import tokenizer as tokenizer_module
from octavo.tasks.token_counts import count_by_words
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


@functools.cache
def trained(kind):
    """Our tokenizer and transformers', of one of the usual kinds. The last has tokens that span spaces."""
    if kind == "wordpiece":
        theirs = tiny.tokenizer()
    else:
        backend, stages = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>")), tokenizers.pre_tokenizers
        if kind == "bytes":
            backend.pre_tokenizer = stages.ByteLevel(add_prefix_space=False)
            backend.decoder = tokenizers.decoders.ByteLevel()
        else:
            backend.pre_tokenizer = stages.Metaspace(split=kind == "metaspace")
            backend.decoder = tokenizers.decoders.Metaspace()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=110, special_tokens=["<unk>", "<s>"], show_progress=False)
        backend.train_from_iterator([*tiny.TEXTS, "aaaa " * 50, "a cat " * 50], trainer)
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A $B:1", [("<s>", 1)])
        theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    return TextTokenizer(tokenizer_settings(theirs)), theirs


KINDS = ["wordpiece", "bytes", "metaspace", "phrases"]
PHRASES = st.lists(st.sampled_from(["a", "cat", "aaaa", " ", " ", " ", ".", "\n", "北", "é"]), min_size=1, max_size=40)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "texts",
    [
        ("cat " * 101, "dog " * 100),
        ("cat " * 100, "dog " * 100),
        ("a.a " * 80, "paris " * 70),  # the first has fewer characters, and more tokens
        ("a cat " * 55, "cat " * 100),
        ("a " * 100, "dog " * 110),
        ("a" * 501, "北京" * 155),
    ],
    ids=range(6),
)
def test_a_pair_of_long_texts_is_cut_as_transformers_truncates_it(kind, side, texts, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "SPARE_TOKENS", 6)  # so that texts this short are cut
    ours, theirs = trained(kind)
    theirs.truncation_side = side
    for limit in (11, 12):
        window = ours.encode_enough(*texts, limit, side == "left").truncated(limit, side == "left")
        assert window.ids == theirs(*texts, truncation=True, max_length=limit).input_ids


@pytest.mark.parametrize("kind", KINDS[:-1])
@given(PHRASES.map("".join))
def test_counting_by_words_gives_the_number_of_tokens(kind, text):
    _, theirs = trained(kind)
    assert count_by_words(lambda part: len(theirs.encode(part)), text * 2) == len(theirs.encode(text * 2))


@pytest.mark.parametrize("kind", KINDS)
@given(PHRASES.map("".join))
def test_decoding_in_runs_gives_the_text_of_one_call(kind, text):
    ours, theirs = trained(kind)
    encoding = theirs.backend_tokenizer.encode(text)
    with mock.patch.object(tokenizer_module, "_DECODED_AT_ONCE", 2):
        assert ours.decode(encoding.ids) == theirs.backend_tokenizer.decode(encoding.ids)
        assert ours.join(encoding.tokens) == theirs.convert_tokens_to_string(encoding.tokens)


@pytest.mark.parametrize(
    ("kind", "item", "options", "refusal"),
    [
        ("reranker", ("the cat " * 100_000, "a dog ran " * 100_000), {}, None),
        ("reranker", ("北京" * 300_000, "a"), {"truncation_side": "left"}, None),
        ("masked", "a [MASK] " + "cat " * 200_000, {}, None),
        ("masked", "a [MASK] " + "cat " * 200_000 + "[MASK]", {}, "mask lies outside"),
        ("reranker", ("a", "cat " * 200_000), {"truncate": False}, "tokens or more, over the limit"),
        ("tagger", "cat " * 200_000, {"truncate": False}, "tokens or more, over the limit"),
    ],
    ids=range(6),
)
def test_little_of_a_long_text_is_tokenized_where_only_an_end_is_kept(folders, kind, item, options, refusal):
    model = folders.compiled(kind)
    with (
        mock.patch.object(TextTokenizer, "encode", autospec=True, side_effect=TextTokenizer.encode) as encode,
        pytest.raises(octavo.OctavoError, match=refusal) if refusal else contextlib.nullcontext(),
    ):
        model.predict([item], **options)
    assert 0 < sum(len(text or "") for call in encode.call_args_list for text in call.args[1:]) < 30_000


def test_loading_and_predicting_parse_the_tokenizer_once(embedder_file):
    with mock.patch.object(tokenizers, "Tokenizer", wraps=tokenizers.Tokenizer) as watched:
        model = octavo.load(embedder_file, threads=2)
        for options in ({}, {"max_length": 8}, {"truncation_side": "left"}, {"prompt_name": "query"}):
            model.predict(tiny.TEXTS * 20, **options)
    assert watched.from_str.call_count == 1


def test_tokenizers_1_is_refused_with_the_way_out(embedder_file, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    with pytest.raises(octavo.OctavoError, match='pip install "tokenizers<1"'):
        octavo.load(embedder_file).predict(["a"])

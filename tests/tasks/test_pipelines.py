"""The other tasks against transformers' pipelines, CrossEncoder, and plain PyTorch."""

import itertools

import pytest
import tiny
import torch
import transformers
from checks import run_torch
from sentence_transformers import CrossEncoder

import octavo

PAIRS = [{"text": "where is lyon?", "text_pair": text} for text in tiny.TEXTS if text]


def assert_alike(ours, theirs):
    """Every field of ours is in theirs, with scores to within rounding."""
    if isinstance(ours, list):
        for mine, other in zip(ours, theirs, strict=True):
            assert_alike(mine, other)
    else:
        assert ours == {
            key: pytest.approx(float(theirs[key]), abs=1e-5) if key == "score" else theirs[key] for key in ours
        }


@pytest.mark.parametrize("kind", ["classifier", "multi-label"])
@pytest.mark.parametrize("options", [{}, {"top_k": 1}, {"top_k": 2}, {"top_k": None}])
def test_classification(folders, kind, options):
    model, reference = folders.compiled(kind), transformers.pipeline("text-classification", folders.folder(kind))
    assert model.task == "text-classification" and model.labels == list(reference.model.config.id2label.values())
    for items in (tiny.TEXTS, PAIRS):
        assert_alike(model.predict(items, **options), reference(items, truncation=True, **options))
    assert_alike(
        model.predict(tiny.TEXTS, activation="none", **options),
        reference(tiny.TEXTS, truncation=True, function_to_apply="none", **options),
    )


def test_reranking(folders):
    model, reference = folders.compiled("reranker"), CrossEncoder(folders.folder("reranker"))
    passages = [pair["text_pair"] for pair in PAIRS]
    assert model.task == "rerank"
    assert_alike(
        model.predict(PAIRS),
        [{"score": score} for score in reference.predict([tuple(pair.values()) for pair in PAIRS])],
    )
    expected = [{"index": entry["corpus_id"], **entry} for entry in reference.rank("where is lyon?", passages, top_k=4)]
    assert_alike(model.rank("where is lyon?", passages, top_k=4), expected)
    assert model.rank("where?", []) == []


def test_one_logit_is_a_classifier_if_the_task_says_so(folders):
    model = octavo.compile(folders.folder("reranker"), task="text-classification", recipe="float")
    assert_alike(
        model.predict(tiny.TEXTS[:3]),
        transformers.pipeline("text-classification", folders.folder("reranker"))(tiny.TEXTS[:3]),
    )


@pytest.mark.parametrize("aggregation", ["simple", "first"])
def test_entities(folders, aggregation):
    reference = transformers.pipeline(
        "token-classification", folders.folder("tagger"), aggregation_strategy=aggregation
    )
    found = folders.compiled("tagger").predict(tiny.TEXTS[:-1], aggregation=aggregation)
    assert sum(map(len, found)) > 10
    assert_alike(found, reference(tiny.TEXTS[:-1]))


def test_entities_are_found_to_the_end_of_a_long_text(folders):
    text = tiny.TEXTS[-1]
    (found,) = folders.compiled("tagger").predict([text])
    assert found[-1]["end"] > 0.9 * len(text)
    assert all(before["end"] <= after["start"] for before, after in itertools.pairwise(found))


def test_fill_mask(folders):
    model, reference = folders.compiled("masked"), transformers.pipeline("fill-mask", folders.folder("masked"))
    texts = ["the [MASK] sat.", "[MASK] is in [MASK]"]
    assert_alike(model.predict(texts), reference(texts))
    assert_alike(found := model.predict(texts, top_k=2, return_sequence=True), reference(texts, top_k=2))
    assert "sequence" in found[0][0] and "sequence" in found[1][0][0]
    for text, message in (("no blank", r"has no \[MASK\]"), ("cat " * 200 + "[MASK]", "mask lies outside")):
        with pytest.raises(octavo.OctavoError, match=f"item 1: .*{message}"):
            model.predict([texts[0], text])


def best_span(source, question, context, window, overlap):
    """By brute force, over transformers' own windows."""
    encoded = tiny.tokenizer()(
        question,
        context,
        truncation="only_second",
        max_length=window,
        stride=overlap,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    spans = []
    for index, offsets in enumerate(encoded["offset_mapping"]):
        logits = run_torch(source, {name: [encoded[name][index]] for name in ("input_ids", "token_type_ids")})
        starts, ends = logits.start_logits[0], logits.end_logits[0]
        inside = [place for place, part in enumerate(encoded.sequence_ids(index)) if part == 1]
        _, first, last = max((float(starts[a] + ends[b]), a, b) for a in inside for b in inside if 0 <= b - a < 30)
        score = torch.exp(
            starts[first] - starts[[0, *inside]].logsumexp(0) + ends[last] - ends[[0, *inside]].logsumexp(0)
        )
        start, end = offsets[first][0], offsets[last][1]
        spans.append(
            (
                float(starts[first] + ends[last]),
                {"answer": context[start:end], "start": start, "end": end, "score": score},
            )
        )
    return max(spans, key=lambda span: span[0])[1]


def test_question_answering_within_and_beyond_the_window(folders):
    model, source = folders.compiled("answerer"), tiny.model("ForQuestionAnswering")
    contexts = [tiny.TEXTS[2], tiny.TEXTS[5], " ".join(tiny.TEXTS), " ".join(reversed(tiny.TEXTS))]
    found = model.predict([{"question": "where is lyon?", "context": context} for context in contexts])
    overlap = (tiny.POSITIONS - 3 - 4) // 2
    assert_alike(found, [best_span(source, "where is lyon?", context, tiny.POSITIONS, overlap) for context in contexts])


def test_question_answering_with_an_empty_context_or_a_huge_question(folders):
    empty, huge = folders.compiled("answerer").predict(
        [{"question": "who?", "context": " "}, {"question": "who " * 500, "context": "a cat"}]
    )
    assert empty == {"answer": "", "start": 0, "end": 0, "score": 0.0}
    assert huge["answer"] in ("a", "cat", "a cat")

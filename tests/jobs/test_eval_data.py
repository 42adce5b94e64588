"""Labels and answers as data sets and pandas write them."""

import json

import numpy as np
import pandas
import pytest
import tiny
from checks import as_lines

from octavo import OctavoError
from octavo.data.files import Row
from octavo.inspection.labels import expected_labels


@pytest.fixture
def evaluate(cli, folders, tmp_path):
    def run(kind, rows, suffix, *flags, status=0):
        path = tmp_path / f"rows{suffix}"
        path.write_text(pandas.DataFrame(rows).to_csv(index=False) if suffix == ".csv" else as_lines(rows), "utf-8")
        told = cli("eval", folders.compiled_file(kind, "float"), path, "--json", *flags, status=status)
        return told.err if status else json.loads(told.out)

    return run


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("kind", [float, int, bool])
def test_a_flag_for_each_class(evaluate, folders, kind, suffix):
    model = folders.compiled("multi-label")
    scores = [{entry["label"]: entry["score"] for entry in row} for row in model.predict(tiny.TEXTS, top_k=None)]
    flags = np.array([[row[label] > 0.5 for label in model.labels] for row in scores])
    labelled = flags.copy()
    labelled[0] = ~labelled[0]
    rows = [{"text": text, "label": list(map(kind, row))} for text, row in zip(tiny.TEXTS, labelled, strict=True)]
    expected = 200 * (flags & labelled).sum() / (flags.sum() + labelled.sum())
    assert evaluate("multi-label", rows, suffix)["f1"] == pytest.approx(expected)


def classes(labels, *given):
    return ["".join(sorted(found)) for found in expected_labels(list(labels), [Row("row", {})] * len(given), given)]


def test_flags_are_told_from_indices():
    assert classes("abc", [0, 1], [2], [], [0, 1, 2], "['c', 'a']") == ["ab", "c", "", "abc", "ac"]
    assert classes("ab", [0, 1], [1]) == ["ab", "b"]
    assert classes("ab", [0, 1], [1, 0], [0, 0]) == ["b", "a", ""]
    for labels, given in (("ab", [[0, 1]]), ("abcd", [[0, 1, 1]]), ("abc", [[0, 1, 1], [2]]), ("abc", [[True, False]])):
        with pytest.raises(OctavoError, match="flag"):
            classes(labels, *given)


@pytest.mark.parametrize(
    "answers", [{"text": ["cat", "dog"], "answer_start": [0, 0]}, ["dog"], ("dog",), [{"text": "dog"}], '["dog"]']
)
def test_answers_in_a_cell(evaluate, answers):
    found = evaluate("answerer", [{"question": "who?", "context": "dog", "answers": answers}], ".csv")
    assert found["exact_match"] == 100


@pytest.mark.parametrize("answers", [np.array(["cat", "dog"]), {"text": np.array(["dog"], object)}])
def test_numpys_printing_is_refused(evaluate, answers):
    rows = [{"question": "who?", "context": "dog", "answers": answers}]
    assert "line 2: 'answers' seems to hold a list" in evaluate("answerer", rows, ".csv", status=2)


def test_an_answer_in_brackets_is_text(evaluate):
    rows = [{"question": "who?", "context": "dog", "answers": answer} for answer in ("[dog]", "(dog)")]
    assert evaluate("answerer", rows, ".csv")["exact_match"] == 100


def test_a_column_is_not_compared_with_itself(evaluate):
    rows = [{"text_pair": text, "score": score} for score, text in enumerate(["a cat", "a dog", "lyon"])]
    for flags in ([], ["--column", "text_pair"], ["--column", "text_pair", "--column", "text_pair=text_pair"]):
        assert "'text" in evaluate("embedder", rows, ".csv", *flags, status=2)

"""Pickles that commit cd7375b wrote, which every later version must open. Never write them again.

Each is `pickle.dumps` of a public object, and what that object gave then is in recorded.json and casts.safetensors.
formats.pickle is a plain dict with a pickle for each name, so that one that fails to open does not hide the others.
"""

import copy
import io
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
from checks import assert_same_bits
from releases.fixtures import V1, as_json, assert_recorded_outputs, assert_recorded_predictions, read_json

import octavo

RECORDED = read_json("pickles/recorded.json")

# That commit keeps a standard float's `finfo` once the float has been used, and pickle cannot build one again.
# Such a pickle fails inside NumPy or ml_dtypes, in that commit too, before Octavo sees it.
holds_finfo = pytest.mark.xfail(strict=True, raises=TypeError, reason="the pickle holds a finfo")


def opened(name):
    return pickle.loads((V1 / f"pickles/{name}.pickle").read_bytes())


def pickled_again(value):
    return pickle.loads(pickle.dumps(value))


def cases(names, failing):
    return [pytest.param(name, marks=[holds_finfo] if failing(name) else []) for name in names]


@pytest.mark.parametrize(
    ("name", "check"), [("masked", assert_recorded_predictions), ("kernels", assert_recorded_outputs)]
)
def test_a_model_gives_its_bits(name, check, isa, monkeypatch, tmp_path):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    model = opened(f"model_{name}")
    model.save(tmp_path / "again.octavo")
    for same in (model, pickled_again(model), octavo.load(tmp_path / "again.octavo")):
        assert type(same) is octavo.Model and same.isa == isa
        check(same, name)


def test_a_model_keeps_the_threads_that_were_asked_for_and_no_others():
    asked, default = opened("model_masked"), opened("model_kernels")
    assert asked.threads == pickled_again(asked).threads == 3
    assert default.threads == octavo.load(V1 / "kernels.octavo").threads


@pytest.mark.parametrize("name", RECORDED["batches"])
def test_a_batch_predictor_keeps_its_columns_and_options(name, isa, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    monkeypatch.chdir(V1)
    recorded, predictor = RECORDED["batches"][name], opened(name)
    for same in (predictor, pickled_again(predictor)):
        assert isinstance(same, octavo.BatchPredictor)
        columns = same(recorded["batch"])
        assert list(as_json(columns).items()) == list(recorded["columns"].items())
        dtypes = {title: column.dtype.name for title, column in columns.items() if isinstance(column, np.ndarray)}
        assert dtypes == recorded["dtypes"]


@pytest.mark.parametrize("name", cases(RECORDED["recipes"], lambda name: name.endswith("after_use")))
def test_a_recipe_or_a_rule_is_whole(name):
    fields, value = RECORDED["recipes"][name], opened(name)
    expected = octavo.Rule(**fields) if name == "rule" else octavo.Recipe.from_dict(fields)
    for same in (value, pickled_again(value)):
        assert (same, hash(same), same.to_dict()) == (expected, hash(expected), fields)


def assert_recorded_format(format, name):
    recorded = RECORDED["formats"][name]
    expected = octavo.Format.parse(recorded["name"])
    assert isinstance(format, octavo.Format) and (format, hash(format)) == (expected, hash(expected))
    assert {"name": str(format), "bits_per_value": format.bits_per_value()} == recorded
    values = safetensors.numpy.load_file(V1 / "formats.safetensors")["inputs/x"]
    assert_same_bits(format.cast(values), safetensors.numpy.load_file(V1 / "pickles/casts.safetensors")[name])


@pytest.mark.parametrize("name", cases(RECORDED["formats"], lambda name: name.endswith("after use")))
def test_a_format_gives_its_bits(name):
    assert_recorded_format(pickle.loads(opened("formats")[name]), name)


@pytest.mark.parametrize("name", [name for name in RECORDED["formats"] if "after" not in name])
def test_a_format_can_be_pickled_again_after_use(name):
    format = pickle.loads(opened("formats")[name])
    format.cast(np.ones(4, np.float32))
    assert_recorded_format(pickled_again(format), name)


def test_a_report_is_whole(tmp_path):
    report = opened("report")
    for same in (report, pickled_again(report)):
        same.save(tmp_path / "report.html")  # reads the plots too
        same.save(tmp_path / "report.json")
        saved = json.loads((tmp_path / "report.json").read_text())
        assert {field: saved[field] for field in RECORDED["report"]} == RECORDED["report"]
        assert same.verdict in str(same)


def test_an_export_report_is_whole():
    report, recorded = opened("export_report"), RECORDED["export_report"]
    for same in (report, pickled_again(report)):
        assert as_json({field: getattr(same, field) for field in recorded}) == recorded
        assert same.changes[0].description in str(same)


class Recording(pickle.Unpickler):
    """Notes each class and function that a pickle names."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.named = set()

    def find_class(self, module, name):
        self.named.add(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.parametrize("name", ["model_masked", "recipe", "rule", "batch_prompted", "batch_tagger", "formats"])
def test_a_new_pickle_names_one_public_function_and_carries_a_version(name):
    value = pickle.loads(opened(name)["mxfp6_e3m2"]) if name == "formats" else opened(name)
    reader = Recording(pickle.dumps(value))
    assert type(reader.load()) is type(value) and reader.named == {"octavo.unpickle"}
    function, (kind, version, *values) = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    with pytest.raises(octavo.OctavoError, match=f"{kind} of version {version + 1}.*Upgrade"):
        function(kind, version + 1, *values)


class Counting(octavo.BatchPredictor):
    calls = 0


def test_a_users_subclass_keeps_its_class_and_attributes():
    predictor = Counting(V1 / "classifier.octavo")
    predictor.calls = 3
    again = copy.deepcopy(predictor)
    assert (type(again), again.calls) == (Counting, 3)
    assert as_json(again({"text": ["good"]})) == as_json(predictor({"text": ["good"]}))

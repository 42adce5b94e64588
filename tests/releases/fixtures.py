"""The files in v1 and v2, and checks of a model against what was recorded beside them."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from octavo.model import entry_of

V1, V2 = Path(__file__).parent / "v1", Path(__file__).parent / "v2"
GRAPHS = ("primitives", "kernels", "formats")


def read_json(name, folder=V1):
    return json.loads((folder / name).read_text(encoding="utf-8"))


PREDICTIONS = read_json("outputs.json") | read_json("more_outputs.json")


def path_of(name):
    """The file of one of CHECKS."""
    return (V1 if name in (*PREDICTIONS, *GRAPHS) else V2) / f"{name}.octavo"


def as_json(value):
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def assert_recorded_predictions(model, name):
    """Checks a model that has a task. Images are named relative to v1."""
    recorded = PREDICTIONS[name]
    assert (model.task, as_json(model.predict(recorded["items"]))) == (recorded["task"], recorded["results"])


def assert_recorded_outputs(model, name):
    """Checks a model that has no task. Each output is named after what it pins, so a failure lists what changed."""
    tensors = safetensors.numpy.load_file(path_of(name).with_suffix(".safetensors"))
    inputs, outputs = (
        {key.removeprefix(prefix): array for key, array in tensors.items() if key.startswith(prefix)}
        for prefix in ("inputs/", "outputs/")
    )
    found = model.run(inputs)
    assert (set(model.inputs), set(model.outputs), set(found)) == (set(inputs), set(outputs), set(outputs))
    assert [key for key in outputs if _bits(found[key]) != _bits(outputs[key])] == []


def assert_recorded_entries(model, _):
    recorded = read_json("outputs.json", V2)
    found = {name: entry_of(model, name).predictor.predict(recorded["items"], {}) for name in ("main", "short")}
    found["scatter"] = entry_of(model, "scatter").plan.run((np.float32(recorded["x"]),))
    assert as_json(found) == recorded["results"]


def assert_recorded_routes(model, name):
    recorded = read_json("search.json", V2)[name]
    found = {route: model.predict(recorded["items"], route=route) for route in ("query", "document")}
    assert as_json(found) == recorded["results"]


def assert_recorded_words(model, name):
    for call in read_json("generated.json", V2)[name]:
        assert model.generate(call["items"], **call["options"]) == call["results"]


def _bits(array):
    return array.dtype, array.shape, array.tobytes()


# Each released model, and its check.
CHECKS = {
    **dict.fromkeys(PREDICTIONS, assert_recorded_predictions),
    **dict.fromkeys([*GRAPHS, "casts"], assert_recorded_outputs),
    "entries": assert_recorded_entries,
    **dict.fromkeys(["splade", "colbert", "siglip"], assert_recorded_routes),
    **dict.fromkeys(["llama", "bart"], assert_recorded_words),
}

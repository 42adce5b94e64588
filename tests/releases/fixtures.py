"""The files in v1, and checks of a model against what was recorded beside them."""

import json
from pathlib import Path

import safetensors.numpy

V1 = Path(__file__).parent / "v1"
GRAPHS = ("primitives", "kernels", "formats")


def read_json(name):
    return json.loads((V1 / name).read_text(encoding="utf-8"))


PREDICTIONS = read_json("outputs.json") | read_json("more_outputs.json")


def as_json(value):
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def assert_recorded_predictions(model, name):
    """Checks a model that has a task. Images are named relative to v1."""
    recorded = PREDICTIONS[name]
    assert (model.task, as_json(model.predict(recorded["items"]))) == (recorded["task"], recorded["results"])


def assert_recorded_outputs(model, name):
    """Checks one of GRAPHS. Each output is named after what it pins, so a failure lists what changed."""
    tensors = safetensors.numpy.load_file(V1 / f"{name}.safetensors")
    inputs, outputs = (
        {key.removeprefix(prefix): array for key, array in tensors.items() if key.startswith(prefix)}
        for prefix in ("inputs/", "outputs/")
    )
    found = model.run(inputs)
    assert (set(model.inputs), set(model.outputs), set(found)) == (set(inputs), set(outputs), set(outputs))
    assert [key for key in outputs if _bits(found[key]) != _bits(outputs[key])] == []


def _bits(array):
    return array.dtype, array.shape, array.tobytes()

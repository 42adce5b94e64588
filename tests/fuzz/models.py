"""The models that the targets start from, and what a model that was accepted must then do."""

import contextlib
import copy
import json
from pathlib import Path

import safetensors.numpy

import octavo
from fuzz import oracle
from fuzz.generated import Generator, any_inputs, any_recipe
from octavo.compiler.pipeline import Source
from octavo.data.samples.sample_images import made_up_image
from octavo.interop.imported import Imported
from octavo.model import contents_of
from octavo.storage import model_file
from octavo.storage.document import serialize

V1, V2 = (Path(__file__).parents[1] / "releases" / version for version in ("v1", "v2"))


def compiled(chance, graph, recipe):
    source = Source.of(Imported("generated", graph, None))
    samples = source.samples([any_inputs(chance, graph, ragged=True) for _ in range(2)])
    return source.model(source.quantized(recipe, samples, 1).graph, recipe, 2)


def any_model(chance):
    while True:
        with contextlib.suppress(octavo.OctavoError):
            return compiled(chance, Generator(chance).graph(), any_recipe(chance))


def parts_of(model):
    """Copies of the document and the tensors that its file holds."""
    document, tensors = serialize(contents_of(model))
    return json.loads(json.dumps(document)), copy.deepcopy(tensors)


def load_parts(document, tensors, path):
    """Through a file whose checksum is right, so that damage gets past it."""
    envelope = {"version": 2, "checksum": model_file.checksum(document, tensors), "model": document}
    safetensors.numpy.save_file(tensors, path, {"octavo": json.dumps(envelope)})
    return octavo.load(path)


def use(chance, model):
    """Whatever was accepted must then work."""
    inputs = any_inputs(chance, model.graph.extract(model.graph.outputs))
    model.run(inputs)
    oracle.check_every_instruction_set(chance, model.graph, inputs)
    oracle.check_each_step(model.graph, inputs)
    if model.task:
        is_vision = model.task.startswith("image")
        assert len(model.predict([made_up_image(0, 30, 41)] * 2 if is_vision else ["the cat sat", "a dog? " * 50])) == 2
    return inputs

"""Damages the weight cache's files, between two loads of a model or under one that is running."""

import contextlib
import json
import os
from unittest import mock

import octavo
from fuzz import damage, oracle
from fuzz.generated import any_inputs
from fuzz.models import V1, V2, any_model
from octavo import _core
from octavo.runtime.cpu import usable_isas
from octavo.runtime.lowering import tuning, weight_store
from octavo.support import cache

RELEASED = (V1 / "kernels.octavo", V1 / "images.octavo", V1 / "classifier.octavo", V2 / "llama.octavo")
CHOICES = {name: getattr(_core.Tuning(), name) for name in dir(_core.Tuning) if not name.startswith("_")}


@contextlib.contextmanager
def own_cache(chance, folder):
    """An empty one, that treats a small model as a large one: its files are mapped, and it is tuned."""
    with (
        mock.patch.dict(os.environ, OCTAVO_CACHE=str(folder), OCTAVO_ISA=chance.choice(usable_isas())),
        mock.patch.object(cache, "_LEAST_MAPPED_BYTES", chance.choice((1, 1, 1, 1 << 20))),
        mock.patch.object(weight_store, "_LEAST_TUNED_VALUES", 0),
        mock.patch.object(tuning, "measure_choices", lambda isa, threads: CHOICES),
    ):
        yield


def damaged(chance, path, others):
    data, roll = path.read_bytes(), chance.random()
    if path.suffix == cache.TUNING and roll < 0.7:
        choices = dict(CHOICES)
        damage.damage_document(chance, choices)
        return json.dumps(choices).encode()
    if roll < 0.15:
        return chance.choice(others).read_bytes()
    if roll < 0.3:
        return chance.choice((data[: chance.randint(0, 12)], data[: len(data) // 2], bytes(len(data)), data + data))
    return damage.damaged_bytes(chance, data) if roll < 0.65 else damage.damaged_bytes(chance, data[::-1])[::-1]


def check_answers(model, inputs, expected):
    if "text" in expected:
        assert model.generate(["Once upon a time"], max_new_tokens=3, logprobs=True) == [expected]
    else:
        oracle.assert_same_results(model.run(inputs), expected)


def cache_files(chance, folder):
    """A model that is loaded afterwards has the right bits. One that was running has them, or refuses."""
    path = chance.choice(RELEASED)
    if chance.random() < 0.5:
        any_model(chance).save(path := folder / "model.octavo")
    with own_cache(chance, folder):
        with mock.patch.dict(os.environ, OCTAVO_CACHE_GB="0"):
            private = octavo.load(path, 2)
        inputs = any_inputs(chance, private.graph.extract(private.graph.outputs))
        generates = path.stem == "llama"
        expected = (
            private.generate(["Once upon a time"], max_new_tokens=3, logprobs=True)[0]
            if generates
            else private.run(inputs)
        )
        check_answers(octavo.load(path, 2), inputs, expected)
        files = sorted(file.path for file in cache.listing())
        for file in files:
            os.utime(file, (0, 0))  # or the damage might fall in the same tick of the clock as the writing
        running = octavo.load(path, 2)
        if chance.random() < 0.7:
            check_answers(running, inputs, expected)
        for file in chance.sample(files, chance.randint(1, len(files))):
            data = damaged(chance, file, files)
            file.chmod(0o644)
            if chance.random() < 0.4:
                file.unlink()  # so that it is replaced, and not overwritten in place
            file.write_bytes(data)
        try:
            check_answers(running, inputs, expected)
        finally:
            try:
                for _ in range(2):  # the second reads what the first wrote again
                    check_answers(octavo.load(path, 2), inputs, expected)
            except octavo.OctavoError as error:
                raise AssertionError("a damaged cache is not made again") from error

"""Runs Intel's engine on pickled requests from standard input. It is a script for the engine's own Python.

The engine aborts on most errors, and needs NumPy 1, so it cannot share Octavo's process or environment. Arrays
travel as (shape, bytes), since the two NumPys cannot read each other's pickles.
"""

import importlib
import importlib.metadata
import importlib.util
import os
import pickle
import sys
import time

import numpy as np

PACKAGE = "intel_extension_for_transformers"


def main(folder: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the engine prints

    def reply(value: object) -> None:
        pickle.dump(value, replies, 4)
        replies.flush()

    spec = importlib.util.find_spec(PACKAGE)
    if spec is None or not spec.submodule_search_locations:
        return reply(None)
    reply(importlib.metadata.version(PACKAGE))
    sys.path.append(spec.submodule_search_locations[0])  # the package around the engine needs much that it does not
    model = None
    while request := pickle.load(sys.stdin.buffer):
        model = model or importlib.import_module("neural_engine_py").Model(f"{folder}/conf.yaml", f"{folder}/model.bin")
        inputs, least_seconds = request
        arrays = [np.frombuffer(data, np.int32).reshape(shape).copy() for shape, data in inputs]
        seconds: list[float] = []
        while not seconds or sum(seconds[1:]) < least_seconds:  # the first call on a new shape sets the engine up
            began = time.perf_counter()
            outputs = model.forward(arrays)
            seconds.append(time.perf_counter() - began)
        reply((seconds[1:], [(output.shape, output.tobytes()) for output in outputs]))


if __name__ == "__main__":
    main(sys.argv[1])

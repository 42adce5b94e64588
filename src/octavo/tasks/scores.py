"""Softmax, its logarithm and sigmoid on the native kernels. NumPy's exp differs between CPUs, and scores must not."""

from __future__ import annotations

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Input, Limits, Type
from octavo.runtime import Engine


class Scores:
    def __init__(self, isa: str) -> None:
        builder = Builder()
        builder.limits = {"rows": Limits(0), "classes": Limits(0)}
        logits = builder.input("logits", Input(Type("float32", (sizes.symbol("rows"), sizes.symbol("classes")))))
        outputs = {"softmax": builder.emit("softmax", logits), "sigmoid": builder.apply("sigmoid", logits)}
        highest = builder.reduce("max", logits, 1)
        total = builder.reduce("sum", builder.apply("exp", builder.apply("sub", logits, highest)), 1)
        outputs["log_sum_exp"] = builder.apply("add", highest, builder.apply("log", total))
        engine = Engine(builder.graph(outputs), threads=1, isa=isa)
        self._plans = {name: engine.plan({name: value}) for name, value in outputs.items()}

    def __call__(self, activation: str, logits: Array) -> Array:
        """Along the last axis."""
        if activation == "none":
            return logits
        rows = logits.reshape(-1, logits.shape[-1])
        return self._plans[activation].run({"logits": rows})[activation].reshape(logits.shape)

    def log_probabilities(self, logits: Array, classes: Array, threads: int) -> Array:
        """Of one class in each row."""
        totals = self._plans["log_sum_exp"].run({"logits": logits}, threads)["log_sum_exp"]
        return logits[np.arange(len(logits)), classes] - totals[:, 0]

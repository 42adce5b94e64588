"""Score functions on the native kernels. NumPy's exp and products differ between CPUs, and scores must not."""

from __future__ import annotations

import numpy as np

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Input, Limits, Type
from octavo.runtime import Engine


class Scores:
    def __init__(self, isa: str) -> None:
        builder = Builder()
        builder.limits = {"rows": Limits(0), "classes": Limits(0), "columns": Limits(0)}
        logits = builder.input("logits", Input(Type("float32", (sizes.symbol("rows"), sizes.symbol("classes")))))
        outputs = {"softmax": builder.emit("softmax", logits), "sigmoid": builder.apply("sigmoid", logits)}
        highest = builder.reduce("max", logits, 1)
        total = builder.reduce("sum", builder.apply("exp", builder.apply("sub", logits, highest)), 1)
        outputs["log_sum_exp"] = builder.apply("add", highest, builder.apply("log", total))
        matrix = builder.input("matrix", Input(Type("float32", (sizes.symbol("classes"), sizes.symbol("columns")))))
        outputs["product"] = builder.emit("matmul", logits, matrix)
        self._engine = Engine(builder.graph(outputs), threads=1, isa=isa)

    def __call__(self, activation: str, logits: Array) -> Array:
        """Applies a score function, such as softmax, along the last axis."""
        if activation == "none":
            return logits
        rows = logits.reshape(-1, logits.shape[-1])
        return self._run(activation, rows).reshape(logits.shape)

    def log_probabilities(self, logits: Array, classes: Array, threads: int) -> Array:
        """The log-softmax of one class in each row."""
        return logits[np.arange(len(logits)), classes] - self._run("log_sum_exp", logits, threads)[:, 0]

    def product(self, rows: Array, matrix: Array) -> Array:
        return self._run("product", rows, matrix=matrix)

    def _run(self, name: str, logits: Array, threads: int | None = None, **others: Array) -> Array:
        inputs = {"logits": logits, **others}
        return self._engine.plan({name: self._engine.graph.outputs[name]}, list(inputs)).run(inputs, threads)[name]

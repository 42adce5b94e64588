"""Softmax and sigmoid on the native kernels. NumPy's exp differs between CPUs, and scores must not."""

from __future__ import annotations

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
        engine = Engine(builder.graph(outputs), threads=1, isa=isa)
        self._plans = {name: engine.plan({name: value}) for name, value in outputs.items()}

    def __call__(self, activation: str, logits: Array) -> Array:
        """Along the last axis."""
        if activation == "none":
            return logits
        rows = logits.reshape(-1, logits.shape[-1])
        return self._plans[activation].run({"logits": rows})[activation].reshape(logits.shape)

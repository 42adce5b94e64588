"""Random graphs of every primitive, with random recipes and inputs."""

import contextlib

import numpy as np
from graphs import attention, noise

import octavo
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Input, Limits, Type
from octavo.graph.ops.elementwise import FUNCTIONS
from octavo.graph.ops.recurrent import GATES
from octavo.runtime.signature import made_up_inputs

BATCH, TOKENS = sizes.symbol("batch"), sizes.symbol("tokens")
WIDTHS = (1, 2, 3, 8, 15, 16, 17, 32, 33, 64, 70)
FORMATS = (
    "int8:channel",
    "int4:group32",
    "uint8:token",
    "int8:token",
    "uint8:tensor",
    "uint8:tensor:static",
    "float16",
    "float8_e4m3:token",
    "mxfp4",
    "BFP16_64",
    "int6:channel",
)


class Generator:
    def __init__(self, chance):
        self.chance, self.b = chance, Builder()
        self.b.limits = {"batch": Limits(), "tokens": Limits(most=80)}
        self.mask, width = None, chance.choice(WIDTHS)
        if chance.random() < 0.5:
            ids = self.b.input("input_ids", Input(Type("int64", (BATCH, TOKENS))))
            mask = self.b.input("attention_mask", Input(Type("int64", (BATCH, TOKENS)), 1, True))
            self.mask = self.b.convert(mask, "bool")
            self.values = [self.b.emit("embedding", ids, self.weights(20, width), None)]
        else:
            others = [chance.randint(1, 7) for _ in range(chance.choice((0, 0, 1, 1, 2)))]
            self.values = [self.b.input("x", Input(Type("float32", (BATCH, TOKENS, *others, width))))]

    def weights(self, *shape, scale=1.0):
        values = noise(self.chance.random(), *shape) * np.float32(scale)
        if len(shape) == 2 and self.chance.random() < 0.2:  # for the sparse product
            values = values * np.repeat(noise(self.chance.random(), *shape) > 0.9, 4, axis=0)[: shape[0]]
        return self.b.constant(values)

    def width(self, x):
        width = self.b.shape(x)[-1]
        if not isinstance(width, int) or not 0 < width < 300:
            raise octavo.OctavoError("no features")
        return width

    def axis(self, x):
        return self.chance.randrange(len(self.b.shape(x)))

    def like(self, x):
        return self.chance.choice([value for value in self.values if self.b.shape(value) == self.b.shape(x)] or [x])

    def linear(self, x, columns=None):
        depth, columns = self.width(x), columns or self.chance.choice((*WIDTHS, *[self.width(x)] * 5))
        bias = self.weights(columns) if self.chance.random() < 0.7 else None
        return self.b.emit("linear", x, self.weights(columns, depth, scale=depth**-0.5), bias)

    def norm(self, x):
        gain, shift = self.weights(self.width(x)), self.weights(self.width(x))
        return self.b.emit("norm", x, gain, shift, epsilon=1e-3, centre=self.chance.random() < 0.7)

    def activation(self, x):
        return self.b.apply(self.chance.choice([name for name, own in FUNCTIONS.items() if own.arity == 1]), x)

    def arithmetic(self, x):
        other = self.chance.choice([self.like(x), self.like(x), self.weights(self.width(x)), 0.0, 1.0, 6.0])
        function = self.chance.choice(["add", "add", "add", "sub", "mul", "div", "pow", "minimum", "maximum"])
        return self.b.apply(function, x, other)

    def choose(self, x):
        whole = self.b.convert(x, "int64")
        odd = self.b.apply("less", self.b.apply("floor_div", whole, self.chance.choice((-2, 1, 3))), whole)
        return self.b.apply("where", self.chance.choice([odd, self.b.apply("not", odd)]), x, self.like(x))

    def attention(self, x):
        key_heads, depth, some = self.chance.randint(1, 2), self.chance.choice((1, 5, 16, 20)), self.chance.random
        heads = key_heads * self.chance.randint(1, 2)
        operands = [self.linear(x, count * depth) for count in (heads, key_heads, key_heads)]
        mask = self.mask if self.b.shape(x)[:2] == (BATCH, TOKENS) else None
        distances = self.weights(heads, 161) if some() < 0.3 else None
        window = self.chance.choice((None, None, 0, 5))
        options = {"key_heads": key_heads, "causal": some() < 0.3, "window": window}
        options |= {"soft_cap": self.chance.choice((0.0, 0.0, 2.0)), "masks_queries": bool(mask) and some() < 0.2}
        if heads == key_heads and some() < 0.4:
            tables = (self.b.constants[self.weights(7, heads * depth)] for _ in range(2))
            options["positions"] = (*tables, np.arange(2 * 161).reshape(2, -1) // 3 % 7)
        return attention(self.b, *operands, heads, mask, None, distances, **options)

    def window(self, x):
        kernel, stride, dilation = (
            [self.chance.choice(own) for _ in self.b.shape(x)[2:]] for own in ((1, 1, 2, 3), (1, 1, 2), (1, 1, 2))
        )
        reach = [gap * (size - 1) for size, gap in zip(kernel, dilation, strict=True)]
        before = [self.chance.randint(0, own) for own in reach]
        after = [own - first for own, first in zip(reach, before, strict=True)]
        settings = {"kernel": kernel, "stride": stride, "dilation": dilation, "before": before, "after": after}
        return {name: tuple(own) for name, own in settings.items()}

    def conv(self, x):
        window, channels = self.window(x), self.width(x)
        groups = self.chance.choice([count for count in (1, 1, 2, channels) if channels % count == 0])
        outputs, depth = self.chance.choice((channels, groups * 3)), int(np.prod(window["kernel"])) * channels // groups
        return self.b.emit(
            "conv", x, self.weights(outputs, depth, scale=depth**-0.5), self.weights(outputs), groups=groups, **window
        )

    def pool(self, x):
        return self.b.emit("pool", x, reduction=self.chance.choice(("sum", "max")), **self.window(x))

    def recurrent(self, x):
        cell, width = self.chance.choice(list(GATES)), self.chance.choice(WIDTHS[:7])
        columns, state = GATES[cell] * width, width * (1 + (cell == "lstm"))
        start = self.b.broadcast(self.weights(state), (self.b.shape(x)[0], state))
        operands = (
            self.linear(x, columns),
            self.weights(columns, width, scale=0.5 * width**-0.5),
            self.weights(columns),
            start,
        )
        return self.b.emit("recurrent", *operands, cell=cell, reverse=self.chance.random() < 0.5)

    def matmul(self, x):
        return self.b.emit("matmul", x, self.b.swap_axes(self.like(x), -1, -2))

    def along(self, x):
        kind = self.chance.choice(("sum", "max", "min", "cumsum", "softmax", "argsort"))
        if kind == "argsort":
            return self.b.convert(self.b.emit(kind, x, descending=self.chance.random() < 0.5), "float32")
        if kind in ("cumsum", "softmax"):
            return self.b.emit(kind, x, **({"axis": self.axis(x)} if kind == "cumsum" else {}))
        return self.b.reduce(kind, x, self.axis(x))

    def transpose(self, x):
        return self.b.swap_axes(x, self.axis(x), self.axis(x))

    def reshape(self, x):
        shape, axis = self.b.shape(x), self.axis(x)
        joined = (*shape[:axis], sizes.product(shape[axis : axis + 2]), *shape[axis + 2 :])
        return self.b.reshape(x, self.chance.choice([joined, (*shape[:axis], 1, *shape[axis:])]))

    def slice(self, x):
        axis = self.axis(x)
        size = self.b.shape(x)[axis]
        start, length, step = self.chance.choice(
            [(0, 1, 1), (size - 1, 1, 1), (1, size - 1, 1), (0, sizes.apply("floordiv", size + 1, 2), 2)]
        )
        return self.b.slice(x, axis, start, length, step)

    def concat(self, x):
        return self.b.emit("concat", x, self.like(x), axis=self.axis(x))

    def gather(self, x):
        axis = self.axis(x)
        backwards = self.b.range(self.b.shape(x)[axis], -1, -1)
        return self.b.emit("gather", x, self.chance.choice([backwards, self.b.constant(np.array([0, -1]))]), axis=axis)

    def scatter(self, x):
        axis = self.axis(x)
        halved = self.b.apply("floor_div", self.b.range(self.b.shape(x)[axis]), 2)
        places = self.b.reshape(halved, (*self.b.shape(halved), *[1] * (len(self.b.shape(x)) - axis - 1)))
        reduction = self.chance.choice(("replace", "sum", "prod", "max", "min"))
        index = self.b.broadcast(places, self.b.shape(x))
        return self.b.emit("scatter", x, index, self.like(x), axis=axis, reduction=reduction)

    def graph(self):
        moves = [self.linear, self.activation, self.arithmetic, self.norm, self.attention, self.conv] * 3
        moves += [self.choose, self.pool, self.recurrent, self.matmul, self.along, self.along]
        moves += [self.transpose, self.reshape, self.slice, self.slice, self.concat, self.gather, self.scatter]
        for _ in range(self.chance.randint(2, 14)):
            x = self.values[-1] if self.chance.random() < 0.85 else self.chance.choice(self.values)
            with contextlib.suppress(octavo.OctavoError, IndexError):  # a move that does not suit the shape
                made = self.chance.choice(moves)(x)
                largest = sizes.evaluate(sizes.product(self.b.shape(made)), {"batch": 4, "tokens": 70})
                self.values += [made] * (largest < 1 << 20)
        return self.b.graph({"last": self.values[-1], "other": self.chance.choice(self.values)})


def any_recipe(chance):
    rules = []
    while chance.random() < 0.3:
        family, slot = chance.choice(
            [
                ("linear", "input"),
                ("linear", "weight"),
                ("linear", "output"),
                ("conv", "input"),
                ("conv", "weight"),
                ("norm", "output"),
                ("activation", "input"),
            ]
        )
        rules.append(octavo.Rule(family=family, **{slot: chance.choice(FORMATS)}))
    return octavo.Recipe(chance.choice(("float", "int8", "int8", "int8-static", "int4", "int8-float16")), rules)


def any_inputs(chance, graph, ragged=False):
    lengths = {"batch": chance.randint(1, 4), "tokens": chance.choice((1, 2, 7, 16, 17, 33, 70))}
    symbols = {name: own.nearest(lengths.get(name, 5)) for name, own in graph.limits.items()}
    inputs = made_up_inputs(graph, symbols)
    for name, mask in inputs.items():
        if ragged and graph.inputs[name].is_mask and mask.ndim == 2:
            for row in mask[:8]:
                row[chance.randint(0, len(row)) :] = 0
    return inputs

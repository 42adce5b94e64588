"""Small graphs built by hand. Their numbers come from integer arithmetic alone, so they are the same everywhere."""

import hashlib
import math
from dataclasses import replace

import numpy as np

import octavo
from octavo.formats import INT8_CHANNEL, UINT8_TOKEN, Codes
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.interpreter import interpret
from octavo.graph.ir import Cast, Input, Limits, Type
from octavo.graph.ops.attention import INT8_CASTS
from octavo.model import contents_of
from octavo.quantization.quantize import quantize
from octavo.quantization.stages import Sample
from octavo.runtime import Engine


def noise(seed, *shape):
    """Roughly standard normal."""
    count = math.prod(shape)
    octets = np.frombuffer(hashlib.shake_128(str(seed).encode()).digest(4 * count), np.uint8)
    return ((octets.reshape(count, 4).sum(axis=1, dtype=np.int64) - 510) / 128).astype(np.float32).reshape(shape)


def codes(seed, *shape):
    return np.clip(noise(seed, *shape) * 32, -127, 127).astype(np.int8)


def with_inputs(**arrays):
    builder = Builder()
    for name, array in arrays.items():
        builder.input(name, Input(Type(array.dtype.name, array.shape)))
    return builder


def native(builder, value, inputs, isa, threads=2):
    return Engine(builder.graph({"y": value}), threads, isa).plan().run(inputs)["y"]


def meaning(builder, value, inputs):
    return interpret(builder.graph({"y": value}), inputs)["y"]


def requantized(exact, recipe, calibration):
    """What compiling with a recipe gives, from a model that was compiled in float, without capturing it again."""
    samples = [Sample(f"sample {index}", inputs) for index, inputs in enumerate(calibration)]
    done = quantize(exact.graph, recipe, samples, lambda part: Engine(part).plan().run)
    contents = replace(contents_of(exact), recipe=recipe.to_dict())
    return octavo.Model(contents.with_main(replace(contents.main, graph=done.graph, clipped=done.clipped)))


def int8_weight(builder, weight, scale):
    name = builder.quantized_constant(Codes.pack(weight.view(np.uint8), 8), "codes")
    return name, Cast(INT8_CHANNEL, builder.constant(scale[:, None]))


def int4_weight(builder, weight, scales, group=32):
    name = builder.quantized_constant(Codes.pack((weight & 15).astype(np.uint8), 4), "codes")
    return name, Cast(octavo.Format.parse(f"int4:group{group}"), builder.constant(scales))


def static_cast(builder, scale, zero_point):
    """Signed, if it has no zero point."""
    numbers = (builder.constant(np.float32([number])) for number in (scale, zero_point) if number is not None)
    return Cast(octavo.Format.parse("int8:static" if zero_point is None else "uint8:static"), *numbers)


def int8_linear(builder, x, weight, scale, bias=None, cast=None, **smoothing):
    name, weight_cast = (int8_weight if scale.ndim == 1 else int4_weight)(builder, weight, scale)
    cast = replace(cast or Cast(UINT8_TOKEN), **{field: builder.constant(array) for field, array in smoothing.items()})
    bias = None if bias is None else builder.constant(bias)
    return builder.emit("linear", x, name, bias, casts={"input": cast, "weight": weight_cast})


def attention(
    builder, query, key, value, heads, mask=None, bias=None, distances=None, int8=False, positions=(), **attrs
):
    """`positions` are arrays: the position keys, the position queries and their rows."""
    attrs = {"key_heads": heads, "scale": 0.25, "causal": False, "window": None, "query_start": 0, **attrs}
    attrs.setdefault("casts", INT8_CASTS if int8 else None)
    tables = [None if array is None else builder.constant(array) for array in positions]
    return builder.emit("attention", query, key, value, mask, bias, distances, *tables, heads=heads, **attrs)


def encoder(recipe, width=84, heads=3, hidden=150):
    """Two layers that use every kernel, at sizes that fill no vector or tile evenly."""
    b, int8 = Builder(), recipe != "float"
    b.limits = {"batch": Limits(), "tokens": Limits(most=160)}
    shape = (sizes.symbol("batch"), sizes.symbol("tokens"))
    ids = b.input("input_ids", Input(Type("int64", shape)))
    mask = b.convert(b.input("attention_mask", Input(Type("int64", shape), 1, True)), "bool")

    def linear(x, columns, seed):
        depth = b.shape(x)[-1]
        weight, scale = codes(seed, columns, depth), (4 + np.abs(noise(seed + "s", columns))) / np.float32(2048)
        if not int8:
            return b.emit("linear", x, b.constant(weight * scale[:, None]), b.constant(noise(seed + "b", columns)))
        smoothing = (
            {"offset": noise("o", depth) / 8, "multiplier": 1 + np.abs(noise("m", depth)) / 4}
            if depth == hidden
            else {}
        )
        if recipe == "int4":
            weight, scale = weight // 16, (40 + np.abs(noise(seed, columns, -(-depth // 32)))) / np.float32(1000)
        cast = static_cast(b, 0.04, 30 if depth == hidden else 120) if recipe == "int8-static" else None
        return int8_linear(b, x, weight, scale, noise(seed + "b", columns), cast, **smoothing)

    def norm(x, seed, centre=True):
        return b.emit(
            "norm",
            x,
            b.constant(1 + noise(seed, width) / 8),
            b.constant(noise(seed + "b", width) / 8),
            epsilon=1e-5,
            centre=centre,
        )

    table, cast = int8_weight(b, codes("table", 90, width), np.full(90, 1 / 32, np.float32))
    x = norm(b.emit("embedding", ids, table, None, casts={"weight": cast}), "first")
    for layer, activation in (("a", "gelu"), ("b", "silu")):
        distances = b.constant(noise("distance", heads, 319)) if layer == "b" else None
        mixed = attention(
            b, *(linear(x, width, layer + part) for part in "qkv"), heads, mask, distances=distances, int8=int8
        )
        x = norm(b.apply("add", linear(mixed, width, layer + "o"), x), layer + "n")
        inner = b.apply(activation, linear(x, hidden, layer + "up"))
        x = norm(b.apply("add", linear(inner, width, layer + "down"), x), layer + "m", centre=layer == "a")
    first = linear(b.reshape(b.slice(x, 1, 0, 1), (shape[0], width)), 21, "head")
    functions = [b.apply(name, first) for name in ("tanh", "sigmoid", "erf", "exp", "gelu_tanh", "relu")]
    return b.graph({"tokens": x, "head": b.emit("concat", b.emit("softmax", first), *functions, axis=1)})


def encoder_hash(recipe, isa, threads=2):
    plan, digest = Engine(encoder(recipe), threads, isa).plan(), hashlib.sha256()
    for lengths in ([1], [7], [33, 2, 16, 17], [150, 65]):
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        ids = np.abs(codes("ids", *mask.shape).astype(np.int64)) % 90
        for output in plan.run({"input_ids": ids, "attention_mask": mask}).values():
            assert np.isfinite(output).all()
            digest.update(output.tobytes())
    return digest.hexdigest()[:32]

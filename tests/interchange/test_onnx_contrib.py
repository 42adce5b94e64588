"""ONNX Runtime's own operators, one at a time, against that runtime."""

import ml_dtypes
import numpy as np
import pytest
from checks import padded_tokens
from graphs import noise
from onnx_text import assert_agrees, graph_of, model_of

import octavo
from octavo.runtime import Engine

MASK = padded_tokens([7, 3])["attention_mask"]
REAL = MASK == 1
X = {"x": noise("x", 2, 7, 32)}
TOKENS = {name: ["batch", "tokens", 32] for name in "xqkv"} | {"attention_mask": ["batch", "tokens"]}
COUNTED = "total = ReduceSum<keepdims = 0>(attention_mask, one) lengths = Cast<to = 6>(total) "
ANGLES = {name: function(noise("angles", 16, 8)) for name, function in (("cos", np.cos), ("sin", np.sin))}


def codes(*shape, end=256, dtype=np.uint8):
    return np.random.default_rng(sum(shape)).integers(0, end, shape).astype(dtype)


def steps_of(graph):
    return [step.kind for step in Engine(graph, 1).plan().lowered.steps]


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = com.microsoft.BiasGelu(x, b)", "y"),
        ("y = com.microsoft.FastGelu(x, b) z = com.microsoft.FastGelu(x)", "y z"),
        ("y = com.microsoft.QuickGelu(x) z = com.microsoft.QuickGelu<alpha = 1.0>(x)", "y z"),
        ("s = Neg(x) y, m, d, z = com.microsoft.SkipLayerNormalization(x, s, g, b, b)", "y z"),
        ("y, m, d, z = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, x, g, b)", "y z"),
        ("y = SimplifiedLayerNormalization<stash_type = 1>(x, g) z = LayerNormalization(x, g, b)", "y z"),
        ("y = com.microsoft.FusedMatMul<alpha = 0.3, transB = 1>(x, x)", "y"),
        ("y = com.microsoft.FusedMatMul<transBatchA = 1, transA = 1, transBatchB = 1>(x, x)", "y"),
        ('y = com.microsoft.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.2>(w, w, b)', "y"),
        ('y = com.microsoft.FusedConv<activation = "Clip", activation_params = [0.0, 0.5]>(x, f)', "y"),
    ],
)
def test_fused_norms_activations_and_products(body, outputs):
    constants = {"b": noise("b", 32), "g": noise("g", 32), "w": noise("w", 32, 32), "f": noise("f", 4, 7, 3)}
    assert_agrees(body, X, constants, opset=14, outputs=outputs)


@pytest.mark.parametrize("attributes", ["", ", unidirectional = 1", ", qkv_hidden_sizes = [24, 24, 48], scale = 0.1"])
@pytest.mark.parametrize("mask", ["lengths", "narrow"])
def test_attention_becomes_ours_and_skips_padding(mask, attributes):
    body = f"{COUNTED} narrow = Cast<to = 6>(attention_mask) "
    body += f"y = com.microsoft.Attention<num_heads = 2{attributes}>(x, w, b, {mask})"
    constants = {"w": noise("w", 32, 96) / 4, "b": noise("b", 96), "one": [1]}
    graph = assert_agrees(body, X | {"attention_mask": MASK}, constants, where=REAL, axes=TOKENS)
    assert [node.bias for node in graph.nodes_of("attention")] == [None]
    assert Engine(graph, 1).plan().lowered.packing.skips_padding


@pytest.mark.parametrize(
    "mask", [np.array([6, 7, 2, 1]), np.array([5, 3]), np.tril(np.ones((2, 7, 7)), 2)], ids=np.shape
)
def test_attention_reads_each_form_of_mask(mask):
    constants = {"w": noise("w", 32, 96) / 4, "b": noise("b", 96), "a": noise("a", 1, 2, 7, 7)}
    body = "y = com.microsoft.Attention<num_heads = 2>(x, w, b, m, , a)"
    assert_agrees(body, X | {"m": mask.astype(np.int32)}, constants, where=(slice(None), slice(2, 3)))


@pytest.mark.parametrize("is_causal", [0, 1])
def test_multi_head_attention_with_a_cache(is_causal):
    inputs = {name: noise(name, 2, 7, 32) for name in "qkv"} | {name: noise(name, 2, 2, 3, 16) for name in ("pk", "pv")}
    inputs["m"] = padded_tokens([10, 8])["attention_mask"].astype(np.int32)
    body = f"y, a, b = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = {is_causal}>"
    assert_agrees(body + "(q, k, v, bias, m, , pk, pv)", inputs, {"bias": noise("b", 96)}, outputs="y a b")


@pytest.mark.parametrize(
    ("attributes", "operands", "others"),
    [
        ("", "q, k, v", ""),
        (", local_window_size = 2", "q, k, v", ""),
        (", do_rotary = 1", "packed, , ", ", cos, sin"),
        (", do_rotary = 1, rotary_interleaved = 1, scale = 0.1", "q, k, v", ", cos, sin"),
        (", do_rotary = 1", "q, k, v", ", cos, sin, positions"),
    ],
)
def test_group_query_attention_on_a_prompt(attributes, operands, others):
    inputs = {"q": noise("q", 2, 7, 32), "k": noise("k", 2, 7, 16), "v": noise("v", 2, 7, 16), "attention_mask": MASK}
    body = (
        "total = ReduceSum<keepdims = 0>(attention_mask, one) less = Sub(total, one) last = Cast<to = 6>(less) "
        "shape = Shape<start = 1>(attention_mask) length = Cast<to = 6>(shape) packed = Concat<axis = 2>(q, k, v) "
        f"y, a, b = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1{attributes}>"
        f"({operands}, , , last, length{others})"
    )
    constants = ANGLES | {"one": [1], "positions": codes(2, 7, end=8, dtype=np.int64)}
    graph = assert_agrees(body, inputs, constants, where=REAL)
    ((mask, bias),) = [(node.optional("key_mask"), node.bias) for node in graph.nodes_of("attention")]
    assert graph.producers[mask].inputs == ("attention_mask",) and bias is None


@pytest.mark.parametrize("positions", [np.array([3]), codes(2, 7, end=16, dtype=np.int64)], ids=np.shape)
@pytest.mark.parametrize(
    "attributes", ["interleaved = 0", "interleaved = 1", "num_heads = 1, rotary_embedding_dim = 16"]
)
def test_rotary_embedding(attributes, positions):
    assert_agrees(f"y = com.microsoft.RotaryEmbedding<{attributes}>(x, p, cos, sin)", X | {"p": positions}, ANGLES)


@pytest.mark.parametrize(
    ("bits", "depth", "block", "zero_point", "level", "step"),
    [
        (4, 64, 32, None, 0, "int4 linear"),
        (4, 72, 64, None, 4, "int4 linear"),
        (2, 64, 32, None, 0, "int4 linear"),
        (8, 32, 32, None, 4, "int8 linear"),
        (4, 64, 32, None, 1, "float linear"),
        (4, 48, 16, "packed", 0, "float linear"),
        (4, 64, 32, "float", 0, "float linear"),
        (8, 64, 32, "packed", 0, "int8 from floats linear"),
        (4, 64, 32, "packed", 4, "int4 from floats linear"),
        (4, 64, 32, "packed", 1, "float linear"),
    ],
)
def test_n_bit_products_keep_their_codes(bits, depth, block, zero_point, level, step):
    blocks = -(-depth // block)
    constants = {"w": codes(20, blocks, block * bits // 8), "s": noise("s", 20 * blocks), "b": noise("b", 20)}
    constants["z"] = noise("z", 20, blocks) + 8 if zero_point == "float" else codes(20, -(-blocks * bits // 8))
    settings = f"K = {depth}, N = 20, bits = {bits}, block_size = {block}, accuracy_level = {level}"
    body = f"y = com.microsoft.MatMulNBits<{settings}>(x, w, s, {'z' if zero_point else ''}, , b)"
    share = 1e-5 if step == "float linear" else 0.01
    graph = assert_agrees(body, {"x": noise("x", 2, 7, depth)}, constants, share)
    assert bool(graph.codes) == (zero_point != "float")
    assert any(kind.startswith(step) for kind in steps_of(graph))


@pytest.mark.parametrize("kind", [0, 1])
def test_bitsandbytes_products(kind):
    body = f"y = com.microsoft.MatMulBnb4<K = 32, N = 21, block_size = 64, quant_type = {kind}>(x, w, s)"
    assert_agrees(body, X, {"w": codes(336), "s": np.abs(noise("s", 11))})


@pytest.mark.parametrize(
    ("table", "zero_point", "bits"),
    [
        (codes(9, 64, end=8, dtype=ml_dtypes.int4), None, 4),
        (codes(9, 64, end=16, dtype=ml_dtypes.uint4), codes(9, 2, end=16, dtype=ml_dtypes.uint4), 4),
        (codes(9, 32), None, 4),
        (codes(9, 32), codes(9, 1), 4),
        (codes(9, 64), codes(9, 2), 8),
    ],
)
def test_block_quantized_lookups(table, zero_point, bits):
    constants = {"t": table, "s": noise("s", 9, 2)} | ({} if zero_point is None else {"z": zero_point})
    body = (
        f"y = com.microsoft.GatherBlockQuantized<block_size = 32, bits = {bits}>(t, i, s{', z' * ('z' in constants)})"
    )
    assert assert_agrees(body, {"i": codes(2, 5, end=9, dtype=np.int64)}, constants).codes


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b)",
        "q, qs, qz = DynamicQuantizeLinear(x) y = com.microsoft.MatMulIntegerToFloat(q, w, qs, s, qz, z, b)",
        "q, qs, qz = DynamicQuantizeLinear(x) y = com.microsoft.QAttention<num_heads = 2>(q, w, b, qs, s, , qz, z)",
    ],
)
def test_dynamically_quantized_products_run_on_integers(body):
    weight = codes(32, 96, end=100, dtype=np.int8) - 50  # small enough for a CPU whose sums saturate
    constants = {"w": weight, "s": np.abs(noise("s", 96)) / 200, "z": np.zeros(96, np.int8), "b": noise("b", 96)}
    assert any(kind.startswith("int8 linear") for kind in steps_of(assert_agrees(body, X, constants, 1e-3)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = com.microsoft.Attention<num_heads = 2, do_rotary = 1>(x, w)", "do_rotary=1"),
        (
            "y = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2, softcap = 5.0>(x, x, x, , , n, t)",
            "softcap",
        ),
        (
            "y = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(x, x, x, , , n, t, , , , , w)",
            "number 12",
        ),
        ("a, y = com.microsoft.SkipLayerNormalization(x, x, g)", "output number 2"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(body, message):
    constants = {"w": noise("w", 32, 96), "n": np.int32([6, 6]), "t": np.int32(7), "g": noise("g", 32)}
    with pytest.raises(octavo.OctavoError, match=message):
        graph_of(model_of(body, X, constants))

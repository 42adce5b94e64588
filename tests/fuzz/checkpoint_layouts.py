"""Writes and reads one quantized layer by the published layouts, with none of Octavo's code."""

import numpy as np
from graphs import noise

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def packed(codes, bits):
    """Along the last axis, in 32-bit words that fill from their lowest bit."""
    stream = ((codes[..., None] >> np.arange(bits)) & 1).reshape(len(codes), -1).astype(np.uint8)
    return np.packbits(np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))), axis=1, bitorder="little").view(np.int32)


def unpacked(words, bits, length):
    assert words.dtype == np.int32 and words.shape[1:] == (-(-length * bits // 32),)
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little")
    return stream[:, : length * bits].reshape(len(words), length, bits) @ (1 << np.arange(bits))


def any_settings(chance):
    """A `quantization_config`."""
    method, group = chance.choice(("gptq", "awq", "compressed-tensors")), chance.choice((32, 32, 64, 16, -1))
    if method == "awq":
        return {"quant_method": method, "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    bits = chance.choice((4, 4, 8, 2, 3))
    if method == "gptq":
        layout, shuffles = chance.choice(("gptq", "gptq_v2")), chance.random() < 0.4
        return {
            "quant_method": method,
            "bits": bits,
            "group_size": group,
            "checkpoint_format": layout,
            "desc_act": shuffles,
        }
    layout = "int-quantized" if chance.random() < 0.3 else "pack-quantized"
    weights = {"type": "int", "num_bits": 8 if bits == 8 else 4, "symmetric": chance.random() < 0.5}
    weights |= {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel", "group_size": None}
    inputs = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": chance.random() < 0.5}
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": chance.choice((None, inputs))}
    return {"quant_method": method, "format": layout, "config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}


def _sizes(settings, inputs):
    """The bits of a code, and the inputs in a group."""
    fields = next(iter(settings["config_groups"].values()))["weights"] if "config_groups" in settings else settings
    group = fields.get("group_size", -1) if fields.get("strategy", "group") == "group" else -1
    return fields["num_bits" if "config_groups" in settings else "bits"], inputs if group == -1 else group, fields


def any_parts(chance, settings, outputs, inputs):
    """A layer's tensors, with random codes."""
    (bits, group, fields), random = _sizes(settings, inputs), np.random.default_rng(chance.getrandbits(32))
    groups = -(-inputs // group)
    codes, zeros = (random.integers(1, 2**bits, (outputs, columns)) for columns in (inputs, groups))
    scales = ((1 + np.abs(noise(chance.random(), outputs, groups))) / 2**bits / inputs**0.5).astype(np.float16)
    if settings["quant_method"] == "awq":
        order = (np.arange(0, outputs, 8)[:, None] + AWQ_ORDER).ravel()
        return {"qweight": packed(codes[order].T, 4), "qzeros": packed(zeros[order].T, 4), "scales": scales.T}
    if settings["quant_method"] == "gptq":
        places = (random.permutation(inputs) if settings["desc_act"] else np.arange(inputs)) // group
        stored = packed(zeros.T - (settings["checkpoint_format"] == "gptq"), bits)
        return {"qweight": packed(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": np.int32(places)}
    if settings["format"] == "int-quantized":
        parts = {"weight": np.int8(codes - 2 ** (bits - 1)), "weight_zero_point": np.int8(zeros - 2 ** (bits - 1))}
    else:
        parts = {"weight_packed": packed(codes, bits), "weight_zero_point": packed(zeros.T, bits).T}
        parts["weight_shape"] = np.int64([outputs, inputs])
    if fields["symmetric"]:
        del parts["weight_zero_point"]
    return {**parts, "weight_scale": scales}


def meaning(settings, parts, outputs, inputs):
    """The float weights that a layer's tensors stand for. None if they, or the settings, are not as published."""
    try:
        with np.errstate(all="ignore"):
            return _meaning(settings, parts, outputs, inputs)
    except Exception:
        return None


def _meaning(settings, parts, outputs, inputs):
    bits, group, fields = _sizes(settings, inputs)
    if "g_idx" in parts:  # which says all that the size of a group does
        group = int(np.count_nonzero(parts["g_idx"] == 0))
    assert bits in range(2, 9) and group > 0
    places, groups = np.arange(inputs) // group, -(-inputs // group)
    if settings["quant_method"] == "awq":
        order = np.argsort((np.arange(0, outputs, 8)[:, None] + AWQ_ORDER).ravel())
        codes, zeros = (unpacked(parts[name], 4, outputs).T[order] for name in ("qweight", "qzeros"))
        scales = parts["scales"].T
    elif settings["quant_method"] == "gptq":
        codes, scales = unpacked(parts["qweight"].T, bits, inputs), parts["scales"].T
        is_first_layout = (settings.get("checkpoint_format") or "gptq") == "gptq"
        zeros = (unpacked(parts["qzeros"], bits, outputs).T + is_first_layout) % 2**bits
        assert "g_idx" in parts or not settings.get("desc_act")
        places = parts.get("g_idx", places)
        assert places.dtype.kind == "i" and places.shape == (inputs,) and places.min() >= 0
    else:
        scales, half, is_packed = parts["weight_scale"], 2 ** (bits - 1), "weight_packed" in parts
        codes = unpacked(parts["weight_packed"], bits, inputs) - half if is_packed else parts["weight"]
        zeros = np.zeros(scales.shape, np.int8)
        if "weight_zero_point" in parts or not fields.get("symmetric", True):
            zeros = parts["weight_zero_point"]
            zeros = unpacked(zeros.T, bits, outputs).T - half if is_packed else zeros
        if codes.dtype.kind == "f":  # it was saved before it was compressed
            codes = np.clip(np.rint(codes / scales[:, places]) + zeros[:, places], -half, half - 1)
        assert -half <= codes.min() and codes.max() < half
    assert scales.dtype.kind == "f" and codes.shape == (outputs, inputs)
    assert scales.shape == zeros.shape == (outputs, groups)
    return np.float32(codes.astype(np.int64) - zeros[:, places]) * np.float32(scales[:, places])

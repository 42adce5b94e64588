"""Damaged checkpoints of GPTQ, AWQ and compressed-tensors. What is accepted must mean what its layout says."""

import json
import warnings

import numpy as np
import safetensors.numpy
from checks import decibels, padded_tokens, run_torch
from graphs import noise, with_inputs

import octavo
from fuzz import damage, oracle
from fuzz.checkpoint_layouts import any_parts, any_settings, meaning
from fuzz.models import use
from octavo.compiler.passes import run_passes
from octavo.graph.casts import apply_cast


def write_damaged(chance, path, settings, shapes, others):
    """Writes layers of these shapes, and damages one of them or the settings.

    Gives the weights that each then stands for. Where that is nothing, only what it stood for before may be accepted.
    """
    layers = {name: any_parts(chance, settings, *shape) for name, shape in shapes.items()}
    before = {name: meaning(settings, parts, *shapes[name]) for name, parts in layers.items()}
    parts, roll = chance.choice(list(layers.values())), chance.random()
    part = chance.choice(sorted(parts))
    if roll < 0.35:
        damage.damage_document(chance, settings)
    elif roll < 0.45:
        del parts[part]
    elif roll < 0.6:
        array = parts[part]
        parts[part] = chance.choice((array.T, array[:-1], array[..., :-1], array[:1], np.concatenate([array, array])))
    elif roll < 0.9:
        parts[part] = damage.damaged_array(chance, np.ascontiguousarray(parts[part]))
    tensors = {f"{name}.{part}": array for name, parts in layers.items() for part, array in parts.items()}
    tensors = {name: np.ascontiguousarray(array) for name, array in (tensors | others).items()}
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    if roll > 0.95:
        path.write_bytes(path.read_bytes()[: chance.randrange(path.stat().st_size)])
    after = {name: meaning(settings, parts, *shapes[name]) for name, parts in layers.items()}
    return {name: before[name] if weights is None else weights for name, weights in after.items()}


def quantized_layers(chance, folder):
    """One layer, from its file to the kernels. No model is traced, so it takes milliseconds."""
    from octavo.interop.huggingface.quantized import QuantizedCheckpoint, is_read_here
    from octavo.interop.source_casts import with_source_casts

    settings, path = any_settings(chance), folder / "model.safetensors"
    shape = chance.choice((8, 32, 72)), chance.choice((32, 64, 96, 160))
    expected = write_damaged(chance, path, settings, {"layer": shape}, {})["layer"]
    if not is_read_here(config := {"quantization_config": settings}):
        raise octavo.OctavoError("it is left to transformers")
    (layer,) = QuantizedCheckpoint("damaged", config, [path]).layers.values()
    if layer.shape != shape:
        raise octavo.OctavoError("transformers would refuse its shape")
    np.testing.assert_array_equal(values := layer.values(), expected)

    inputs = {"x": noise(chance.random(), chance.choice((1, 5, 40)), shape[1])}
    builder = with_inputs(**inputs)
    floats = builder.graph({"y": builder.emit("linear", "x", builder.constant(values, layer.name), None)})
    graph = run_passes(with_source_casts(floats, [layer]))
    oracle.check_each_step(graph, inputs)
    oracle.check_every_instruction_set(chance, graph, inputs)
    (linear,) = graph.nodes_of("linear")
    if "weight" in linear.casts:
        kept = apply_cast(graph.stored[linear.weight], linear.casts["weight"], graph.stored)
        np.testing.assert_array_equal(kept, values if layer.order is None else values[:, layer.order])


def quantized_checkpoints(chance, folder):
    """A whole model, through `compile`, against PyTorch with the weights that it stands for."""
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}
    torch.manual_seed(0)
    truth = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes)).eval()
    others = {name: tensor.numpy() for name, tensor in truth.state_dict().items()}
    shapes = {name: others.pop(f"{name}.weight").shape for name, _ in truth.named_modules() if name.endswith("_proj")}
    settings = any_settings(chance)
    for name, weights in write_damaged(chance, folder / "model.safetensors", settings, shapes, others).items():
        truth.get_submodule(name).weight.data = torch.tensor(weights)
    config = {**truth.config.to_dict(), "architectures": [type(truth).__name__], "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    recipe = chance.choice(("source", "float"))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", octavo.SourceWarning)
        use(chance, model := octavo.compile(folder, recipe=recipe))
    if any("does not use" in str(warning.message) for warning in said):
        return  # as when the method has an unknown name, and transformers passes over the scales
    inputs = padded_tokens([9, 9])
    expected = run_torch(truth, inputs).logits.numpy()
    # Damage may ask for activations of a few bits, and then only the steps above can be checked.
    is_fine = all(node.casts["input"].format.grid.bits >= 8 for node in model.graph.nodes if "input" in node.casts)
    if is_fine and oracle.is_tame(*(weights.detach().numpy() for weights in truth.parameters())):
        assert decibels(model.run(inputs)["logits"], expected) > (60 if recipe == "float" else 15)

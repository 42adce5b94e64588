"""Each target takes a source of chance and an empty folder. It may return, or raise OctavoError, and nothing else."""

import contextlib
import copy
import functools
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import yaml
from graphs import noise

import octavo
from fuzz import damage, oracle
from fuzz.cache_files import cache_files
from fuzz.chat_templates import chat_templates
from fuzz.checkpoints import quantized_checkpoints, quantized_layers
from fuzz.generated import FORMATS, Generator, any_inputs, any_recipe
from fuzz.kv_cache import kv_pages, kv_schedules
from fuzz.models import V1, any_model, compiled, load_parts, parts_of, use
from fuzz.version_2_files import version_2_files
from octavo.graph.interpreter import interpret
from octavo.model import entry_of


def graphs(chance, folder):
    """The passes, a recipe, the file, lowering and the native core, on a valid graph."""
    graph = Generator(chance).graph()
    inputs = any_inputs(chance, graph)
    interpret(graph, inputs)
    try:
        oracle.check_each_step(graph, inputs)
    except octavo.OctavoError as error:
        raise AssertionError("the engine refuses what NumPy runs") from error
    compiled(chance, graph, any_recipe(chance)).save(folder / "model.octavo")
    model = octavo.load(folder / "model.octavo")
    use(chance, model)
    oracle.check_every_instruction_set(chance, model.graph, any_inputs(chance, model.graph, ragged=True))


def model_files(chance, folder):
    path = folder / "model.octavo"
    model = octavo.load(chance.choice(sorted(V1.glob("*.octavo")))) if chance.random() < 0.4 else any_model(chance)
    if chance.random() < 0.05:
        model.save(path)
        path.write_bytes(damage.damaged_bytes(chance, path.read_bytes()))
        return use(chance, octavo.load(path))
    document, tensors = parts_of(model)
    name, roll = chance.choice(sorted(tensors) or [None]), chance.random()
    if roll < 0.25 and name:
        tensors[name] = damage.damaged_array(chance, tensors[name])
    elif roll < 0.35 and "tokenizer.json" in tensors:
        tokenizer = json.loads(tensors["tokenizer.json"].tobytes())
        damage.damage_document(chance, tokenizer)
        tensors["tokenizer.json"] = np.frombuffer(json.dumps(tokenizer).encode(), np.uint8)
    else:
        entry = document["entries"]["main"]
        for node in entry["graph"]["nodes"][1:]:
            node.pop("origin", None)  # or most changes would fall on these
        damage.damage_document(chance, entry.get("settings", document) if roll < 0.5 else document)
    return use(chance, load_parts(document, tensors, path))


def recipes(chance, folder):
    text = (V1 / "recipe.yaml").read_text()
    if chance.random() < 0.6:
        document = yaml.safe_load(text)
        damage.damage_document(chance, document)
        text = yaml.safe_dump(document)
    else:
        syntax = (
            "&a ",
            "*a",
            "!!binary ",
            "!!set ",
            "!!python/name:os.system ",
            "<<: ",
            "? ",
            "- ",
            "\n",
            "\t",
            "{",
            ": ",
            "---\n",
            "!!int ",
            "!!timestamp ",
        )
        text = damage.damaged_text(chance, damage.damaged_text(chance, text, syntax), (*syntax, *damage.WORDS))
    (folder / "recipe.yaml").write_bytes(text.encode(errors="surrogatepass"))
    recipe = octavo.Recipe.load(folder / "recipe.yaml")
    recipe.save(folder / "again.yaml")
    assert octavo.Recipe.load(folder / "again.yaml") == recipe
    use(chance, compiled(chance, octavo.load(V1 / "classifier.octavo").graph, recipe))


def format_names(chance, _folder):
    shorthands = (
        "FP[1|5|10,15](FN)",
        "XP[8,+1](CSN)",
        "BFP[8|8]{64}(SN)",
        "MXFP8[E4M3]{32}",
        "MXINT8{32}",
        "SBFP<XP[4,0](CSN)><FP[0|4|4,7](FN)>{16}",
        "mxfp6:group16",
        "int4:group32:bfloat16",
    )
    text = chance.choice((*FORMATS, *shorthands, *shorthands))
    for _ in range(chance.randint(0, 2)):
        text = damage.damaged_text(
            chance,
            text,
            ("", ":static", ":asymmetric", ":sample", ":float16", ":group3", "S", "U", "_", "-", "٣", "{", "\n"),
        )
    format = octavo.Format.parse(text)
    assert octavo.Format.parse(str(format)) == format and format.bits_per_value() > 0
    values = noise(chance.random(), 3, 70) * np.float32(chance.choice((1e-30, 1, 1e30)))
    found = octavo.cast(values, format)
    assert (found.shape, found.dtype) == (values.shape, np.float32)


@functools.cache
def neural_engine_files():
    import tiny
    from checks import padded_tokens

    built = tiny.zero_blocks(tiny.model("ForQuestionAnswering", "DistilBert", n_layers=1), dense=["lin2"])
    model = octavo.compile(built, recipe="int8-static", calibration=[padded_tokens([64, 20])])
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, "neural-engine", quiet=True)
        return yaml.load(Path(folder, "conf.yaml").read_text(), yaml.BaseLoader), Path(folder, "model.bin").read_bytes()


def neural_engine_folders(chance, folder):
    document, weights = copy.deepcopy(neural_engine_files())
    if chance.random() < 0.15:
        weights = damage.damaged_bytes(chance, weights)
    else:
        damage.damage_document(chance, document)
    (folder / "conf.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
    (folder / "model.bin").write_bytes(weights)
    use(chance, octavo.compile(folder))


@functools.cache
def onnx_from_pytorch():
    from onnx_files import exported

    with tempfile.TemporaryDirectory() as folder:
        return exported(Path(folder), layers=1).read_bytes()


@functools.cache
def onnx_from_octavo(seed):
    chance = random.Random(seed)
    while True:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(octavo.OctavoError):
            any_model(chance).export(Path(folder, "model.onnx"), "onnx", quiet=True)
            return Path(folder, "model.onnx").read_bytes()


def damage_onnx(chance, model):
    from google.protobuf import json_format
    from onnx import numpy_helper

    constants = [own.t for node in model.graph.node for own in node.attribute if own.HasField("t")]
    if (tensors := [*model.graph.initializer, *constants]) and chance.random() < 0.4:
        tensor = chance.choice(
            [own for own in tensors if own.data_type == own.INT64 or chance.random() < 0.3] or tensors
        )
        tensor.CopyFrom(
            numpy_helper.from_array(damage.damaged_array(chance, numpy_helper.to_array(tensor)), tensor.name)
        )
        return model
    for node in model.graph.node[1:]:
        node.ClearField("metadata_props")
    document = json_format.MessageToDict(model)
    damage.damage_document(chance, document, skipped=("rawData",))
    with contextlib.suppress(json_format.Error, TypeError, ValueError, SystemError):  # what no file could hold
        return json_format.ParseDict(document, type(model)())
    return model


def onnx_files(chance, folder):
    import onnx
    import onnxruntime

    data = onnx_from_pytorch() if chance.random() < 0.2 else onnx_from_octavo(chance.randrange(40))
    if chance.random() < 0.1:
        data = damage.damaged_bytes(chance, data)
    else:
        data = damage_onnx(chance, onnx.load_from_string(data)).SerializeToString()
    (folder / "model.onnx").write_bytes(data)
    model = octavo.compile(folder / "model.onnx", recipe="source")
    inputs = use(chance, model)
    if model.graph.has_casts or any(
        node.kind in ("argsort", "floor", "round", "round_float16", "round_bfloat16", "convert")
        for node in model.graph.nodes[2:]
    ):
        return  # one last bit may rightly change much
    try:
        onnx.checker.check_model(data, full_check=True)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        expected = onnxruntime.InferenceSession(data, options).run(model.outputs, inputs)
    except Exception:
        return  # it has no meaning to compare with
    steps = entry_of(model).engine.plan({node.name: node.name for node in model.graph.nodes} or None).run(inputs)
    for (name, found), theirs in zip(model.run(inputs).items(), expected, strict=True):
        oracle.assert_near(found, theirs.astype(found.dtype), 0.02, f"the output {name!r}", *steps.values())


TARGETS = {
    target.__name__: target
    for target in (
        graphs,
        model_files,
        version_2_files,
        cache_files,
        recipes,
        format_names,
        chat_templates,
        kv_pages,
        kv_schedules,
        neural_engine_folders,
        onnx_files,
        quantized_layers,
        quantized_checkpoints,
    )
}

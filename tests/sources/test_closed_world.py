"""Nothing in a model's files is passed over in silence, and compiling fails if its library disagrees."""

import dataclasses
import json
import shutil
import sys
import types
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import PIL.Image
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from checks import assert_close
from huggingface_hub import errors as hub_errors

import octavo
from octavo.interop import torch_source
from octavo.interop.huggingface import checkpoint, task_settings
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.sentence_files import read_pipeline
from octavo.interop.onnx import importer
from octavo.interop.sources import SourceOptions
from octavo.model import contents_of

pytestmark = pytest.mark.filterwarnings("error::octavo.SourceWarning")
TEXTS = [text for text in tiny.TEXTS[:-1] if text]


def opened(folder, **options):
    return torch_source.open_checkpoint(folder, SourceOptions(**options))


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders.folder("embedder"), tmp_path / "model")


@pytest.mark.parametrize(
    "file",
    ["config", "tokenizer_config", "config_sentence_transformers", "sentence_bert_config", "1_Pooling/config"],
)
def test_an_unknown_setting_is_reported_by_name(folder, file):
    opened(folder)
    path = folder / f"{file}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"whitening": True}))
    with pytest.warns(octavo.SourceWarning, match=rf"{file}\.json .* does not honour: whitening$"):
        opened(folder)


def test_a_weight_that_nothing_uses_is_reported_by_name(folder, folders):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(weights | {"linear.weight": torch.ones(8, 48)}, folder / "model.safetensors")
    with pytest.warns(octavo.SourceWarning, match=r"does not use: linear\.weight\."):
        opened(folder)
    opened(folders.folder("answerer"), task="embedding")  # whose head the user chose to leave


def test_an_encoder_decoder_says_that_only_its_encoder_is_compiled(tmp_path):
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": len(tiny.VOCABULARY)}
    tiny.save(transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)), tmp_path)
    with pytest.warns(octavo.SourceWarning, match="only its encoder"):
        opened(tmp_path)


@pytest.mark.parametrize(("status", "message"), [(403, "answered 403"), (503, "answered 503"), ("gated", "Ask for")])
def test_a_file_that_the_hub_withholds_is_an_error(folder, monkeypatch, status, message):
    def download(name, file, revision):
        if file != "config_sentence_transformers.json":
            return folder / file
        response = types.SimpleNamespace(status_code=status, headers={}, request=None)
        if status == "gated":
            raise hub_errors.GatedRepoError("gated", response=response)
        raise hub_errors.LocalEntryNotFoundError("no") from hub_errors.HfHubHTTPError("no", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(octavo.OctavoError, match=message):
        read_pipeline(Repository("maker/model"), None)


@pytest.mark.parametrize(
    ("kind", "mistake", "library"),
    [
        ("embedder", {"truncates_left": True}, "sentence-transformers"),
        ("reranker", {"uses_token_types": False}, "sentence-transformers"),
        ("classifier", {"splits_special_tokens": True}, "transformers"),
        ("answerer", {"uses_token_types": False}, "torch"),
    ],
)
def test_a_mistake_in_preparing_text_fails_the_check(folders, monkeypatch, kind, mistake, library):
    right = task_settings.tokenizer_settings
    monkeypatch.setattr(
        task_settings, "tokenizer_settings", lambda *given: dataclasses.replace(right(*given), **mistake)
    )
    with pytest.raises(octavo.OctavoError, match=f"does not answer as {library} "):
        octavo.compile(folders.folder(kind))


def test_a_misread_onnx_file_fails_the_check(tmp_path, monkeypatch, cli):
    for function in ("Tanh", "Sigmoid"):
        text = f'<ir_version: 8, opset_import: ["": 17]> g (float[N, 4] x) => (float[N, 4] y) {{ y = {function}(x) }}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / f"{function}.onnx")
    assert "agrees with onnxruntime" in cli("compile", tmp_path / "Tanh.onnx", "-o", tmp_path / "m.octavo").out
    assert "onnxruntime" in cli("inspect", tmp_path / "m.octavo").out
    read = importer.read
    monkeypatch.setattr(importer, "read", lambda path, *rest, **more: read(tmp_path / "Sigmoid.onnx", *rest, **more))
    with pytest.raises(octavo.OctavoError, match="does not answer as onnxruntime"):
        octavo.compile(tmp_path / "Tanh.onnx")


def test_a_missing_library_is_said_and_the_next_judge_is_asked(folder, monkeypatch, cli, tmp_path):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.warns(octavo.SourceWarning, match="not checked against sentence-transformers: .*pip install"):
        model = octavo.compile(folder, recipe="float")
    model.save(tmp_path / "m.octavo")
    assert json.loads(cli("inspect", tmp_path / "m.octavo", "--json").out)["checked_against"].startswith("torch")


def test_any_other_librarys_failure_names_the_model_and_is_kept(folder, monkeypatch):
    monkeypatch.setattr(torch_source, "capture", lambda *_, **__: {}["surprise"])
    with pytest.raises(octavo.OctavoError, match=r"cannot compile .*model: KeyError") as raised:
        octavo.compile(folder)
    assert isinstance(raised.value.__cause__, KeyError)


def test_one_output_for_regression_is_its_raw_value(tmp_path):
    folder = tiny.save(tiny.model("ForSequenceClassification", num_labels=1, problem_type="regression"), tmp_path)
    expected = [one["score"] for one in transformers.pipeline("text-classification", folder)(TEXTS)]
    assert_close([one["score"] for one in octavo.compile(folder, recipe="float").predict(TEXTS)], expected, 1e-3)


@pytest.mark.parametrize("pad_id", [None, 7])
def test_a_decoder_classifies_in_a_batch_as_it_does_alone(tmp_path, pad_id):
    folder = tiny.save_decoder(tmp_path, "ForSequenceClassification", pad_token_id=pad_id)
    texts, model = [*TEXTS, "ends in <|endoftext|>"], octavo.compile(folder, recipe="float")
    expected = transformers.pipeline("text-classification", folder)(texts)
    assert_close([one["score"] for one in model.predict(texts)], [one["score"] for one in expected], 1e-3)


def test_a_clip_tower_gives_its_projection_and_a_tower_for_sound_a_clear_error(tmp_path):
    tower = tiny.model("ModelWithProjection", "CLIPText", projection_dim=20, bos_token_id=2, eos_token_id=3)
    model = octavo.compile(tiny.save(tower, tmp_path / "text"), recipe="float")
    expected = [tower(torch.tensor([model.tokenizer.encode(text).ids])).text_embeds[0] for text in TEXTS]
    assert_close(model.predict(TEXTS), torch.stack(expected))
    transformers.ClapConfig(architectures=["ClapModel"]).save_pretrained(tmp_path / "whole")
    with pytest.raises(octavo.OctavoError, match="other tower does not take images"):
        octavo.compile(tmp_path / "whole")


def test_a_joint_processors_file_is_read_and_transparency_follows_the_pipeline(tmp_path):
    tiny.vision_model("ViT", "ForImageClassification").save_pretrained(tmp_path)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    Path(tmp_path, "processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(processor.to_json_string())})
    )
    image = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 4), np.uint8))
    expected = transformers.pipeline("image-classification", str(tmp_path), image_processor=processor)(image)
    (found,) = octavo.compile(tmp_path, recipe="float").predict([image])
    assert_close([one["score"] for one in found], [one["score"] for one in expected], 1e-3)


def test_an_onnx_files_sentence_embedding_is_its_vector(folders, tmp_path):
    from sentence_transformers.sentence_transformer import modules

    head = modules.Pooling(48, "cls"), modules.Dense(48, 20), modules.Normalize()
    library = tiny.sentence_model(folders.folder("base"), tmp_path / "source", *head, prompts={"query": "find: "})
    (tmp_path / "out").mkdir()
    octavo.compile(tmp_path / "source", recipe="float").export(tmp_path / "out/model.onnx", "onnx", quiet=True)
    model = octavo.compile(tmp_path / "out/model.onnx", recipe="float")
    assert_close(model.predict(TEXTS, prompt_name="query"), library.encode_query(TEXTS))
    assert np.linalg.norm(model.predict(TEXTS, dimensions=5)[0]) == pytest.approx(1)


def test_an_onnx_file_lowercases_as_its_folder_says_and_names_a_vector_that_it_leaves(folder):
    source = f"""<ir_version: 8, opset_import: ["": 17]>
    g (int64[B, T] input_ids) => (float[B, T, 2] tokens, float[B, 2] dense_vecs) <int64[1] axes = {{1}}> {{
        table = Constant<value = float[{len(tiny.VOCABULARY)}, 2] {{{str([*range(2 * len(tiny.VOCABULARY))])[1:-1]}}}>()
        tokens = Gather(table, input_ids)
        dense_vecs = ReduceSum<keepdims = 0>(tokens, axes)
    }}"""
    onnx.save(onnx.parser.parse_model(source), folder / "model.onnx")
    tiny.tokenizer(do_lower_case=False).save_pretrained(folder)
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert octavo.compile(folder / "model.onnx", recipe="float").tokenizer.encode("CAT [SEP]").tokens[1:3] == [
        "cat",
        "[SEP]",
    ]
    (folder / "modules.json").unlink()
    with pytest.warns(octavo.SourceWarning, match="leaves its output 'dense_vecs'"):
        octavo.compile(folder / "model.onnx", recipe="float")


def test_an_empty_second_text_is_none_as_in_the_pipeline(folders):
    items = [{"text": "the cat", "text_pair": pair} for pair in ("", "dog")]
    expected = transformers.pipeline("text-classification", folders.folder("classifier"))(items)
    assert_close(
        [one["score"] for one in folders.compiled("classifier").predict(items)], [x["score"] for x in expected]
    )


def test_a_tagger_names_its_groups_as_the_pipeline_does_whatever_their_prefix(tmp_path):
    tags = dict(enumerate(["S-PER", "E-PER", "U-O", "B-LOC-city", "NOUN"]))
    folder = tiny.save(tiny.model("ForTokenClassification", id2label=tags, num_hidden_layers=1), tmp_path)
    expected = transformers.pipeline("token-classification", folder, aggregation_strategy="simple")(TEXTS)
    found = octavo.compile(folder, recipe="float").predict(TEXTS)
    ours, theirs = ([(one["entity_group"], one["end"]) for row in rows for one in row] for rows in (found, expected))
    assert ours == theirs
    assert "PER" in dict(ours)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "must map names to text"),
        ("sentence_bert_config.json", {"max_seq_length": "12"}, "max_seq_length"),
        ("tokenizer.json", {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}}, "charsmap"),
    ],
)
@pytest.mark.slow
def test_a_damaged_setting_is_an_error_even_if_a_library_panics(folder, file, damage, message):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | damage))
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.compile(folder)


def test_an_image_embedder_is_checked_against_its_processor(tmp_path, monkeypatch):
    tiny.vision_model("CLIPVision", "ModelWithProjection").save_pretrained(tmp_path)
    tiny.processor().save_pretrained(tmp_path)
    assert contents_of(octavo.compile(tmp_path, recipe="float")).main.checked_against.startswith("transformers")
    right = checkpoint.find_preparation
    monkeypatch.setattr(checkpoint, "find_preparation", lambda *given: dataclasses.replace(right(*given), scale=0.002))
    with pytest.raises(octavo.OctavoError, match="does not answer as transformers"):
        octavo.compile(tmp_path)


@pytest.mark.slow
def test_a_grey_classifier_with_an_unused_text_configuration_is_no_two_towers(tmp_path):
    vision = tiny.vision_model("SiglipVision", "Model", num_channels=1).config.to_dict()
    model = transformers.SiglipForImageClassification(transformers.SiglipConfig(vision_config=vision)).eval()
    model.save_pretrained(tmp_path)
    grey = {"image_mean": [0.5], "image_std": [0.5], "size": {"height": 32, "width": 32}}
    transformers.ViTImageProcessorPil(**grey).save_pretrained(tmp_path)
    assert contents_of(octavo.compile(tmp_path, recipe="float")).main.checked_against.startswith("transformers")
    pixels = torch.randn(1, 1, 32, 32)
    assert_close(octavo.compile(model, recipe="float").run((pixels,))["logits"], model(pixels).logits)


def test_an_onnx_file_that_no_made_up_input_fits_is_checked_on_the_users_data(tmp_path):
    body = "(float[N, 1, H, W] x) => (float[N, 1, A, B] y) { y = MaxPool<kernel_shape = [40, 40]>(x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {body}'), tmp_path / "m.onnx")
    images = np.random.default_rng(0).standard_normal((2, 1, 1, 48, 48), np.float32)
    model = octavo.compile(tmp_path / "m.onnx", calibration=((image,) for image in images), recipe="float")
    assert contents_of(model).main.checked_against.endswith("on 2 inputs")

"""Vision models from their folders to their answers, against PyTorch."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from tiny import processor, vision_model
from torch.nn import functional

import octavo
from octavo.data.samples.sample_images import made_up_image
from octavo.data.samples.user_data import InputReader
from octavo.interop.huggingface import checkpoint

LABELS = ["tench, Tinca tinca", "cat", "dog", "fox", "owl", "yak", "eel"]
IMAGES = [Image.fromarray(made_up_image(seed, 40 + 3 * seed, 61 - 2 * seed)) for seed in range(9)]


def outputs_of(built):
    with torch.no_grad():
        return built(**processor()(IMAGES, return_tensors="pt"))


@pytest.fixture(scope="module")
def built():
    return vision_model("ViT", "ForImageClassification", id2label=dict(enumerate(LABELS)))


@pytest.fixture(scope="module")
def root(built, tmp_path_factory):
    """The model's folder and its compiled file, and images/ with rows that label two in three as the model does."""
    root = tmp_path_factory.mktemp("vision")
    built.save_pretrained(root / "vit")
    processor().save_pretrained(root / "vit")
    octavo.compile(root / "vit", recipe="float").save(root / "vit.octavo")
    (root / "images").mkdir()
    order = outputs_of(built).logits.argsort(descending=True)
    with (root / "rows.jsonl").open("w") as rows:
        for index, image in enumerate(IMAGES):
            image.save(root / "images" / f"{index}.png")
            print(json.dumps({"image": f"{index}.png", "label": int(order[index, int(index % 3 == 0)])}), file=rows)
    return root


@pytest.fixture(scope="module")
def model(root):
    return octavo.load(root / "vit.octavo", threads=2)


def test_labels_and_scores_are_the_pipelines(built, model):
    pipeline = transformers.pipeline("image-classification", built, image_processor=processor(), device="cpu")
    for found, expected in zip(model.predict(IMAGES), pipeline(IMAGES), strict=True):
        assert found == [pytest.approx(entry, abs=1e-5) for entry in expected]
    (raw,) = model.predict(IMAGES[:1], top_k=None, activation="none")
    assert [entry["score"] for entry in raw] == pytest.approx(
        sorted(outputs_of(built).logits[0].tolist())[::-1], abs=1e-4
    )
    with pytest.raises(octavo.OctavoError, match="unknown option"):
        model.predict(IMAGES, prompt="a")


def test_every_form_of_an_image_has_the_same_bits_in_any_batch(root, model):
    path, alone = root / "images" / "0.png", [model.predict([image])[0] for image in IMAGES]
    forms = [path, str(path), path.read_bytes(), {"image": path, "id": 3}, {"bytes": path.read_bytes(), "path": None}]
    assert pickle.loads(pickle.dumps(model)).predict(forms + IMAGES * 2) == alone[:1] * 5 + alone * 2
    assert list(octavo.BatchPredictor(model, "photo")({"photo": [path]})["labels"]) == alone[:1]
    with pytest.raises(octavo.OctavoError, match=r"item 1: .*rows\.jsonl"):
        model.predict([path, root / "rows.jsonl"])


def test_predicting_imports_neither_torch_nor_transformers(root):
    script = "import octavo, sys; octavo.load(sys.argv[1]).predict(sys.argv[2:]); print(*sys.modules)"
    arguments = [sys.executable, "-c", script, root / "vit.octavo", root / "images" / "0.png"]
    assert not {"torch", "transformers"} & set(subprocess.check_output(arguments, text=True).split())


def test_run_reads_folders_patterns_and_rows(root, model, cli):
    expected = [{"labels": labels} for labels in model.predict(IMAGES)]
    for data in ("images", "images/*.png", "rows.jsonl", "."):
        assert list(map(json.loads, cli("run", root / "vit.octavo", root / data).out.splitlines())) == expected


def test_a_bad_image_fails_alone(root, cli, tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"not a picture")
    IMAGES[0].save(tmp_path / "b.PNG")
    assert "a.jpg" in cli("run", root / "vit.octavo", tmp_path, status=2).err
    cli("run", root / "vit.octavo", tmp_path, "--on-error", "--keep", "image", "-o", tmp_path / "out.json")
    bad, good = json.loads((tmp_path / "out.json").read_text())
    assert (bad["labels"], bad["image"], len(good["labels"])) == (None, str(tmp_path / "a.jpg"), 5)


def test_eval_takes_labels_from_rows_or_from_folders(root, model, cli, tmp_path):
    report = json.loads(cli("eval", root / "vit.octavo", root / "rows.jsonl", "--json").out)
    assert (report["metric"], report["accuracy"], report["top_5_accuracy"]) == ("accuracy", pytest.approx(200 / 3), 100)
    for name in ("tench", "cat", "dog", "fox", "owl", "yak", "eel"):
        (tmp_path / name).mkdir()
        IMAGES[0].save(tmp_path / name / "0.png")
    assert json.loads(cli("eval", root / "vit.octavo", tmp_path, "--json").out)["accuracy"] == pytest.approx(100 / 7)


def test_the_other_commands_work_or_refuse(root, embedder_file, cli):
    file = root / "vit.octavo"
    assert "shorter edge of 36" in json.loads(cli("inspect", file, "--json").out)["images"]
    assert (
        json.loads(cli("bench", file, "--shape", "2x3x32x32", "--seconds", 0, "--json").out)["results"][0]["shape"]
        == "2"
    )
    assert "is an image" in cli("run", embedder_file, root / "images", status=2).err


def test_images_calibrate_compare_and_tune(root):
    static = octavo.compile(root / "vit", recipe="int8-static", calibration=root / "images")
    assert 20 < octavo.compare(root / "vit", static, [(image, 0) for image in IMAGES]).sqnr < 60
    tuned = octavo.tune(root / "vit", data=root / "rows.jsonl", max_drop=50)
    assert tuned.task == "image-classification"


def test_two_modules_are_compared_on_image_files():
    built = vision_model("Dinov2", "Model")
    assert octavo.compare(built, built, IMAGES[:2], image_processor=processor()).sqnr > 100


def test_a_large_batch_is_calibrated_on_in_parts(model):
    parts = InputReader(model.graph, None, "data").samples([np.zeros((100, 3, 32, 32))])
    assert [len(part.inputs["pixel_values"]) for part in parts] == [42, 42, 16]


def test_an_onnx_export_comes_back_with_its_processor_and_labels(model, tmp_path):
    model.export(tmp_path / "model.onnx", "onnx", quiet=True)
    (found,) = octavo.compile(tmp_path / "model.onnx", recipe="float").predict(IMAGES[:1])
    assert found == [pytest.approx(entry, abs=1e-5) for entry in model.predict(IMAGES[:1])[0]]


def test_a_headless_model_embeds():
    built = vision_model("Dinov2", "Model")
    model = octavo.compile(built, image_processor=processor(), recipe="float")
    assert (model.task, model.dimension, model.tokenizer) == ("image-embedding", 32, None)
    expected = outputs_of(built).pooler_output
    np.testing.assert_allclose(model.predict(IMAGES), expected, atol=1e-4)
    np.testing.assert_allclose(model.predict(IMAGES, normalize=True), functional.normalize(expected), atol=1e-4)


def test_without_a_trained_pooler_tokens_are_averaged(built, root):
    model = octavo.compile(root / "vit", task="embedding", recipe="float")
    np.testing.assert_allclose(model.predict(IMAGES), outputs_of(built.vit).last_hidden_state.mean(1), atol=1e-4)


def test_without_a_processor_a_model_still_runs(built, tmp_path):
    built.save_pretrained(tmp_path)
    model, pixels = octavo.compile(tmp_path, recipe="float"), processor()(IMAGES, return_tensors="np")
    np.testing.assert_allclose(model.run(dict(pixels))["logits"], outputs_of(built).logits, atol=1e-4)
    with pytest.raises(octavo.OctavoError, match="image_processor"):
        model.predict(IMAGES)
    with pytest.raises(octavo.OctavoError, match="needs an image processor"):
        octavo.compile(tmp_path, task="image-classification")


def timm_resnet(x, kernels, weights):
    """As timm's ResNet computes, with one block in each stage. It makes up each weight that it needs."""

    def layer(x, conv, norm, width, kernel, stride):
        weight = weights[f"{conv}.weight"] = torch.randn(width, x.shape[1], kernel, kernel) / kernel / 3
        names = ("running_mean", "running_var", "weight", "bias")
        statistics = [weights.setdefault(f"{norm}.{name}", torch.rand(width) + 0.1) for name in names]
        weights[f"{norm}.num_batches_tracked"] = torch.tensor(0)
        return functional.batch_norm(functional.conv2d(x, weight, None, stride, kernel // 2), *statistics)

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 8, 7, 2).relu(), 3, 2, 1)
    for stage in range(1, 5):
        block, width, stride, y = f"layer{stage}.0", 16 * stage, min(stage, 2), x
        for place, kernel in enumerate(kernels, 1):
            is_last, own_stride = place == len(kernels), stride if place == kernels.index(3) + 1 else 1
            own_width = width if is_last or len(kernels) == 2 else width // 4
            y = layer(y, f"{block}.conv{place}", f"{block}.bn{place}", own_width, kernel, own_stride)
            y = y if is_last else y.relu()
        x = (y + layer(x, f"{block}.downsample.0", f"{block}.downsample.1", width, 1, stride)).relu()
    weights |= {"fc.weight": torch.randn(7, 64) / 8, "fc.bias": torch.randn(7)}
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.parametrize(("architecture", "kernels"), [("resnet18", (3, 3)), ("resnet50", (1, 3, 1))])
def test_a_plain_timm_resnet_needs_no_timm(architecture, kernels, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "timm_works", lambda: False)
    torch.manual_seed(0)
    # 40x61 pixels become 35x53, and torchvision rounds the margins of 1.5 and 10.5 to even.
    pixels = np.asarray(IMAGES[0].resize((53, 35), Image.Resampling.BICUBIC))[2:34, 10:42] / 255
    expected = timm_resnet(torch.tensor((pixels - 0.4) / 0.2).float().permute(2, 0, 1)[None], kernels, weights := {})
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    settings = {
        "input_size": [3, 32, 32],
        "crop_pct": 0.9,
        "interpolation": "bicubic",
        "mean": [0.4] * 3,
        "std": [0.2] * 3,
    }
    config = {"architecture": architecture, "num_classes": 7, "label_names": LABELS, "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (found,) = octavo.compile(tmp_path, recipe="float").predict(IMAGES[:1], top_k=None, activation="none")
    scores = {entry["label"]: entry["score"] for entry in found}
    assert scores == pytest.approx(dict(zip(LABELS, expected[0].tolist(), strict=True)), rel=1e-3, abs=1e-3)

    (tmp_path / "config.json").write_text(json.dumps(config | {"architecture": "resnet50d"}))
    with pytest.raises(octavo.OctavoError, match="Install timm"):
        octavo.compile(tmp_path)

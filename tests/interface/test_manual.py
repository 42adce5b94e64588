"""Runs the manual's examples as they are written, in a folder where tiny models have the real ones' names."""

import contextlib
import re
import shlex
import shutil

import numpy as np
import pytest
import tiny
import torch
import typer
from building import ROOT
from checks import as_lines, padded_tokens
from servers import serving

import octavo
from octavo.cli import app

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TEXTS = [" ".join(np.random.default_rng(seed).choice(tiny.VOCABULARY[-20:], 12)) for seed in range(40)]
RELEASED = ROOT / "tests/releases/v1"


def examples(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", text)):
        target = page.parent / (file or page.name)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert target.exists(), file
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], (
            anchor
        )
    for target in re.findall(r"(?:^|`)make ([\w-]+)(?![\w/-])", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.fixture(scope="module")
def stand_ins(folders, searchers, generators, tmp_path_factory):
    root = tmp_path_factory.mktemp("manual")
    for name, kind in {
        "sentence-transformers/all-MiniLM-L6-v2": "embedder",
        "distilbert/distilbert-base-cased": "base",
        "distilbert/distilbert-base-uncased": "masked",
        "cross-encoder/ms-marco-MiniLM-L6-v2": "reranker",
        "dslim/bert-base-NER": "tagger",
    }.items():
        shutil.copytree(folders.folder(kind), root / name)
    shutil.copytree(searchers.folder("nli"), root / "cross-encoder/nli-MiniLM2-L6-H768")
    for name, head in {
        "MODEL": "ForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "ForSequenceClassification",
        "distilbert/distilbert-base-cased-distilled-squad": "ForQuestionAnswering",
    }.items():
        tiny.save(tiny.model(head, "DistilBert"), root / name)
    vision = tiny.vision_model("ViT", "ForImageClassification")
    vision.save_pretrained(root / "microsoft/resnet-50"), tiny.processor().save_pretrained(root / "microsoft/resnet-50")
    shutil.copy(folders.compiled_file("embedder"), root / "minilm.octavo")
    shutil.copy(generators.file("llama"), root / "smol.octavo")
    shutil.copytree(generators.folder("llama"), root / "HuggingFaceTB/SmolLM2-135M-Instruct")
    (root / "photos").mkdir()
    for name in ("cat.jpg", "photos/a.png"):
        shutil.copy(RELEASED / "image.png", root / name)
    (root / "reviews.csv").write_text("id,review\n" + "".join(f"{index},{text}\n" for index, text in enumerate(TEXTS)))
    for name in ("inputs", "reviews"):
        (root / f"{name}.jsonl").write_text(as_lines({"text": text} for text in TEXTS))
    (root / "labelled.jsonl").write_text(as_lines({"text": text, "label": len(text) % 2} for text in TEXTS))
    pairs = [{"question": text[:9], "context": text} for text in TEXTS]
    (root / "squad.jsonl").write_text(as_lines(pairs))
    (root / "train.jsonl").write_text(as_lines(pair | {"answers": pair["context"].split()[:1]} for pair in pairs))

    octavo.compile(root / "MODEL", recipe="int8-static", calibration=TEXTS).save(root / "model.octavo")
    answerer = octavo.compile(
        root / "distilbert/distilbert-base-cased-distilled-squad", recipe="int8-static", calibration=pairs
    )
    for folder in ("all-MiniLM-L6-v2/onnx", "exported"):
        (root / folder).mkdir(parents=True)
    answerer.export(root / "exported/static.onnx", "onnx", quiet=True)
    shutil.move(root / "exported/static.onnx", root)
    answerer.export(root / "FOLDER", "neural-engine", quiet=True)
    folders.compiled("embedder").export(root / "all-MiniLM-L6-v2/onnx/model.onnx", "onnx", quiet=True)
    torch.export.save(torch.export.export(torch.nn.Linear(8, 8), (torch.ones(2, 8),)), root / "quantized.pt2")
    return root


class Masked(torch.nn.Linear):
    def forward(self, x, mask):
        return super().forward(x) * mask[..., None]


def names_that_examples_assume():
    x, mask, tokens, model = torch.randn(2, 5, 8), torch.ones(2, 5), padded_tokens([5, 3]), octavo.load("model.octavo")
    rows = [{"text": text, "label": found["label"]} for text, found in zip(TEXTS, model.predict(TEXTS), strict=True)]
    libraries = {"octavo": octavo, "torch": torch}
    classes = {name: type(name, (torch.nn.Module,), {}) for name in ("MyActivation", "MyFastActivation", "MyLogger")}
    return (
        libraries
        | classes
        | {
            "source": "MODEL",
            "name": "MODEL",
            "model": model,
            "data": TEXTS,
            "texts": TEXTS,
            "rows": rows,
            "module": Masked(8, 8),
            "x": x,
            "mask": mask,
            "example": (x, mask),
            "array": x.numpy(),
            "ids": np.tile(tokens["input_ids"][:1], (2, 1)),
            "batches": [(torch.randn(2, 5, 8), mask) for _ in range(8)],
        }
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.stem != "CONTRIBUTING" and any("octavo" in code for _, code in examples(page))],
    ids=lambda page: page.name,
)
def test_examples_run(page, stand_ins, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    for kind, code in examples(page):
        if kind == "yaml":
            (tmp_path / "work/recipe.yaml").write_text(code)
    names, address = names_that_examples_assume(), None
    with contextlib.ExitStack() as servers:
        for kind, code in examples(page):
            code = re.sub(r"(minutes[ =])\d+", r"\g<1>0.05", code)
            if kind == "python" and "ray.data" not in code:  # which tests/jobs/test_ray.py runs
                exec(code.replace("http://127.0.0.1:8080", address) if "8080" in code else code, names)
            for line in re.findall(r"^octavo (.*)", code, re.MULTILINE) if kind == "sh" else ():
                command, *arguments = shlex.split(line, comments=True)
                if command == "serve":
                    address = servers.enter_context(serving(*arguments)).url
                elif "--ray" in arguments:  # only parsed, since it may name a cluster
                    typer.main.get_command(app).commands[command].make_context(command, arguments)
                else:
                    cli(command, *arguments)

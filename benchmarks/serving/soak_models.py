"""The models of the soak: one or more for every task.

Four are real, and give the load its weight. The others are the releases' small files, which cost nothing to fetch.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import octavo
from octavo.model import contents_of, with_settings
from octavo.storage.contents import MAIN
from octavo.storage.task_settings import IMAGE, TEXT
from octavo.tasks.registry import TASKS
from octavo.tasks.zero_shot import ZeroShotImages, ZeroShotText

_RELEASES = Path(__file__).parents[2] / "tests/releases"
_SMALL = {
    **{name: f"v1/{name}" for name in ("answerer", "classifier", "image_embedder", "images", "masked", "tagger")},
    **{name: f"v2/{name}" for name in ("bart", "colbert", "llama", "siglip", "splade")},
}
# Each name on the hub, and the small file that can take its place.
REAL = {
    "embedder": ("sentence-transformers/all-MiniLM-L6-v2", "v1/embedder"),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "v1/reranker"),
    "decoder": ("HuggingFaceTB/SmolLM2-135M-Instruct", "v2/llama"),
    "seq2seq": ("google/flan-t5-small", "v2/bart"),
}


def _released(name: str) -> octavo.Model:
    return octavo.load(_RELEASES / f"{name}.octavo")


def _zero_shot_images(towers: octavo.Model) -> octavo.Model:
    """An embedder's two towers, as they are compiled for zero-shot classification."""
    contents = contents_of(towers)
    text, image = contents.main, next(entry for name, entry in contents.entries.items() if name != MAIN)
    assert text.settings and image.settings
    routes = {IMAGE: MAIN, TEXT: "text tower"}
    settings = replace(image.settings, task=ZeroShotImages.name, routes=routes, activation="softmax", logit_scale=10.0)
    entries = {
        MAIN: replace(image, settings=settings),
        "text tower": replace(text, settings=replace(text.settings, routes={})),
    }
    return octavo.Model(replace(contents, entries=entries))


def write_models(folder: Path, small: bool = False) -> dict[str, Path]:
    """The file of each model, by the name that it is served under. With `small`, none comes from the hub."""
    models = {name: _released(file) for name, file in _SMALL.items()}
    models |= {name: _released(file) if small else octavo.load(source) for name, (source, file) in REAL.items()}
    labels = ("contradiction", "neutral", "entailment")
    models["zero_shot"] = with_settings(models["classifier"], task=ZeroShotText.name, labels=labels)
    models["zero_shot_images"] = _zero_shot_images(models["siglip"])
    entries = [entry for model in models.values() for entry in contents_of(model).entries.values()]
    if missing := TASKS.keys() - {entry.settings.task for entry in entries if entry.settings}:
        raise SystemExit(f"the soak has no model for: {', '.join(sorted(missing))}")
    for name, model in models.items():
        model.save(folder / f"{name}.octavo")
    return {name: folder / f"{name}.octavo" for name in models}

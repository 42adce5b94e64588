"""Loads a model that needs several graphs, a Router's routes or CLIP's towers, as a checkpoint for each."""

from __future__ import annotations

from dataclasses import replace

from octavo.errors import OctavoError
from octavo.interop.huggingface.checkpoint import Checkpoint, load_checkpoint
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.routers import split_routes
from octavo.interop.huggingface.sentence_files import read_pipeline
from octavo.interop.huggingface.towers import ImageTower, TextTower
from octavo.storage.contents import MAIN
from octavo.storage.task_settings import IMAGE, TEXT
from octavo.tasks.embedding_tasks import Embedding
from octavo.tasks.image_tasks import ImageEmbedding
from octavo.tasks.registry import task_class
from octavo.tasks.zero_shot import ZeroShotImages

_TOWER_METHODS = {TEXT: "get_text_features", IMAGE: "get_image_features"}


def load_routes(
    repository: Repository, task: str | None, finds_processor: bool = True, with_decoder: bool = False
) -> Checkpoint:
    """The main checkpoint, which holds any others."""
    pipelines = split_routes(repository, read_pipeline(repository, task))
    repository.reads_lazily &= len(pipelines) == 1  # which is decided once for a repository
    loaded = {
        name: load_checkpoint(repository, task, pipeline, finds_processor, with_decoder)
        for name, pipeline in pipelines.items()
    }
    routes = {route: name for name, pipeline in pipelines.items() for route in pipeline.routes if route}
    if routes and any(
        one.tokenizer is None or one.has_towers or not task_class(one.task).embeds for one in loaded.values()
    ):
        raise OctavoError(f"each route of {repository.name} must embed text, with a tokenizer of its own")
    return replace(loaded.pop(MAIN), routes=routes, others=loaded)


def split_towers(whole: Checkpoint) -> Checkpoint:
    """The towers that the task needs. Text is the main one for embedding, and images for zero-shot classification."""
    needs_text = whole.task != ImageEmbedding.name
    if whole.image is None or (needs_text and whole.tokenizer is None):
        lacking = "image_processor" if whole.image is None else "tokenizer"
        raise OctavoError(f"{whole.name} takes both text and images, and has no {lacking}. Give one with that option.")
    saved = whole.pipeline.first.config
    for modality, call in (saved.get("modality_config") or {}).items():
        if (call.get("method"), call.get("method_output_name")) != (_TOWER_METHODS.get(modality), "pooler_output"):
            raise OctavoError(f"{whole.name} reads {modality} with {call.get('method')}(), which Octavo cannot capture")
    first = replace(whole.pipeline.first, config={**saved, "modality_config": None})
    one = replace(whole, pipeline=replace(whole.pipeline, modules=(first, *whole.pipeline.head)), has_towers=False)

    image = replace(one, model=ImageTower(whole.model, whole.image.shape), task=ImageEmbedding.name, tokenizer=None)
    if not needs_text:
        return image
    text = replace(one, model=TextTower(whole.model, whole.tokenizer), task=Embedding.name, image=None)
    if whole.task == Embedding.name:
        return replace(text, routes={TEXT: MAIN, IMAGE: "image tower"}, others={"image tower": image})
    if image.model.logit_scale is None:
        raise OctavoError(f"{whole.name} has no logit_scale, which zero-shot classification needs")
    return replace(
        image, task=ZeroShotImages.name, routes={IMAGE: MAIN, TEXT: "text tower"}, others={"text tower": text}
    )

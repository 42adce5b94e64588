"""Imports a model that PyTorch runs: a hub name, a model folder, a module or an exported program."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from octavo.errors import OctavoError
from octavo.graph.ir import Graph
from octavo.interop.huggingface import text_model
from octavo.interop.huggingface.checkpoint import Checkpoint, image_channels, infer_task
from octavo.interop.huggingface.decoder_heads import finding_last_token_by_mask, lacks_pad_id
from octavo.interop.huggingface.entries import load_routes, split_towers
from octavo.interop.huggingface.generating import Decoder, generation_settings, is_text_to_text
from octavo.interop.huggingface.image_processor import load_preparation
from octavo.interop.huggingface.image_settings import prepare_for_images, prepare_image_tower
from octavo.interop.huggingface.judges import library_judges, tokenizing_with
from octavo.interop.huggingface.own_module import OwnModule
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.task_settings import prepare_for_text
from octavo.interop.huggingface.tokenizer import load_tokenizer
from octavo.interop.huggingface.towers import ImageTower, Tower, has_towers
from octavo.interop.imported import Imported, SourceOptions, is_large, is_sentence_model, is_transformer
from octavo.interop.judge import OutputJudge
from octavo.interop.pytorch.importer.capture import capture
from octavo.interop.pytorch.importer.lazy_tensor import holding_weights
from octavo.interop.pytorch.importer.markers import without_markers
from octavo.interop.pytorch.importer.program import import_program, load_program
from octavo.interop.pytorch.importer.torch_model import TorchModel
from octavo.interop.pytorch.quantized import float_twin
from octavo.interop.source_casts import QuantizedLayer, with_source_casts
from octavo.storage.generation_settings import DECODER
from octavo.storage.task_settings import TaskSettings
from octavo.support.extras import importing_extra
from octavo.support.quiet import quiet
from octavo.tasks.embedding_tasks import Embedding
from octavo.tasks.registry import task_class

_REMEMBERED = "_octavo_checkpoint"


def open_checkpoint(
    source: Any, options: SourceOptions, has_example: bool = False, lazily: bool = False, with_decoder: bool = False
) -> Checkpoint:
    """Loads a name, a folder or a module, with its tokenizer or image processor. The flags are `import_source`'s."""
    with_decoder = with_decoder and not has_example
    if isinstance(source, torch.nn.Module) and (twin := float_twin(source)):
        if twin.has_markers and is_sentence_model(source) and not has_example:
            raise OctavoError(f"this {type(source).__name__} has static casts, so compiling it needs an example")
        in_float = open_checkpoint(twin.module, options, has_example, lazily, with_decoder)
        return replace(in_float, quantized_layers=twin.layers)
    if is_sentence_model(source) and not has_example:
        # Its saved form says all that it does, and lives as long as the repository that reads it.
        folder = tempfile.mkdtemp(prefix="octavo-")
        weakref.finalize(repository := Repository(folder, None, options.trust_remote_code), shutil.rmtree, folder, True)
        with quiet():
            source.save(folder, create_model_card=False)
        checkpoint = load_routes(repository, options.task, options.image_processor is None)
        known: dict[str, Any] = {"name": type(source).__name__, "original": source}
        others = {name: replace(other, **known) for name, other in checkpoint.others.items()}
        return _with_options(replace(checkpoint, others=others, **known), options)
    if isinstance(source, str | os.PathLike):
        repository = Repository(os.path.expanduser(source), options.revision, options.trust_remote_code)
        repository.reads_lazily, repository.access = lazily, options.access
        if Path(repository.name).is_file():
            raise OctavoError(f"{source} is a file. Give a model's folder, or to compile, an .onnx or .pt2 file.")
        with importing_extra("compiling", "torch"):
            import transformers.modeling_utils  # noqa: F401
        checkpoint = load_routes(repository, options.task, options.image_processor is None, with_decoder)
    elif isinstance(source, torch.nn.Module):
        name = type(source).__name__
        remembered = getattr(source, _REMEMBERED, None) or Checkpoint(
            name, None, infer_task(source.config, name) if is_transformer(source) else None
        )
        checkpoint = replace(remembered, model=source, task=options.task or remembered.task, is_whole=False)
        if is_transformer(source) and not has_example:
            checkpoint.has_towers = has_towers(name, source.config, checkpoint.task)
            if with_decoder and not options.task and is_text_to_text(source.config) and source.can_generate():
                checkpoint = _as_text_to_text(checkpoint, options)
    else:
        raise OctavoError(
            f"cannot compile a {type(source).__name__}. Give a Hugging Face name, a folder or a torch.nn.Module."
        )
    return _with_options(checkpoint, options)


def _as_text_to_text(checkpoint: Checkpoint, options: SourceOptions) -> Checkpoint:
    """An encoder-decoder module. Its main graph is its forward pass if that needs only a source, as BART's does."""
    whole = checkpoint.model
    model = TorchModel(whole, text_model.made_up_example(whole, None))
    try:
        model(model.example)
    except ValueError:
        task = Embedding.name if options.tokenizer is not None else None
        checkpoint = replace(checkpoint, model=whole.get_encoder(), task=task)
    return replace(checkpoint, text_to_text=model.module)


def _with_options(checkpoint: Checkpoint, options: SourceOptions) -> Checkpoint:
    if not checkpoint.has_towers:
        options.refuse_both_preparations()
    if options.image_processor is not None:
        channels = image_channels(checkpoint.config)
        image = load_preparation(options.image_processor, options.trust_remote_code, channels)
        tokenizer = checkpoint.tokenizer if checkpoint.has_towers else None
        checkpoint = replace(checkpoint, image=image, tokenizer=tokenizer, is_whole=False)
    if options.tokenizer is not None:
        tokenizer = load_tokenizer(options.tokenizer, options.trust_remote_code)
        checkpoint = replace(checkpoint, tokenizer=tokenizer, is_whole=False)
    if checkpoint.has_towers:
        checkpoint = split_towers(checkpoint)
    elif checkpoint.others:
        checkpoint.others = {name: _with_options(other, options) for name, other in checkpoint.others.items()}
    if checkpoint.tokenizer is None and not checkpoint.others:
        options.refuse_text_options(checkpoint.name, takes_images=checkpoint.image is not None)
    return checkpoint


def _prepared(graph: Graph, checkpoint: Checkpoint, options: SourceOptions) -> tuple[Graph, TaskSettings | None]:
    if checkpoint.tokenizer is not None:
        return prepare_for_text(graph, checkpoint, options.prompts, options.max_length)
    if isinstance(checkpoint.model, ImageTower):
        return prepare_image_tower(graph, checkpoint)
    if checkpoint.image is not None:
        return prepare_for_images(graph, checkpoint.image, checkpoint.task, checkpoint.config)
    return graph, None


def remember_checkpoint(module: Any, checkpoint: Checkpoint) -> None:
    """Attaches a checkpoint to a module, which then compiles with its tokenizer, task and pooling."""
    setattr(module, _REMEMBERED, replace(checkpoint, model=None, original=None))


def import_checkpoint(checkpoint: Checkpoint, example: Any, options: SourceOptions, lazily: bool = False) -> Imported:
    layers = [layer for one in (checkpoint, *checkpoint.others.values()) for layer in one.quantized_layers]
    return _with_own_casts(_import_in_float(checkpoint, example, options, lazily), layers)


def _with_own_casts(imported: Imported, layers: Sequence[QuantizedLayer]) -> Imported:
    twin, graph = (
        without_markers(imported.graph),
        with_source_casts(imported.graph, layers) if layers else imported.graph,
    )
    others = {name: _with_own_casts(other, layers) for name, other in imported.others.items()}
    return replace(imported, graph=graph, twin=None if twin is graph else twin, others=others)


def _import_in_float(checkpoint: Checkpoint, example: Any, options: SourceOptions, lazily: bool) -> Imported:
    name, dynamic_shapes = checkpoint.name, options.dynamic_shapes
    from_transformers, given = is_transformer(checkpoint.model), example
    if from_transformers and lacks_pad_id(checkpoint.model):
        checkpoint = replace(checkpoint, model=finding_last_token_by_mask(checkpoint.model))
    if example is not None and (checkpoint.others or isinstance(checkpoint.model, Tower)):
        raise OctavoError(f"{name} has several graphs, which one example cannot serve. Leave the example out.")
    if example is None and isinstance(checkpoint.model, OwnModule):
        given = checkpoint.model.example()
    elif example is None and from_transformers:
        given = text_model.made_up_example(checkpoint.model, checkpoint.image)
    elif example is None and checkpoint.image is not None:
        given = (torch.randn(2, *checkpoint.image.shape, generator=torch.Generator().manual_seed(0)),)
    elif example is None:
        raise OctavoError(f"compiling {name} needs an example: a tuple or dict of the tensors that its forward takes")
    model = TorchModel(checkpoint.model, given)
    if from_transformers:
        if example is None or dynamic_shapes is None:
            model = text_model.with_optional_inputs(model)
        model, dynamic_shapes = text_model.without_cache(model, dynamic_shapes)
    graph = capture(model, dynamic_shapes, text=from_transformers or checkpoint.tokenizer is not None)
    graph = text_model.with_position_limit(
        graph if lazily and is_large(model.module) else graph.loaded(), checkpoint.config
    )
    if from_transformers or isinstance(checkpoint.model, Tower):
        graph = text_model.without_untrained_outputs(graph, checkpoint)
    if from_transformers:
        takes_text = checkpoint.model.main_input_name == "input_ids"
        if takes_text and text_model.ignores_segments(checkpoint.model) and "token_type_ids" not in graph.inputs:
            # Tokenizers give segment ids even for a model that has none, and transformers ignores them there.
            graph = replace(graph, ignored_inputs=("token_type_ids",))
    if task_class(checkpoint.task).is_causal and checkpoint.tokenizer is not None and text_model.sees_ahead(model):
        if options.task:
            raise OctavoError(f"{name} lets a token see those after it, so it cannot score text. Use a causal model.")
        checkpoint = replace(checkpoint, task=None)
    graph, text = _prepared(graph, checkpoint, options)
    text = text and replace(text, routes=checkpoint.routes)
    judges = library_judges(checkpoint, graph, text, options, model)
    if text is not None and checkpoint.tokenizer is not None:
        judges.append(OutputJudge("torch", lambda: model, graph, text.task, tokenizing_with(checkpoint, text)))
    holding = functools.partial(holding_weights, model.module)
    others = {entry: _import_in_float(other, None, options, lazily) for entry, other in checkpoint.others.items()}
    example = None if example is None else model.example
    imported = Imported(name, graph, text, model, example, judges, holding_weights=holding, others=others)
    if checkpoint.text_to_text is not None:
        return _with_decoder(imported, checkpoint, lazily)
    has_head = from_transformers and checkpoint.model.can_generate() and not checkpoint.config.is_encoder_decoder
    if has_head and (checkpoint.task is None or task_class(checkpoint.task).is_causal):
        return replace(imported, generation=generation_settings(checkpoint.model, checkpoint.tokenizer))
    return imported


def _with_decoder(encoder: Imported, checkpoint: Checkpoint, lazily: bool) -> Imported:
    decoder = Decoder(checkpoint.text_to_text)
    options = SourceOptions(dynamic_shapes=decoder.dynamic_shapes())
    try:
        imported = _import_in_float(Checkpoint(checkpoint.name, decoder, None), None, options, lazily)
    except OctavoError as error:
        return encoder.without_decoder(error)
    outputs = encoder.graph.outputs
    output = "encoder_last_hidden_state" if "encoder_last_hidden_state" in outputs else next(iter(outputs))
    settings = generation_settings(checkpoint.text_to_text, checkpoint.tokenizer, output)
    return replace(encoder, others={DECODER: imported}, generation=settings)


def import_exported(source: Any, example: Any, options: SourceOptions) -> Imported:
    """Imports an ExportedProgram, or the .pt2 file that holds one."""
    is_file = isinstance(source, str | os.PathLike)
    name = Path(source).stem if is_file else "ExportedProgram"
    program = load_program(Path(source).expanduser(), options.trust_remote_code) if is_file else source
    graph, model = import_program(program, example)
    graph, text = _prepared(graph.loaded(), _with_options(Checkpoint(name, None, options.task), options), options)
    return Imported(name, graph, text, model, model.example)

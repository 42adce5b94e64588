"""Reads the tokenizer, task, labels and pooling that lie beside a model that is not PyTorch's."""

from __future__ import annotations

from pathlib import Path

import transformers

from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Graph
from octavo.importers.huggingface.repository import Repository
from octavo.importers.huggingface.task_settings import prepare_for_text
from octavo.importers.huggingface.text_model import Checkpoint, own_task, read_pipeline
from octavo.importers.huggingface.tokenizer import find_tokenizer, load_tokenizer
from octavo.importers.imported import SourceOptions
from octavo.text_settings import TextSettings


def text_from_folder(name: str, graph: Graph, folder: Path, options: SourceOptions) -> tuple[Graph, TextSettings]:
    repository = Repository(str(folder), trust_remote_code=options.trust_remote_code)
    modules, sentence_config = read_pipeline(repository, options.task)
    fields = repository.json("config.json") or {}
    try:
        config = transformers.PreTrainedConfig(**fields)
    except Exception as error:
        raise OctavoError(f"cannot read config.json in {folder}: {first_line(error)}") from error
    task = options.task or (own_task(config, modules) if config.architectures or modules else None)
    given = options.tokenizer
    tokenizer = find_tokenizer(repository) if given is None else load_tokenizer(given, options.trust_remote_code)
    checkpoint = Checkpoint(name, None, task, tokenizer, (), modules, sentence_config, repository, config)
    return prepare_for_text(graph, checkpoint, options.prompts, options.max_length)

"""The table of tasks. All that varies between them is in their classes."""

from __future__ import annotations

from octavo.errors import unknown
from octavo.tasks.embedding_tasks import Embedding, MultiVector, SparseEmbedding, TokenWeights
from octavo.tasks.image_tasks import ImageClassification, ImageEmbedding
from octavo.tasks.language_modeling import LanguageModeling
from octavo.tasks.question_answering import QuestionAnswering
from octavo.tasks.sentence_tasks import Rerank, TextClassification
from octavo.tasks.task import Role, Task
from octavo.tasks.token_tasks import FillMask, TokenClassification
from octavo.tasks.zero_shot import ZeroShotImages, ZeroShotText

# Where two tasks suit a model or a request equally, the earlier one is chosen.
TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        TextClassification,
        TokenClassification,
        QuestionAnswering,
        FillMask,
        Embedding,
        Rerank,
        LanguageModeling,
        ImageClassification,
        ImageEmbedding,
        SparseEmbedding,
        TokenWeights,
        MultiVector,
        ZeroShotText,
        ZeroShotImages,
    )
}


def task_class(name: str | None) -> type[Task]:
    """The class of the named task. The base class describes a model that has none."""
    if name is None:
        return Task
    if name not in list(TASKS):
        raise unknown("task", name, public_tasks())
    return TASKS[name]


def public_tasks() -> list[str]:
    return [name for name, task in TASKS.items() if task.public_name is None]


def tasks_with(*roles: Role) -> list[str]:
    return [name for name, task in TASKS.items() if task.role in roles and task.public_name is None]

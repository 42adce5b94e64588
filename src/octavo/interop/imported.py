"""What every importer takes and gives."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import Any

from octavo.errors import OctavoError, SourceWarning, unknown
from octavo.graph.ir import Array, Graph
from octavo.interop.judge import Judge
from octavo.storage.generation_settings import GenerationSettings
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.registry import task_class

MODULES_FILE, MODEL_FILE = "modules.json", "config_sentence_transformers.json"
TRANSFORMER_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
PROCESSOR_FILE = "preprocessor_config.json"
JOINT_PROCESSOR_FILE = "processor_config.json"  # where a processor of text and images saves that part
TOKENIZER_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "tokenizer.model",
)
_MOST_COPIED_WEIGHTS = 48_000_000


@dataclass(frozen=True)
class HubAccess:
    """How to reach the hub, by `huggingface_hub`'s names. None of it changes the model."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | None = None
    local_files_only: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """The settings that differ from the library's defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(HubAccess(), name)}


@dataclass(frozen=True)
class SourceOptions:
    """The options of `compile` that describe its source."""

    task: str | None = None
    dynamic_shapes: Any = None
    tokenizer: Any = None
    prompts: Mapping[str, str] | None = None
    max_length: int | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    image_processor: Any = None
    access: HubAccess = HubAccess()

    def __post_init__(self) -> None:
        task_class(self.task)  # an unknown name is an error

    def refuse_both_preparations(self) -> None:
        """Raises if there is both a tokenizer and an image processor, which only a model with two towers takes."""
        if self.tokenizer is not None and self.image_processor is not None:
            raise OctavoError("give either a tokenizer or an image_processor")

    def refuse_text_options(self, name: str, takes_images: bool = False) -> None:
        """Raises if an option needs a tokenizer or an image processor that the source lacks."""
        if not takes_images and task_class(self.task).takes_images:
            raise OctavoError(
                f"{self.task} needs an image processor, and {name} has none. Give one with the image_processor option."
            )
        for option in ("prompts", "max_length") if takes_images else ("task", "prompts", "max_length"):
            if getattr(self, option) is not None:
                advice = "takes images" if takes_images else "has none. Give one with the tokenizer option"
                raise OctavoError(f"{option} needs a tokenizer, and {name} {advice}.")


def is_transformer(module: object) -> bool:
    modelling = sys.modules.get("transformers.modeling_utils")  # slow to import, and already there if it is one
    return modelling is not None and isinstance(module, modelling.PreTrainedModel)


def is_simulation(module: object) -> bool:
    simulating = sys.modules.get("octavo.interop.pytorch.simulation.module")  # it imports PyTorch
    return simulating is not None and isinstance(module, simulating.Simulation)


def is_large(module: Any) -> bool:
    """Whether compiling a module should not hold further copies of its weights in float."""
    return sum(weight.numel() for weight in module.parameters()) > _MOST_COPIED_WEIGHTS


def is_sentence_model(module: object) -> bool:
    """Whether it is a SentenceTransformer, a CrossEncoder or another model of that library."""
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(module).__mro__) and hasattr(
        module, "prompts"
    )


def checked_source_options(function: str, options: Mapping[str, Any], others: Sequence[str] = ()) -> SourceOptions:
    """The options that a function passes on to its source. `others` are its own, which an error lists too."""
    known = [one.name for one in fields(SourceOptions)]
    if strange := options.keys() - known:
        raise unknown(f"option for {function}", min(strange), [*others, *known])
    return SourceOptions(**options)


def source_options_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a function's arguments that are fields of `SourceOptions`."""
    return {one.name: arguments[one.name] for one in fields(SourceOptions) if one.name in arguments}


@dataclass(frozen=True)
class Imported:
    """A source's graph and task settings."""

    name: str
    graph: Graph
    settings: TaskSettings | None
    reference: Callable[[Mapping[str, Array]], dict[str, Array]] | None = None  # runs the source in PyTorch
    example: dict[str, Array] | None = None  # the caller's, if there was one
    judges: Sequence[Judge] = ()  # the libraries that define its answers, the most complete first
    has_inner_casts: bool = False  # that its quantizer put wherever it could, and that need not all be kept
    coarse_places: frozenset[str] = frozenset()  # where the model that Octavo exported as this source was coarse
    # A context in which `reference` has its weights in memory, and so runs at its usual speed.
    holding_weights: Callable[[], AbstractContextManager[None]] = nullcontext
    others: Mapping[str, Imported] = field(default_factory=dict)  # the model's other entries, by name
    generation: GenerationSettings | None = None
    twin: Graph | None = None  # of a quantized source: the float graph that `reference` and `judges` compute
    recipe: Mapping[str, object] | None = None  # of a simulation, whose graph has been through the passes and this

    def without_decoder(self, error: OctavoError) -> Imported:
        """An encoder-decoder whose decoder cannot be used, which is still good for all but generating."""
        warnings.warn(f"only the encoder of {self.name} was compiled: {error}", SourceWarning, stacklevel=1)
        return replace(self, others={}, generation=None)

    def refuse_routes(self, work: str) -> None:
        if self.others:
            raise OctavoError(f"{work} takes a model with one graph, and {self.name} has one for each of its routes")

"""The reference models, described as data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import seeded


@dataclass(frozen=True)
class Texts:
    """Real text, cut to a shape with no padding."""

    rows: int
    tokens: int


@dataclass(frozen=True)
class Sentences:
    """Real sentences, padded to the longest."""

    count: int


@dataclass(frozen=True)
class Images:
    count: int


Workload = Texts | Sentences | Images


@dataclass(frozen=True)
class Reference:
    """`origin` is a name on the hub, or what saves seeded weights in a folder, given some photographs."""

    title: str
    origin: str | Callable[[Path, list[str]], None]
    workloads: tuple[Workload, ...] = ()  # those that take seconds go last, shortest first
    loader: str = "AutoModel"
    inputs: tuple[str, ...] = ("input_ids", "attention_mask")
    outputs: tuple[str, ...] = ("last_hidden_state",)
    task: str | None = None  # for Octavo, where the checkpoint was saved with another head
    rounding: str | None = None  # for Octavo, where GPTQ would spend half an hour on random weights
    has_attention: bool = True
    # The peers calibrate on training or development rows, so never on those that are timed.
    calibration_set: str = "squad-train"
    calibration_fields: tuple[str, ...] = ("context",)
    calibration_samples: int = 32

    @property
    def is_vision(self) -> bool:
        return "pixel_values" in self.inputs

    @property
    def is_encoder(self) -> bool:
        """Whether its output is a vector for each token, with no head."""
        return self.outputs == ("last_hidden_state",)


def _image_classifier(
    title: str, origin: str | Callable[[Path, list[str]], None], *, has_attention: bool, samples: int
) -> Reference:
    return Reference(
        title,
        origin,
        (Images(1), Images(8)),
        loader="AutoModelForImageClassification",
        inputs=("pixel_values",),
        outputs=("logits",),
        has_attention=has_attention,
        calibration_samples=samples,
    )


_EVERY_SHAPE = (
    *(Texts(1, 16), Texts(1, 32), Texts(1, 77), Texts(1, 128), Texts(3, 53), Texts(1, 384), Texts(8, 128)),
    Sentences(32),
)

CATALOGUE = {
    "squad": Reference(
        "DistilBERT",
        "distilbert/distilbert-base-cased-distilled-squad",
        _EVERY_SHAPE,
        loader="AutoModelForQuestionAnswering",
        outputs=("start_logits", "end_logits"),
        calibration_fields=("question", "context"),
    ),
    "minilm": Reference(
        "MiniLM-L6",
        "sentence-transformers/all-MiniLM-L6-v2",
        _EVERY_SHAPE,
        calibration_set="stsb-dev",
        calibration_fields=("text",),
        calibration_samples=128,
    ),
    "modernbert": Reference(
        "ModernBERT-base",
        "answerdotai/ModernBERT-base",
        (Texts(1, 32), Texts(1, 128), Texts(1, 512), Sentences(32), Texts(1, 2048), Texts(1, 8192)),
        task="embedding",
        calibration_samples=8,
    ),
    "deberta": Reference(
        "DeBERTa-v3-small's shape",
        seeded.save_deberta,
        (Texts(1, 32), Texts(1, 128), Texts(1, 384), Sentences(32)),
        calibration_samples=8,
    ),
    "resnet": _image_classifier("ResNet-50", "microsoft/resnet-50", has_attention=False, samples=63),
    "mobilenet": _image_classifier("MobileNetV2", seeded.save_mobilenet, has_attention=False, samples=63),
    "vit": _image_classifier("ViT-B/16", "google/vit-base-patch16-224", has_attention=True, samples=16),
    "e5": Reference("e5-small-v2", "intfloat/e5-small-v2"),
    "reranker": Reference(
        "reranker",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        loader="AutoModelForSequenceClassification",
        inputs=("input_ids", "attention_mask", "token_type_ids"),
        outputs=("logits",),
        calibration_fields=("question", "context"),
    ),
    "sst2": Reference(
        "DistilBERT on SST-2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        loader="AutoModelForSequenceClassification",
        outputs=("logits",),
    ),
    "mpnet": Reference("MPNet", "sentence-transformers/all-mpnet-base-v2"),
    "gpt2": Reference("GPT-2", "openai-community/gpt2", loader="AutoModelForCausalLM", outputs=("logits",)),
    "smollm2": Reference("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "llama-1b": Reference("Llama 3.2 1B's shape", seeded.save_llama, rounding="nearest"),
    "flan-t5": Reference("FLAN-T5-small", "google/flan-t5-small"),
    "t5": Reference("T5-small's encoder", "google-t5/t5-small"),
    "dinov2": Reference("DINOv2-small", "facebook/dinov2-small"),
}

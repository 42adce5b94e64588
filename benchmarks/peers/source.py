"""A reference model in PyTorch, from which the peers are built.

PyTorch and transformers are imported on first use, since most engines' processes need neither.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.catalogue import CATALOGUE
from benchmarks.models import Setup, spread
from octavo.graph.ir import Array

Batch = dict[str, Array]


class Source:
    def __init__(self, name: str, setup: Setup) -> None:
        self.name, self.reference, self.setup = name, CATALOGUE[name], setup
        self.location = setup.location(name)
        self.folder = setup.cache / "peers" / name

    @functools.cached_property
    def config(self) -> Any:
        return self._pretrained("AutoConfig")

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self._pretrained("AutoTokenizer")

    @functools.cached_property
    def processor(self) -> Any:
        return self._pretrained("AutoImageProcessor")

    @functools.cached_property
    def calibration(self) -> list[Batch]:
        count, fields = self.reference.calibration_samples, self.reference.calibration_fields
        if self.reference.is_vision:
            return [self.pixels([path]) for path in spread(self.setup.calibration_images(), count)]
        rows = spread(self.setup.rows(self.reference.calibration_set), count)
        return [self.encode(*([row[field]] for field in fields), max_length=384) for row in rows]

    def encode(self, *texts: list[str], max_length: int = 512) -> Batch:
        encoded = self.tokenizer(*texts, padding=True, truncation=True, max_length=max_length, return_tensors="np")
        return {name: encoded[name].astype(np.int64) for name in self.reference.inputs}

    def pixels(self, paths: list[str]) -> Batch:
        images = [Image.open(path).convert("RGB") for path in paths]
        return {"pixel_values": np.asarray(self.processor(images, return_tensors="np")["pixel_values"], np.float32)}

    def model(self, **options: Any) -> Any:
        return self._pretrained(self.reference.loader, **options).eval()

    def positional(self, **options: Any) -> Any:
        """Exporters want plain tensors in and out."""
        import torch

        model, inputs, outputs = self.model(**options), self.reference.inputs, self.reference.outputs

        class Positional(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                result = self.model(**dict(zip(inputs, tensors, strict=True)))
                return tuple(result[name] for name in outputs)

        return Positional().eval()

    def example(self) -> tuple[Any, ...]:
        """What exporters trace. The text is padded, or they would leave the mask out."""
        import torch

        if self.reference.is_vision:
            return (torch.zeros(2, 3, 224, 224),)
        return tuple(map(torch.from_numpy, self.encode(["a short line", "and a longer line than that"]).values()))

    def save_encoder(self, folder: str) -> None:
        """Without its head, for the converters that read a folder."""
        self.model().base_model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _pretrained(self, loader: str, **options: Any) -> Any:
        import transformers

        transformers.utils.logging.disable_progress_bar()
        return getattr(transformers, loader).from_pretrained(self.location, **options)

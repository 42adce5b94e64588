"""Reads how a model's images are prepared, from a transformers image processor or from timm's settings."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import transformers

from octavo.errors import OctavoError, first_line
from octavo.interop.huggingface.repository import Repository
from octavo.interop.imported import JOINT_PROCESSOR_FILE, PROCESSOR_FILE
from octavo.storage.image_settings import RESAMPLINGS, Preparation
from octavo.tasks.images import prepare

_WAY_OUT = "To prepare images yourself and use run, compile the loaded model, or a folder without that processor."
_PROBES = ((301, 419), (523, 266), (45, 60))  # heights and widths
_CONVNEXT_WARPS_FROM = 384


def find_preparation(repository: Repository, channels: int = 3, folder: str = "") -> Preparation | None:
    if timm_settings := (repository.settings("config.json") or {}).get("pretrained_cfg"):
        return _from_timm(timm_settings)
    own, joint = (posixpath.join(folder, file) for file in (PROCESSOR_FILE, JOINT_PROCESSOR_FILE))
    if not (repository.path(own) or "image_processor" in (repository.settings(joint) or {})):
        return None
    return _from_processor(load_processor(repository, folder), channels)


def load_processor(repository: Repository, folder: str) -> Any:
    """transformers' image processor in Pillow, which Octavo follows."""
    return repository.load(transformers.AutoImageProcessor, "image processor", backend="pil", subfolder=folder)


def load_preparation(source: Any, trust_remote_code: bool, channels: int = 3) -> Preparation:
    """The image preparation of a hub name, a folder or a processor object."""
    if not isinstance(source, str | os.PathLike):
        return _from_processor(getattr(source, "image_processor", source), channels)
    found = find_preparation(Repository(os.path.expanduser(source), trust_remote_code=trust_remote_code), channels)
    if found is None:
        raise OctavoError(f"found no {PROCESSOR_FILE} in {os.fspath(source)!r}")
    return found


def _from_timm(settings: Mapping[str, Any]) -> Preparation:
    """The preparation of timm's evaluation transform, at the size that the model was trained on."""
    try:
        _, *size = map(int, settings["input_size"])
        mode, larger = (
            settings.get("crop_mode") or "center",
            [int(n / (settings.get("crop_pct") or 0.875)) for n in size],
        )
        if mode != "squash" and (mode != "center" or size[0] != size[1]):
            raise OctavoError(f"Octavo lacks timm's crop_mode {mode!r} for the size {size}. {_WAY_OUT}")
        mean, std = (tuple(map(float, settings[key])) for key in ("mean", "std"))
        resize = tuple(larger if mode == "squash" else larger[:1])
        resample = settings.get("interpolation", "bicubic")
        return Preparation(tuple(size), resize, resample, 1 / 255, mean, std, rounds_margins=True)
    except (KeyError, TypeError, ValueError) as error:
        raise OctavoError(f"cannot read pretrained_cfg in timm's config.json: {error!r}") from error


def _from_processor(processor: Any, channels: int) -> Preparation:
    """The preparation that a processor's settings describe, tried against it, since a processor is code."""
    if not isinstance(processor, transformers.BaseImageProcessor):
        raise OctavoError(
            f"image_processor must be a name, a folder or a transformers image processor: {processor!r:.60}"
        )
    fields, name = processor.to_dict(), type(processor).__name__
    try:
        preparation = _read_fields(fields, name, channels)
        agrees = all(_agree(processor, preparation, size) for size in _PROBES)
    except Exception as error:
        raise OctavoError(f"Octavo cannot prepare images as {name} does: {first_line(error)}. {_WAY_OUT}") from error
    if not agrees:
        steps = ", ".join(key for key, on in fields.items() if on is True)
        raise OctavoError(f"{name} ({steps}) does more to an image than Octavo can ({preparation}). {_WAY_OUT}")
    return preparation


def _edges(size: Any) -> tuple[int, ...]:
    given = {key: edge for key, edge in dict(size).items() if edge is not None}
    for keys in (("height", "width"), ("shortest_edge",)):
        if given.keys() == set(keys):
            return tuple(int(given[key]) for key in keys)
    raise ValueError(f"it has the size {given}")


def _read_fields(fields: Mapping[str, Any], name: str, channels: int) -> Preparation:
    resize = _edges(fields["size"]) if fields.get("do_resize") else ()
    size = _edges(fields["crop_size"]) if fields.get("do_center_crop") else resize
    share = 224 / 256 if name.startswith("Levit") else fields.get("crop_pct")  # of the resized image that is kept
    if name.startswith("ConvNext") and len(resize) == 1:
        size = size * 2 if len(size) == 1 else size
        resize, share = (resize * 2, None) if resize[0] >= _CONVNEXT_WARPS_FROM else (resize, share)
    if share and len(set(resize)) == 1:
        resize = (int(resize[0] / share),)
    if len(size) != 2:
        raise ValueError("its images do not all come out at one size")

    def per_channel(key: str, neutral: float) -> tuple[float, ...]:
        values = np.ravel(fields[key] if fields.get("do_normalize") else neutral).astype(float).tolist()
        return tuple(values * channels if len(values) == 1 else values)

    return Preparation(
        size,
        resize,
        "bilinear" if fields.get("resample") is None else RESAMPLINGS[int(fields["resample"])],
        float(fields["rescale_factor"]) if fields.get("do_rescale") else 1.0,
        per_channel("image_mean", 0),
        per_channel("image_std", 1),
        on_white=bool(fields.get("do_convert_rgb")),
        reverses_channels=bool(fields.get("do_flip_channel_order")),
    )


def _agree(processor: Any, preparation: Preparation, size: tuple[int, int]) -> bool:
    """Whether both prepare noise alike, which shows any shift or filter. torchvision rounds a few pixels apart."""
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    image = PIL.Image.fromarray(noise if preparation.shape[0] == 3 else noise[..., 0])
    ours, theirs = prepare(image, preparation), np.asarray(processor(image)["pixel_values"][0])
    level = abs(preparation.scale / max(preparation.std))
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).mean() < level / 3)

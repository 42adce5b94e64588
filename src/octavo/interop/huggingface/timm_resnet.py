"""Builds timm's plain ResNets without timm. They are transformers' ResNet under other names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from octavo.errors import OctavoError, first_line
from octavo.interop.huggingface.repository import Repository

_PLAIN = ("resnet18", "resnet26", "resnet34", "resnet50", "resnet101", "resnet152")
_STAGES = range(1, 5)
_PARTS = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}


def timm_works() -> bool:
    try:
        import timm  # noqa: F401
    except Exception:  # it imports torchvision, which raises other errors beside a torch that it was not built for
        return False
    return True


def build_resnet(repository: Repository, fields: Mapping[str, Any], with_head: bool) -> Any:
    """The ResNet that the fields of timm's config.json describe."""
    architecture = fields.get("architecture")
    if architecture not in _PLAIN or fields.get("model_args") or fields.get("global_pool", "avg") != "avg":
        raise OctavoError(
            f"{repository.name} is timm's {architecture}, and timm cannot be imported. Install timm, with the "
            f"torchvision that suits your torch. Without it, Octavo builds only a plain {', '.join(_PLAIN)}."
        )
    weights = repository.weights()
    try:
        model = _empty_resnet(weights, fields.get("label_names") or (), with_head)
        kept = {name: tensor for name, tensor in weights.items() if with_head or not name.startswith("fc.")}
        prefix = "" if with_head else "resnet."
        model.load_state_dict({_renamed(name).removeprefix(prefix): tensor for name, tensor in kept.items()})
    except (KeyError, ValueError, RuntimeError) as error:
        raise OctavoError(
            f"the weights of {repository.name} are not a {architecture}'s: {first_line(error)}"
        ) from error
    return model.eval()


def _empty_resnet(weights: Mapping[str, Any], names: Any, with_head: bool) -> Any:
    last = "conv3" if "layer1.0.conv3.weight" in weights else "conv2"
    config = transformers.ResNetConfig(
        num_channels=weights["conv1.weight"].shape[1],
        embedding_size=len(weights["conv1.weight"]),
        hidden_sizes=[len(weights[f"layer{stage}.0.{last}.weight"]) for stage in _STAGES],
        depths=[
            len({name.split(".")[1] for name in weights if name.startswith(f"layer{stage}.")}) for stage in _STAGES
        ],
        layer_type="bottleneck" if last == "conv3" else "basic",
    )
    if with_head:
        config.num_labels = len(weights["fc.weight"])
        if len(names) == config.num_labels:
            config.id2label = dict(enumerate(names))
    with torch.random.fork_rng([]):  # the caller's random numbers stay as they were
        return (transformers.ResNetForImageClassification if with_head else transformers.ResNetModel)(config)


def _renamed(name: str) -> str:
    path, _, tensor = name.rpartition(".")
    if path == "fc":
        return f"classifier.1.{tensor}"
    if path in ("conv1", "bn1"):
        return f"resnet.embedder.embedder.{_PARTS[path[:-1]]}.{tensor}"
    found = re.fullmatch(r"layer(\d)\.(\d+)\.(?:(conv|bn)(\d)|downsample\.([01]))", path)
    if found is None:
        raise ValueError(f"it has {name}")
    stage, block, kind, place, shortcut = found.groups()
    within = f"layer.{int(place) - 1}.{_PARTS[kind]}" if kind else f"shortcut.{_PARTS[shortcut]}"
    return f"resnet.encoder.stages.{int(stage) - 1}.layers.{block}.{within}.{tensor}"

"""Masks that zero the entries of a weight that matter least: by their size, or with data, by the layer's output."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from octavo.errors import OctavoError, did_you_mean
from octavo.graph.ir import Array
from octavo.quantization.second_order import Factor, Keeps, damping, thinned

_DMX_ALIASES = {f"BTK8_{kept}_{end}": f"{kept}:8" for kept in (2, 4) for end in ("LD", "FD")}


@dataclass(frozen=True)
class Runs:
    """N:M sparsity: keeps the largest `kept` of each `run` along an axis of a matrix, where 1 is its inputs."""

    kept: int
    run: int
    axis: int = 1

    def __str__(self) -> str:
        return f"{self.kept}:{self.run}" if self.axis else f"BTOPK{{{self.kept}:{self.run},0}}(U)"

    def keeps(self, weight: Array) -> Array:
        along = np.moveaxis(weight, self.axis, -1)
        if along.shape[-1] % self.run:
            raise OctavoError(f"the mask {self} needs a multiple of {self.run} weights a row, not {along.shape[-1]}")
        kept = _largest(np.abs(along).reshape(-1, self.run), self.kept)
        return np.moveaxis(kept.reshape(along.shape), -1, self.axis)


@dataclass(frozen=True)
class Share:
    """Unstructured sparsity: keeps the largest `density` of the whole matrix."""

    density: float

    def __str__(self) -> str:
        return "DENSE" if self.density == 1 else f"topk:{self.density}"

    def keeps(self, weight: Array) -> Array:
        return _largest(np.abs(weight).reshape(1, -1), round(weight.size * self.density)).reshape(weight.shape)


Mask = Runs | Share
DENSE = Share(1.0)


def _largest(scores: Array, count: int) -> Array:
    """Marks the `count` highest scores in each row. Of equal ones, the later are kept."""
    kept = np.ones(scores.shape, bool)
    np.put_along_axis(kept, np.argsort(scores, axis=1, kind="stable")[:, : scores.shape[1] - count], False, axis=1)
    return kept


def rising(mask: Mask) -> Keeps:
    """The mask as ADMM applies it. Until it has fully risen, the best of those that it would remove stay too."""

    def keeps(worth: Array, risen: float) -> Array:
        kept = mask.keeps(worth)
        return kept if risen == 1 or kept.all() else kept | (worth > np.quantile(worth[~kept], risen))

    return keeps


def corrected(weight: Array, mask: Mask, hessian: Array, tokens: int) -> Array:
    """The masked weight that best keeps a layer's output. `hessian` is XᵀX over `tokens` rows of its input."""
    inputs = Factor(np, (hessian + np.diag(damping(hessian.diagonal(), tokens))).astype(np.float32))
    return thinned(weight, inputs, Factor(np, np.ones(len(weight), np.float32)), rising(mask))


def parse_mask(given: object) -> Mask:
    if isinstance(given, Runs | Share):
        return given
    text = _DMX_ALIASES.get(str(given), str(given)).replace(" ", "")
    if text.upper() == "DENSE":
        return DENSE
    runs, share = r"([0-9]{1,6}):([0-9]{1,6})", r"([0-9]*\.?[0-9]+(?:e-[0-9]+)?)"
    if found := re.fullmatch(rf"{runs}()", text) or re.fullmatch(rf"BTOPK\{{{runs},(-[12]|[01])\}}\([UM]\)", text):
        if not 1 <= int(found[1]) <= int(found[2]):
            raise OctavoError(f"the mask {text!r} must keep from 1 to all of each run, as '2:4' does")
        return Runs(int(found[1]), int(found[2]), int(found[3] or 1) % 2)
    if found := re.fullmatch(rf"topk:{share}", text) or re.fullmatch(rf"TOPK\{{{share}\}}\([UM]\)", text):
        if not 0 < float(found[1]) <= 1:
            raise OctavoError(f"the mask {text!r} must keep a share above 0 and at most 1, as 'topk:0.25' does")
        return Share(float(found[1]))
    hint = did_you_mean(text, ["2:4", "topk:0.5", "DENSE", "BTOPK{2:4,-1}(U)", "TOPK{0.5}(U)", *_DMX_ALIASES])
    raise OctavoError(
        f"cannot read the mask {given!r:.60}.{hint} Write N:M, as in '2:4', or a share, as in 'topk:0.5'."
    )

"""Comparisons and inputs that many tests share."""

import json

import numpy as np

from octavo.model import entry_of


def assert_close(ours, theirs, share=1e-4):
    """Within a share of the reference's range."""
    theirs = theirs.detach().numpy() if hasattr(theirs, "detach") else np.asarray(theirs)
    assert np.shape(ours) == theirs.shape
    finite = theirs[np.isfinite(theirs)].astype(np.float64)
    extent = max(finite.max(initial=0) - finite.min(initial=0), 1e-3)
    np.testing.assert_allclose(np.asarray(ours, np.float64), theirs, rtol=0, atol=share * extent)


def assert_same_bits(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert_same_bits(ours[name], theirs[name])
        return
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert ours.tobytes() == theirs.tobytes(), f"differ by up to {np.abs(ours - theirs).max()}"


def decibels(ours, theirs):
    theirs = np.asarray(theirs, np.float64)
    return 10 * np.log10(np.square(theirs).sum() / (np.square(ours - theirs).sum() + 1e-60))


def padded_tokens(lengths, width=None, vocabulary=90, seed=0):
    """Right-padded rows, with random valid ids under the mask too."""
    mask = (np.arange(width or max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"input_ids": np.random.default_rng(seed).integers(5, vocabulary, mask.shape), "attention_mask": mask}


def run_torch(module, inputs):
    import torch  # here, so that the fuzzers start without it

    with torch.no_grad():
        return module(**{name: torch.as_tensor(array) for name, array in inputs.items()})


def plan_of(model):
    return entry_of(model).plan.lowered


def kinds(model):
    return [node.kind for node in model.graph.nodes]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def from_lines(text):
    return list(map(json.loads, text.splitlines()))

"""PyTorch's OpInfo samples as cases: each is compiled in float, run, and compared with PyTorch."""

import functools
import re
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree

import octavo

SAMPLES_EACH = 3
RIGHT, REFUSED, WRONG, CRASHED = "right", "refused", "wrong", "crashed"
FAULTS = (WRONG, CRASHED)

_LOSS = r".*(_loss|cross_entropy|kl_div).*"
_TRAINING = r".*(_backward.*|dropout.*)|_batch_norm_with_update"
_RANDOM = r"rand.*|bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal.*|uniform"
_RANDOM_INSIDE = r".*(rrelu|_lowrank|fractional_max_pool.d)"
_NEEDS_A_GPU = r"jiterator.*"
_OUTSIDE_TENSOR = r"(new_)?empty.*|resize_(as_)?|as_strided.partial_views"  # these read memory that no input gives
_LEFT_OUT = re.compile("|".join([_LOSS, _TRAINING, _RANDOM, _RANDOM_INSIDE, _OUTSIDE_TENSOR, _NEEDS_A_GPU]))


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


class Case(torch.nn.Module):
    """One sample of an operator, as a module whose inputs are the sample's tensors."""

    def __init__(self, function, sample):
        super().__init__()
        self.function = function
        self.leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.places = [place for place, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)]
        self.example = tuple(self.leaves[place].contiguous().clone() for place in self.places) or (torch.zeros(1),)

    def forward(self, *tensors):
        given = dict(zip(self.places, tensors, strict=False))
        leaves = [given.get(place, leaf) for place, leaf in enumerate(self.leaves)]
        arguments, options = pytree.tree_unflatten(leaves, self.structure)
        return [leaf for leaf in pytree.tree_leaves(self.function(*arguments, **options)) if torch.is_tensor(leaf)]

    def expected(self):
        return self(*(tensor.clone() for tensor in self.example))


@functools.cache
def operators():
    """The operators that take float32 on a CPU, by name."""
    # The import takes seconds, and would freeze PyTorch's backend flags for the tests that follow.
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return {
        op.full_name: op
        for op in op_db
        if torch.float32 in op.supported_dtypes("cpu") and not _LEFT_OUT.fullmatch(op.full_name)
    }


def cases(name):
    """A few samples, spread evenly over those whose inputs and results are dense tensors of real numbers."""
    op, usable = operators()[name], []
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        for sample in op.sample_inputs("cpu", torch.float32):
            tensors = [x for x in pytree.tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(x)]
            if all(map(_is_plain, tensors)) and (results := (case := Case(op.op, sample)).expected()):
                usable += [case] if all(map(_is_plain, results)) else []
    places = np.linspace(0, len(usable) - 1, min(len(usable), SAMPLES_EACH)).round().astype(int)
    return [usable[place] for place in places]


def _is_plain(tensor):
    return tensor.layout == torch.strided and not tensor.is_complex()


def outcome_of(case):
    with warnings.catch_warnings(action="ignore"):
        expected = case.expected()
        try:
            found = octavo.compile(case, case.example, recipe="float", dynamic_shapes={}).run(case.example)
        except Exception as error:
            return Outcome(CRASHED if _is_crash(error) else REFUSED, "".join(traceback.format_exception(error)))
    try:
        for ours, theirs in zip(found.values(), expected, strict=True):
            theirs = (theirs.double() if theirs.is_floating_point() else theirs).detach().numpy()
            assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind.replace("u", "i"))
            np.testing.assert_allclose(ours, theirs, rtol=1e-4 * (ours.dtype.kind == "f"), atol=1e-4)
    except (AssertionError, ValueError):
        return Outcome(WRONG, traceback.format_exc())
    return Outcome(RIGHT)


def _is_crash(error):
    """Whether it is anything but an OctavoError, or one that only wraps a fault in Octavo's own code."""
    cause = error.__cause__
    if not isinstance(error, octavo.OctavoError) or cause is None:
        return not isinstance(error, octavo.OctavoError)
    frames = traceback.extract_tb(cause.__traceback__)
    return Path(frames[-1].filename).is_relative_to(Path(octavo.__file__).parent) and _is_crash(cause)

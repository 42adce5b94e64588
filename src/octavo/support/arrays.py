"""Reads what a caller passes as an array, without importing PyTorch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_numpy(given: Any) -> NDArray[Any]:
    """`np.asarray` that takes any torch tensor too. Narrow floats become float32, since NumPy has no bfloat16."""
    if hasattr(given, "detach"):
        given = given.detach().cpu()
        given = (given.float() if given.is_floating_point() and given.element_size() < 4 else given).numpy()
    return np.asarray(given)

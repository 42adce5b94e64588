"""Small conversions of arrays and batches, which do not import PyTorch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_numpy(given: Any) -> NDArray[Any]:
    """`np.asarray` that takes any torch tensor too. Narrow floats become float32, since NumPy has no bfloat16."""
    if hasattr(given, "detach"):
        given = given.detach().cpu()
        given = (given.float() if given.is_floating_point() and given.element_size() < 4 else given).numpy()
    return np.asarray(given)


def single_rows(batch: Mapping[str, NDArray[Any]]) -> list[dict[str, NDArray[Any]]]:
    """A batch of named inputs, split into batches of one row."""
    count = len(next(iter(batch.values())))
    return [{name: array[row : row + 1] for name, array in batch.items()} for row in range(count)]

"""Synthetic images, for when the user gives no data."""

from __future__ import annotations

import numpy as np

from octavo.graph.ir import Array


def made_up_image(seed: int, height: int, width: int) -> Array:
    """A synthetic image with a photograph's statistics, as [height, width, 3] bytes: shaded discs that overlap.

    This is the "dead leaves" model. A density of radii that falls with their cube makes it alike at every scale.
    An odd seed gives few discs and little grain, like a photograph that is mostly sky or wall. A vision transformer is
    at its most sensitive on such flat patches, whose error its first norm magnifies.
    """
    discs, grain = (40, 0.5) if seed % 2 else (600, 4)
    random = np.random.default_rng(seed)
    rows, columns = np.ogrid[:height, :width]
    pixels = np.full((height, width, 3), random.uniform(60, 200))
    least, most = max(height, width) / 40, max(height, width) / 2
    for radius in random.uniform(most**-2, least**-2, discs) ** -0.5:
        y, x = random.uniform(0, (height, width))
        box = tuple(slice(max(0, int(centre - radius)), int(centre + radius) + 1) for centre in (y, x))
        down, across = (rows[box[0]] - y) / radius, (columns[:, box[1]] - x) / radius
        shade = down * random.normal(0, 15) + across * random.normal(0, 15)
        colour = random.normal(115, 50) + random.normal(0, 20, 3)
        pixels[box] = np.where((down**2 + across**2 <= 1)[..., None], shade[..., None] + colour, pixels[box])
    return np.clip(pixels + random.normal(0, grain, (height, width, 1)), 0, 255).astype(np.uint8)

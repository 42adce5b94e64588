"""What to tell the user of a model that is far from its source: only what would help this model with this recipe."""

from __future__ import annotations

import json

from octavo.compiler.remedies import Remedied
from octavo.data.samples import Samples
from octavo.quantization.bases import BASES
from octavo.quantization.recipe import Recipe, uses_gptq

_NAMED_MODULES = 4
_MUCH_CLIPPING = 1e-3


def advice_for(recipe: Recipe, remedied: Remedied, samples: Samples) -> str:
    quantized, integers = remedied.quantized, BASES[recipe.base].integers
    graph, found = quantized.graph, []
    ruled = [node for node in graph.nodes if node.casts and node.name not in quantized.tentative]
    if any(rule.slots or rule.mask for rule in recipe.rules) and (ruled or any(rule.mask for rule in recipe.rules)):
        found.append("The recipe's own rules always stand: `octavo compare` shows which of their layers lose most.")
    if integers is None:
        return " ".join(found) or 'Use a recipe with more bits, such as "float".'
    if culprit := remedied.too_costly:
        modules = list(dict.fromkeys(node.origin.module for node in culprit.nodes if node.origin.module))
        rule = {"module": modules, "family": sorted({node.op for node in culprit.nodes}), "keep_float": True}
        named = f"The rule {json.dumps(rule)}" if 0 < len(modules) <= _NAMED_MODULES else None
        run = f"Keeping the {culprit.nodes[0].op} layers from {modules[0]} to {modules[-1]} in float" if modules else ""
        if named or run:
            found.append(f"{named or run} would gain the worst items {culprit.gain:.0f} dB, and cost time.")
    if not samples.has_text_or_data:
        found.append("Give calibration data like your real inputs: without it, layers are not smoothed.")
    elif integers.activations.is_static:
        clips = max(quantized.clipped.values(), default=0) > _MUCH_CLIPPING
        found.append(
            f'Static scales {"clip" if clips else "are coarse for"} this model. "int8" finds one for each token.'
        )
    if integers.weights.grid.bits < 8:
        found.append('"int8" has some 20 dB less noise, in under twice the size.')
    elif samples.has_text_or_data and not (remedied.took_care or uses_gptq(recipe)):
        found.append(
            'The rule {"family": "linear", "rounding": "gptq"} lowers the noise, and costs only compiling time.'
        )
    found.append('`octavo tune` finds the fewest layers to keep in float for a budget, and "float16" is near exact.')
    return " ".join(found)

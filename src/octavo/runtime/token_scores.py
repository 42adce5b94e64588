"""Ranks, normalizes and draws from one row of float32 scores, with the same result on every CPU.

native/steps/sampling.h describes each. A NaN raises `ScoresError`, as does normalizing or drawing with no token left.
"""

from __future__ import annotations

from octavo import _core

ScoresError, Sampling = _core.RunError, _core.Sampling
top_tokens, log_sum_exp, draw_token = _core.top_tokens, _core.log_sum_exp, _core.draw_token

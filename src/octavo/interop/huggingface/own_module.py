"""The base of the modules that Octavo puts together itself, for what transformers has no class for."""

from __future__ import annotations

import torch


class OwnModule(torch.nn.Module):  # type: ignore[misc]
    def example(self) -> dict[str, torch.Tensor]:
        """Inputs to trace it with. Most take text."""
        ids = torch.zeros(2, 7, dtype=torch.int64)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

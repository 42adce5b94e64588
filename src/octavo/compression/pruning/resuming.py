"""The checkpoint from which an interrupted job goes on."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from octavo.errors import OctavoError, first_line
from octavo.support.atomic import replacing


@dataclass(frozen=True)
class SavedState:
    """A checkpoint file. `identity` holds all that must be the same for a job to go on from it."""

    path: Path
    identity: dict[str, Any]

    def save(self, state: dict[str, Any]) -> None:
        with replacing(self.path) as temporary:
            try:
                torch.save({"identity": self.identity, **state}, temporary)
            except RuntimeError as error:  # how PyTorch reports a full disk
                raise OSError(first_line(error)) from error

    def load(self, device: Any) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            state = torch.load(self.path, map_location=device, weights_only=True)
            changed = [name for name, value in self.identity.items() if state["identity"][name] != value]
        except Exception as error:
            raise OctavoError(f"the checkpoint {self.path} cannot be read. Delete it to start again.") from error
        if changed:
            raise OctavoError(
                f"the checkpoint {self.path} is of a job with a different {' and '.join(changed)}. "
                "Delete it to start again, or choose another folder."
            )
        return state

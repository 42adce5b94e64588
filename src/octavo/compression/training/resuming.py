"""The checkpoint from which an interrupted job goes on."""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Array
from octavo.support.atomic import replacing

State = dict[str, Any]  # of tensors and plain values

_SECONDS_BETWEEN_SAVES = 60
_IDENTITY, SURVEY = "job", "survey"


class SavedWork:
    """A folder with a file for each stage. It also keeps a search's candidates out of memory."""

    def __init__(self, folder: Path, device: torch.device, lasts: bool) -> None:
        self._folder, self._device, self._lasts = folder, device, lasts
        self._unsaved: dict[str, Callable[[], State]] = {}
        self._last_save = time.monotonic()
        self.was_resumed = False

    def load(self, stage: str) -> State | None:
        try:
            return torch.load(self._folder / stage, map_location=self._device, weights_only=True)
        except FileNotFoundError:
            return None
        except Exception as error:
            raise OctavoError(f"the checkpoint {self._folder} cannot be read. Delete it to start again.") from error

    def save(self, stage: str, state: State) -> None:
        self._unsaved.pop(stage, None)
        with replacing(self._folder / stage) as temporary, temporary.open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # how PyTorch reports a full disk
                raise OSError(first_line(error)) from error
        self._last_save = time.monotonic()

    def note(self, stage: str, state: Callable[[], State]) -> None:
        """Saves a stage's state now and then, and on Ctrl-C."""
        if self._lasts:
            self._unsaved[stage] = state
            if time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES:
                self.flush()

    def discard(self, stage: str) -> None:
        self._unsaved.pop(stage, None)
        (self._folder / stage).unlink(missing_ok=True)

    def flush(self) -> None:
        for stage, state in list(self._unsaved.items()):
            self.save(stage, state())

    def check(self, identity: State) -> None:
        """Starts the checkpoint, or refuses one that is another job's.

        `identity` holds all that must be the same for a job to go on.
        """
        known = self.load(_IDENTITY)
        changed = [name for name, value in identity.items() if known and known.get(name) != value]
        if changed and {file.name for file in self._folder.iterdir()} <= {_IDENTITY, SURVEY}:
            # All that a mistaken command leaves, so the corrected one need not stop for it.
            self.discard(SURVEY)
            self.discard(_IDENTITY)
            known = None
        self.was_resumed = known is not None
        if known is None:
            if self._folder.exists() and any(self._folder.iterdir()):
                raise OctavoError(
                    f"{self._folder} is in the way of this job's checkpoint. Move it, or name another output."
                )
            self._folder.mkdir(exist_ok=True)
            self.save(_IDENTITY, identity)
        elif changed:
            raise OctavoError(
                f"the checkpoint {self._folder} is of a job with a different {' and '.join(changed)}. "
                "Delete it to start again, or name another output."
            )


@contextlib.contextmanager
def saved_work(folder: Path | None, identity: State, device: torch.device) -> Iterator[SavedWork]:
    """Opens a job's checkpoint. With no folder, the work lasts only as long as this context."""
    with contextlib.ExitStack() as stack:
        place = folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="octavo-")))
        saved = SavedWork(place, device, lasts=folder is not None)
        saved.check(identity)
        try:
            yield saved
        except KeyboardInterrupt:
            saved.flush()
            raise


def digest(arrays: Iterable[Array], text: str = "") -> str:
    found = hashlib.sha256(ascii(text).encode())
    for array in arrays:
        found.update(array.tobytes())
    return found.hexdigest()


def as_tensors(arrays: Mapping[str, Array]) -> State:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def as_arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}

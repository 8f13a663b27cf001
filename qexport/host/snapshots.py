"""The state of a long stage, stored now and then, so that a run that was killed can go on."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import torch

from qexport.host.cache import Entry

FILE = "snapshot.pt"
EVERY_SECONDS = 20


class Snapshots:
    def __init__(self, entry: Entry, before_storing: Callable[[], None] = lambda: None) -> None:
        self._entry, self._before_storing, self._stored = entry, before_storing, monotonic()

    def latest(self) -> Any:
        """None if there is none. Only its owner can write to the cache, and an entry's key covers the code."""
        return torch.load(self._entry.folder / FILE, weights_only=False) if self._entry.has(FILE) else None

    def offer(self, state: object) -> None:
        if monotonic() - self._stored >= EVERY_SECONDS:
            self._before_storing()
            with self._entry.writing(FILE) as path, path.open("wb") as file:
                torch.save(state, file)
            self._stored = monotonic()

    def discard(self) -> None:
        self._entry.discard(FILE)

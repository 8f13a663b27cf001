"""The state of a long stage, stored now and then, so that a run that was killed can go on."""

import pickle
from collections.abc import Callable
from time import monotonic
from typing import Any

from qexport.host.cache import Entry

FILE = "snapshot.pickle"
EVERY_SECONDS = 20


class Snapshots:
    def __init__(self, entry: Entry, before_storing: Callable[[], None]) -> None:
        self._entry, self._before_storing, self._stored = entry, before_storing, monotonic()

    def latest(self) -> Any:
        """None if there is none. Only its owner can write to the cache, and an entry's key covers the code."""
        if not self._entry.has(FILE):
            return None
        with (self._entry.folder / FILE).open("rb") as file:
            return pickle.load(file)

    def offer(self, state: object) -> None:
        if monotonic() - self._stored >= EVERY_SECONDS:
            self._before_storing()
            with self._entry.writing(FILE) as path, path.open("wb") as file:
                pickle.dump(state, file)
            self._stored = monotonic()

    def discard(self) -> None:
        self._entry.discard(FILE)

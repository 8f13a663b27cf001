"""What a release needs of the place that it is written to."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from qexport.bundle.release.index import Index, ReleasedFile
from qexport.events import Reporter


class Upload(NamedTuple):
    source: Path
    file: ReleasedFile


class Overtaken(Exception):
    """Another publisher changed the target first. Nothing is lost, and the work can start again."""


class Store(ABC):
    """Its other methods work only while it is `opened`."""

    @abstractmethod
    def opened(self, report: Reporter) -> AbstractContextManager[None]:
        """Makes the target if need be, and turns its failures into qexport's errors."""

    @abstractmethod
    def read_index(self) -> Index:
        """An empty one if there is none. Raises InputError for one that is not qexport's."""

    @abstractmethod
    def holds(self, file: ReleasedFile) -> bool:
        """By its content."""

    @abstractmethod
    def add(self, uploads: list[Upload], report: Reporter) -> None:
        """Returns only once the target holds every file."""

    @abstractmethod
    def write_index(self, index: Index) -> None:
        """In one step, and only over the index that was read last."""

"""What long-running work tells its caller."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

QUANTIZE = "Quantize"  # the stage by whose pace the time left is corrected


@dataclass(frozen=True)
class Progress:
    """Sent when a stage starts, as it advances, and with `finished` set when it ends."""

    stage: str
    done: int = 0
    total: int = 0  # 0 where the length is not known
    finished: bool = False
    cached: bool = False  # the stage finished without work
    quantized: bool = False  # the export's quantization is in the cache by now, for others to use
    uneven: bool = False  # its steps differ too much in length to tell the time left


@dataclass(frozen=True)
class Notice:
    """A line that the user should see."""

    text: str


@dataclass(frozen=True)
class Generated:
    """The next piece of an answer."""

    text: str


Event = Progress | Notice | Generated
Listener = Callable[[Event], None]
Advance = Callable[[int, int], None]  # done, total


def ignore(event: Event) -> None:
    pass


@dataclass(frozen=True)
class Reporter:
    """The `Advance` of one stage, with the listener for whatever else it has to say."""

    listener: Listener
    stage: str

    def __call__(self, done: int, total: int) -> None:
        self.listener(Progress(self.stage, done, total))


@contextmanager
def stage(listener: Listener, name: str) -> Iterator[Reporter]:
    listener(Progress(name))
    yield Reporter(listener, name)
    listener(Progress(name, finished=True))

import pytest

from qexport.commands import progress
from qexport.events import Progress
from qexport.plan.estimates import Estimates

PREDICTED = Estimates.model_construct(seconds=70, quantizing_seconds=20)


@pytest.fixture
def at(monkeypatch):
    """Sends an event at a time, and returns what the countdown then says."""
    clock = [100]
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])
    countdown, paces = progress.Countdown(PREDICTED), {}

    def send(seconds, event):
        clock[0] = 100 + seconds
        pace = paces.setdefault(event.stage, progress.Pace(event))
        pace.follow(event)
        countdown.follow(pace, event)
        return str(countdown)

    return send


def test_a_slow_host_lengthens_the_stages_to_come(at):
    assert at(10, Progress("Quantize", 0, 10)) == "About 60 s left in all"
    # Quantizing will take 80 s for 20, so the other 40 s count twice.
    assert at(74, Progress("Quantize", 8, 10)) == "About 2 min left in all"
    assert at(90, Progress("Quantize", finished=True)) == "About 80 s left in all"
    assert at(160, Progress("Compile", 1, 2)) == "About 10 s left in all"
    assert at(171, Progress("Compile", 2, 2)) == "This takes longer than predicted"


def test_a_cached_quantization_takes_no_time(at):
    at(10, Progress("Quantize", finished=True, cached=True))
    assert at(10, Progress("Compile")) == "About 40 s left in all"

import pytest

from qexport.commands import progress
from qexport.events import Progress
from qexport.host.stages import Stages
from qexport.host.tasks import Task
from qexport.plan.estimates import Estimates

PREDICTED = Estimates.model_construct(seconds=70, quantizing_seconds=20, finishing_seconds=40)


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
    # Quantizing will take 40 s for 20, so the other 40 s count twice.
    assert at(42, Progress("Quantize", 8, 10)) == "About 88 s left in all"
    assert at(50, Progress("Quantize", finished=True)) == "About 80 s left in all"
    assert at(120, Progress("Compile", 1, 2)) == "About 10 s left in all"
    assert at(131, Progress("Compile", 2, 2)) == "This takes longer than predicted"


def test_a_fast_host_shortens_them(at):
    at(10, Progress("Quantize", 0, 10))
    assert at(20, Progress("Quantize", finished=True)) == "About 20 s left in all"


@pytest.mark.parametrize(("resumed_at", "left"), [(4, 20), (9, 40)])
def test_a_resumed_stage_is_not_taken_for_a_fast_one(at, resumed_at, left):
    at(10, Progress("Quantize"))
    at(10, Progress("Quantize", resumed_at, 10))
    assert at(20 - resumed_at, Progress("Quantize", finished=True)) == f"About {left} s left in all"


def test_a_few_minutes_are_told_in_halves():
    assert [progress.duration(seconds) for seconds in (95, 125, 280, 340)] == ["1.5 min", "2 min", "4.5 min", "6 min"]


def test_a_cached_quantization_takes_no_time(at):
    at(10, Progress("Quantize", finished=True, cached=True))
    assert at(10, Progress("Compile")) == "About 40 s left in all"


def test_the_quick_first_steps_do_not_shorten_the_prediction(at):
    at(10, Progress("Quantize", 0, 30))
    assert at(11, Progress("Quantize", 3, 30)) == "About 59 s left in all"


def test_a_stage_of_tasks_is_counted_but_not_timed():
    events, pace = [], progress.Pace(Progress("Verify"))
    stages = Stages(events.append, forks=False)
    stages.finish([Task(stage="Verify", work=list) for _ in range(4)])
    for event in events[:-1]:
        pace.follow(event)
    assert pace.status == "3/4"
    pace.follow(Progress("Verify", 3, 4))
    assert pace.status.endswith("s left")

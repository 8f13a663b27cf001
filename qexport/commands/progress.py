"""How far a stage has come, and how long the rest will take."""

from collections import deque
from time import monotonic

from qexport.events import QUANTIZE, Progress
from qexport.plan.estimates import Estimates

# Only the latest steps count: a resumed stage passes those that are cached in no time.
STEPS_TIMED = 8
LOG_EVERY_SECONDS = 30
FIRST_SHARE = 1 / 4  # of quantizing, whose first steps are tables and no layers


class Pace:
    """Follows the events of one stage."""

    def __init__(self, first: Progress) -> None:
        self.latest, self.share_done_before = first, 0.0
        self._began = self._logged = monotonic()
        self._steps: deque[tuple[float, int]] = deque(maxlen=STEPS_TIMED + 1)  # when, and how many were done

    def follow(self, event: Progress) -> None:
        if event.total and not self.latest.total:
            self.share_done_before = event.done / event.total
        if event.total != self.latest.total or event.done < self.latest.done:
            self._steps.clear()
        self._steps.append((monotonic(), event.done))
        self.latest = event

    @property
    def seconds(self) -> float:
        return monotonic() - self._began

    @property
    def left(self) -> float | None:
        done, total = self.latest.done, self.latest.total
        if self.latest.uneven or not self._steps or not self._steps[0][1] < done < total:
            return None
        (start, done_at_start), (end, _) = self._steps[0], self._steps[-1]
        return (end - start) / (done - done_at_start) * (total - done)

    @property
    def status(self) -> str:
        """Such as `12/32, about 3 min left`. Empty where the stage's length is not known."""
        steps = f"{self.latest.done}/{self.latest.total}" if self.latest.total else ""
        return steps if self.left is None else f"{steps}, about {duration(self.left)} left"

    def line_for_log(self) -> str | None:
        """Now and then, a line to stand in for the bar that a log cannot show."""
        if not self.status or monotonic() - self._logged < LOG_EVERY_SECONDS:
            return None
        self._logged = monotonic()
        return f"{self.latest.stage}  {self.status}"


class Countdown:
    """The time left for a whole export: the plan's prediction, corrected by how fast the host quantizes."""

    def __init__(self, estimates: Estimates) -> None:
        self._predicted, self._end, self._quantized = estimates, monotonic() + estimates.seconds, False

    def follow(self, pace: Pace, event: Progress) -> None:
        left = 0 if event.finished else pace.left
        if event.stage != QUANTIZE or self._quantized or left is None or event.done < FIRST_SHARE * event.total:
            return
        self._quantized, slower = event.finished, 1.0
        if pace.share_done_before < 1 / 2 and not event.cached:  # of a stage that was resumed late, little is known
            whole = (pace.seconds + left) / (1 - pace.share_done_before)
            slower = whole / max(self._predicted.quantizing_seconds, 1)
        self._end = monotonic() + left + slower * self._predicted.finishing_seconds

    def __str__(self) -> str:
        left = self._end - monotonic()
        return f"About {duration(left)} left in all" if left > 0 else "This takes longer than predicted"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 5 * 60:  # whole minutes would be off by up to a third
        return f"{round(seconds / 30) / 2:g} min"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"

"""How far a stage has come, and how long the rest will take."""

from collections import deque
from time import monotonic

from qexport.events import Progress

# Only the latest steps count: a resumed stage passes those that are cached in no time.
STEPS_TIMED = 8
LOG_EVERY_SECONDS = 30


class Pace:
    """Follows the events of one stage."""

    def __init__(self, first: Progress) -> None:
        self.latest = first
        self._began = self._logged = monotonic()
        self._steps: deque[tuple[float, int]] = deque(maxlen=STEPS_TIMED + 1)  # when, and how many were done

    def follow(self, event: Progress) -> None:
        if event.total != self.latest.total or event.done < self.latest.done:
            self._steps.clear()
        self._steps.append((monotonic(), event.done))
        self.latest = event

    @property
    def seconds(self) -> float:
        return monotonic() - self._began

    @property
    def status(self) -> str:
        """Such as `12/32, about 3 min left`. Empty where the stage's length is not known."""
        done, total = self.latest.done, self.latest.total
        if not total:
            return ""
        (start, done_at_start), (end, _) = self._steps[0], self._steps[-1]
        if not done_at_start < done < total:
            return f"{done}/{total}"
        left = (end - start) / (done - done_at_start) * (total - done)
        return f"{done}/{total}, about {duration(left)} left"

    def line_for_log(self) -> str | None:
        """Now and then, a line to stand in for the bar that a log cannot show."""
        if not self.status or monotonic() - self._logged < LOG_EVERY_SECONDS:
            return None
        self._logged = monotonic()
        return f"{self.latest.stage}  {self.status}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"

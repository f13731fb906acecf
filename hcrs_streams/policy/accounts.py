"""A tenant's budget. Work is charged its whole lease when it starts, and refunded what it leaves unused."""

from dataclasses import dataclass

from hcrs_streams.events.policy import Budget
from hcrs_streams.events.quantities import HOUR_MS


@dataclass(slots=True)
class Account:
    """Money is in micro-dollars an hour times milliseconds.

    The next period is booked too. Work that reaches into a later one spans all of the next, so no
    later period can cost more than that does.
    """

    period_ms: int
    end_ms: int
    this_period: int = 0
    next_period: int = 0
    tokens: int = 0

    def _overlaps(self, start_ms: int, end_ms: int) -> tuple[int, int]:
        this = min(end_ms, self.end_ms) - max(start_ms, self.end_ms - self.period_ms)
        return max(0, this), max(0, min(end_ms, self.end_ms + self.period_ms) - max(start_ms, self.end_ms))

    def charge(self, hourly: int, start_ms: int, end_ms: int) -> None:
        this_ms, next_ms = self._overlaps(start_ms, end_ms)
        self.this_period += hourly * this_ms
        self.next_period += hourly * next_ms

    def ceiling(self, budget: Budget, spans: list[tuple[int, int, int]]) -> int | None:
        """The most that each workload may cost an hour, given how many would run from when to when."""
        if budget.dollars is None:
            return None
        wanted = [
            [count * ms for ms in self._overlaps(start_ms, end_ms)] for count, start_ms, end_ms in spans
        ]
        totals = zip(map(sum, zip(*wanted, strict=True)), (self.this_period, self.next_period), strict=True)
        return min(
            (max(0, budget.dollars * HOUR_MS - spent) // ms for ms, spent in totals if ms), default=None
        )

    def holds(self, budget: Budget, hourly: int, start_ms: int, end_ms: int) -> bool:
        most = self.ceiling(budget, [(1, start_ms, end_ms)])
        return most is None or hourly <= most

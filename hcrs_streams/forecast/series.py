"""Levels, such as the cores in use, as hourly means: what the forecasts are trained on."""

from dataclasses import dataclass, field

from hcrs_streams.events.quantities import HOUR_MS
from hcrs_streams.events.reports import Forecast

KEPT_HOURS = 8 * 7 * 24
MAX_SERIES = 200


@dataclass(slots=True)
class Series:
    """`sums` holds the level times milliseconds for each hour, up to the one that `until_ms` lies in."""

    until_ms: int
    level: int = 0
    sums: list[int] = field(default_factory=lambda: [0])
    # The highest level in that hour.
    peak: int = 0

    def change(self, now_ms: int, delta: int) -> None:
        if now_ms != self.until_ms:
            self.accrue(now_ms)
        self.peak, self.level = max(self.peak, self.level), self.level + delta

    def highest_since(self, hour_ms: int) -> int:
        """Since the start of the present hour. For a later one, the present level."""
        return max(self.level, self.peak if self.until_ms >= hour_ms else 0)

    def accrue(self, now_ms: int) -> None:
        if hours := now_ms // HOUR_MS - self.until_ms // HOUR_MS:
            self.sums[-1] += self.level * (HOUR_MS - self.until_ms % HOUR_MS)
            self.sums += [*[self.level * HOUR_MS] * min(hours - 1, KEPT_HOURS), 0]
            del self.sums[: -KEPT_HOURS - 1]
            self.until_ms, self.peak = now_ms - now_ms % HOUR_MS, 0
        self.sums[-1] += self.level * (now_ms - self.until_ms)
        self.until_ms = now_ms

    def hourly(self, now_ms: int) -> list[float]:
        """The means of the hours before the present one."""
        self.accrue(now_ms)
        return [total / HOUR_MS for total in self.sums[:-1]]


class Levels(dict[str, Series]):
    """The series by name, with the latest forecast of each."""

    def __init__(self) -> None:
        super().__init__()
        self.forecasts: dict[str, Forecast] = {}

    def change(self, name: str, now_ms: int, delta: int) -> None:
        if name in self:
            self[name].change(now_ms, delta)

    def start(self, name: str, now_ms: int, level: int) -> None:
        if name not in self and (len(self) < MAX_SERIES or not name.startswith("io/")):
            self[name] = Series(now_ms, level)

    def stop(self, name: str) -> None:
        self.pop(name, None)
        self.forecasts.pop(name, None)

    def expected(self, name: str, at_ms: int) -> int | None:
        forecast = self.forecasts.get(name)
        hour = (at_ms - forecast.start_ms) // HOUR_MS if forecast else -1
        return forecast.mean[hour] if forecast and 0 <= hour < len(forecast.mean) else None

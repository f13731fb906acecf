"""How many free slots of each class to hold booted, so that work does not wait for an instance.

A slot that work has left is kept for a while. How long is learned for each class from how soon such slots have
been wanted again: the shortest time that spares most work the boot, within a budget.
"""

from bisect import bisect_left, bisect_right
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

from hcrs_streams.events.quantities import DAY_MS, HOUR_MS
from hcrs_streams.events.reports import Forecast

# The times for which a slot can be kept, in quarters of the boot time.
KEEPS = (0, 2, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 96)
# Of the bill without warm capacity. It is an estimate, so it stays short of a tenth.
EXTRA_COST_PERCENT = 9
# Keeping longer must spare this many starts in a thousand the boot, and stops once only so many are left.
LEAST_GAIN, FEW_COLD = 5, 25
HALF_LIFE_MS = 2 * DAY_MS
MAX_CLASSES, MAX_SLOTS = 256, 4096
# Counts are in these parts of one, so that halving keeps them.
ONE = 1024


class Wanted(NamedTuple):
    """Free slots by class, leaving out those with none. It stands until `again_ms` or the next start or end."""

    slots: dict[str, int]
    again_ms: int | None


@dataclass(slots=True)
class _Class:
    at_ms: int
    size: int = 0
    per_instance: int = 1
    running: int = 0
    keep_ms: int = 0
    starts: int = 0
    slot_ms: int = 0
    instance_ms: int = 0
    # When each free slot was left, oldest first. Work takes the newest.
    left_ms: list[int] = field(default_factory=list)
    # The starts that needed one more instance, by the first of `KEEPS` that would have had it ready, and
    # how long it would have been idle. The last place is for those that none would.
    needs: list[int] = field(default_factory=lambda: [0] * (len(KEEPS) + 1))
    idle_ms: list[int] = field(default_factory=lambda: [0] * (len(KEEPS) + 1))
    # Of the last instance that it had to itself at first: the price, and how many of the class fit there.
    rent: int = 0
    rented_slots: int = 1

    def use(self, at_ms: int) -> int:
        """Its `slot_ms` if it were advanced to then."""
        halvings = max(0, at_ms // HALF_LIFE_MS - self.at_ms // HALF_LIFE_MS)
        return (self.slot_ms >> halvings) + self.running * min(max(0, at_ms - self.at_ms), HALF_LIFE_MS)

    def advance(self, now_ms: int) -> None:
        self.slot_ms = self.use(now_ms)
        if halvings := now_ms // HALF_LIFE_MS - self.at_ms // HALF_LIFE_MS:
            self.starts >>= halvings
            self.instance_ms >>= halvings
            self.needs = [count >> halvings for count in self.needs]
            self.idle_ms = [time >> halvings for time in self.idle_ms]
        elapsed_ms, self.at_ms = min(now_ms - self.at_ms, HALF_LIFE_MS), now_ms
        self.instance_ms += -(-self.running // self.per_instance) * elapsed_ms

    def best_keep(self, keeps_ms: list[int], boot_ms: int) -> int:
        needs = cold = sum(self.needs)
        # Unwarmed, each need pays for a boot, but those that come within one boot may share an instance.
        soon = bisect_right(keeps_ms, boot_ms)
        shared_ms = sum(self.needs[:soon]) * boot_ms // ONE - sum(self.idle_ms[:soon])
        unwarmed_ms = cold * boot_ms // ONE - shared_ms + shared_ms // self.per_instance
        budget_ms = unwarmed_ms + (self.instance_ms + unwarmed_ms) * EXTRA_COST_PERCENT // 100
        best_ms, best_cold, idled_ms = 0, cold, 0
        for keep_ms, spared, idle_ms in zip(keeps_ms, self.needs, self.idle_ms, strict=False):
            cold, idled_ms = cold - spared, idled_ms + idle_ms
            gains = 1000 * (best_cold - cold) > LEAST_GAIN * self.starts
            is_cheap = idled_ms + cold * (keep_ms + boot_ms) // ONE <= budget_ms
            # While work waits for boots it hides how soon slots are wanted, so one boot's keep gets the doubt.
            if gains and (is_cheap or (keep_ms == boot_ms and 3 * (needs - cold) >= needs)):
                best_ms, best_cold = keep_ms, cold
                # Work that joins a booting instance waits too.
                if 1000 * cold * min(self.per_instance, 2) <= FEW_COLD * self.starts:
                    break
        return best_ms


class Warmth:
    """Tell it only of work on rented instances. Time never goes back, and `wanted` changes nothing."""

    def __init__(self) -> None:
        self._classes: dict[str, _Class] = {}

    def started(self, key: str, now_ms: int, boot_ms: int, per_instance: int = 1, size: int = 1) -> None:
        """`per_instance` of the class fit on its instance, and one takes `size` in the forecast's unit."""
        kind = self._classes.pop(key) if key in self._classes else _Class(now_ms)
        self._classes[key] = kind
        if len(self._classes) > MAX_CLASSES:
            del self._classes[next(iter(self._classes))]
        kind.advance(now_ms)
        kind.per_instance, kind.size = max(1, per_instance), size
        kind.starts += ONE
        left_ms = kind.left_ms.pop() if kind.left_ms else None
        if kind.running % kind.per_instance == 0:
            keeps_ms = [boot_ms * quarters // 4 for quarters in KEEPS]
            idle_ms = keeps_ms[-1] + 1 if left_ms is None else now_ms - left_ms
            place = bisect_right(keeps_ms, idle_ms)
            kind.needs[place] += ONE
            kind.idle_ms[place] += min(idle_ms, keeps_ms[-1])
            kind.keep_ms = kind.best_keep(keeps_ms, boot_ms)
            del kind.left_ms[: bisect_left(kind.left_ms, now_ms - keeps_ms[-1])]
        kind.running += 1

    def note_rent(self, key: str, price: int, is_first: bool) -> None:
        """Of the instance on which the class has just `started`, and whether that had no other work."""
        kind = self._classes[key]
        if is_first or not kind.rent:
            kind.rent, kind.rented_slots = price, kind.per_instance

    def rent(self, key: str) -> tuple[int, int]:
        return self._classes[key].rent, self._classes[key].rented_slots

    def ended(self, key: str, now_ms: int) -> None:
        if (kind := self._classes.get(key)) and kind.running:
            kind.advance(now_ms)
            kind.running -= 1
            kind.left_ms.append(now_ms)
            del kind.left_ms[:-MAX_SLOTS]

    def wanted(self, now_ms: int, boot_ms: int, forecast: Forecast | None = None, level: int = 0) -> Wanted:
        """`forecast` is of the summed sizes of the running work, which have reached `level`.

        From one boot before each hour, what its low bound lacks is held ready.
        """
        sure, again_ms = _sure_demand(forecast, now_ms, boot_ms) if forecast else (0, None)
        hour_ms = (now_ms + boot_ms) // HOUR_MS * HOUR_MS - boot_ms
        ahead, slots = self._shares(sure, level, hour_ms) if sure > level else {}, {}
        for key, kind in self._classes.items():
            free = ahead.get(key, 0)
            if kind.left_ms and kind.left_ms[-1] + kind.keep_ms > now_ms:
                first = bisect_right(kind.left_ms, now_ms - kind.keep_ms)
                free, due_ms = max(free, len(kind.left_ms) - first), kind.left_ms[first] + kind.keep_ms
                again_ms = min(again_ms or due_ms, due_ms)
            if free > 0:
                slots[key] = free
        return Wanted(slots, again_ms)

    def _shares(self, sure: int, level: int, at_ms: int) -> dict[str, int]:
        """The slots that are lacking go to the classes that run below their part of past use."""
        classes = self._classes
        uses = {key: kind.use(at_ms) for key, kind in classes.items()}
        total = sum(use * classes[key].size for key, use in uses.items()) or 1
        below = {key: max(0, sure * use // total - classes[key].running) for key, use in uses.items()}
        asked = sum(count * classes[key].size for key, count in below.items()) or 1
        return {key: min(MAX_SLOTS, count, count * (sure - level) // asked) for key, count in below.items()}

    def rows(self) -> list[list[Any]]:
        return [[key, *astuple(kind)] for key, kind in self._classes.items()]

    def load(self, rows: list[list[Any]]) -> None:
        self._classes = {key: _Class(*fields) for key, *fields in rows}


def _sure_demand(forecast: Forecast, now_ms: int, boot_ms: int) -> tuple[int, int | None]:
    """The low bound for the hour in which an instance rented now would be ready, and when that changes."""
    hour = (now_ms + boot_ms - forecast.start_ms) // HOUR_MS
    if hour >= len(forecast.low):
        return 0, None
    return forecast.low[hour] if hour >= 0 else 0, forecast.start_ms + max(0, hour + 1) * HOUR_MS - boot_ms

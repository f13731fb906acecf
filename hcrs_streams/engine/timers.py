"""Things that fall due at an instant, with cancellation that frees their memory."""

import heapq
from typing import Generic, TypeVar

T = TypeVar("T")


class Timers(Generic[T]):
    def __init__(self) -> None:
        self._due: dict[int, dict[T, None]] = {}
        self._instants: list[int] = []

    def add(self, at_ms: int, item: T) -> None:
        if at_ms not in self._due:
            if len(self._instants) > 2 * len(self._due) + 64:
                self._instants = sorted(self._due)
            self._due[at_ms] = {}
            heapq.heappush(self._instants, at_ms)
        self._due[at_ms][item] = None

    def cancel(self, at_ms: int, item: T) -> None:
        items = self._due[at_ms]
        del items[item]
        if not items:
            del self._due[at_ms]

    def next_ms(self) -> int | None:
        while self._instants and self._instants[0] not in self._due:
            heapq.heappop(self._instants)
        return self._instants[0] if self._instants else None

    def due(self, now_ms: int) -> list[T]:
        """Everything due by now, in no stated order. Items stay until they are cancelled."""
        found: dict[int, None] = {}
        while (at_ms := self.next_ms()) is not None and at_ms <= now_ms:
            found[heapq.heappop(self._instants)] = None
        for at_ms in found:
            heapq.heappush(self._instants, at_ms)
        return list({item: None for at_ms in found for item in self._due[at_ms]})

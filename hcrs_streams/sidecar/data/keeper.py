"""Keeps the copies as the decisions want them, with the slow work in threads."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from hcrs_streams.sidecar.data.adapter import Copy
from hcrs_streams.sidecar.data.journal import Journal
from hcrs_streams.sidecar.data.lineage import Courier
from hcrs_streams.sidecar.data.settings import Settings
from hcrs_streams.sidecar.data.wishes import Wishes
from hcrs_streams.sidecar.data.work import Work, describe, may_go

log = logging.getLogger(__name__)
PARALLEL_COPIES = 4
FIRST_PAUSE_S, MAX_PAUSE_S = 5, 600


@dataclass
class Failure:
    error: BaseException
    position: object
    pause_s: float
    at: float


class Keeper:
    """`take` decisions, then `tick` now and then, or `finish` once. One task runs for each copy at a time."""

    def __init__(self, settings: Settings, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._settings, self._journal, self._clock = settings, Journal(folder), clock
        self.take = Wishes(settings, self._journal).take
        target, refused = settings.lineage, folder / "refused-lineage.jsonl"
        self._courier = Courier(target, self._journal, refused) if target else None
        # Deleting has threads of its own, so that a forbidden copy never waits behind long copyings.
        self._copying, self._deleting, self._sending = map(
            ThreadPoolExecutor, (PARALLEL_COPIES, PARALLEL_COPIES, 1)
        )
        # By copy; None stands for the lineage.
        self._running: dict[Copy | None, tuple[Future[None], object]] = {}
        self.failures: dict[Copy | None, Failure] = {}

    def tick(self) -> None:
        """Start what is due, without waiting for it."""
        self._collect()
        with self._journal.transaction():
            entries = self._journal.unsettled()
            due = [
                (entry, entry.wanted == "present" or not may_go(self._journal, entry)) for entry in entries
            ]
            has_lineage = bool(self._journal.posted(1))
        for entry, is_needed in sorted(due, key=lambda pair: pair[0].position):
            # A copy that was superseded before it was made is still made for its readers.
            if not (is_needed and entry.wanted == "stale" and entry.is_made):
                work = Work(self._settings, self._journal, entry, is_needed)
                self._start(entry.place, entry.position, self._copying if is_needed else self._deleting, work)
        if self._courier and has_lineage:
            self._start(None, None, self._sending, self._courier.deliver)

    def finish(self) -> None:
        """Do all that can be done now, trying each thing once. What failed is in `failures`."""
        self._clock = lambda: 0
        self.tick()
        while self._running:
            wait([task for task, _ in self._running.values()], timeout=1)
            self.tick()

    def count_copies(self) -> int:
        with self._journal.transaction():
            return self._journal.count_copies()

    def close(self) -> None:
        for pool in (self._copying, self._deleting, self._sending):
            pool.shutdown(wait=False, cancel_futures=True)
        self._journal.close()

    def _start(
        self, key: Copy | None, position: object, pool: ThreadPoolExecutor, task: Callable[[], None]
    ) -> None:
        failure = self.failures.get(key)
        is_paused = failure and failure.position == position and self._clock() < failure.at + failure.pause_s
        if key not in self._running and not is_paused:
            self._running[key] = pool.submit(task), position

    def _collect(self) -> None:
        for key, (task, position) in list(self._running.items()):
            if task.done():
                del self._running[key]
                earlier = self.failures.pop(key, None)
                if error := task.exception():
                    pause_s = min(2 * earlier.pause_s, MAX_PAUSE_S) if earlier else FIRST_PAUSE_S
                    self.failures[key] = Failure(error, position, pause_s, self._clock())
                    subject = describe(key) if key else "the lineage"
                    log.error("Failed on %s: %s", subject, str(error) or type(error).__name__)

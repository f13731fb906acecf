"""Asks the plugins about parked manifests. Each plugin has a line of its own, and holds back no other."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from hcrs_streams.engine.state import State
from hcrs_streams.events.adaptation import Plugin
from hcrs_streams.events.codec import Input
from hcrs_streams.plugins.calls import CONCURRENCY, Caller, back_off_s
from hcrs_streams.plugins.case import Case
from hcrs_streams.policy import checks

# A plugin that keeps failing gets at most `CONCURRENCY` calls in this time, however much waits for it.
MAX_PAUSE_S = 1.0
GIVE_UP_ON_PLUGIN_AFTER = 5


class _Line:
    def __init__(self, plugin: Plugin) -> None:
        self.caller = Caller(plugin)
        self.fresh, self.retried = deque[Case](), deque[Case]()
        self.workers = 0
        # Workloads in a row that have used up their attempts.
        self.given_up = 0


class Validators:
    """Serves one state under one policy. With `attempts`, a workload is given up on, and stays parked."""

    def __init__(
        self, state: State, offer: Callable[[list[Input]], None], attempts: int | None = None
    ) -> None:
        self.state, self.policy = state, state.world.policy
        self.idle = asyncio.Event()
        self.idle.set()
        self._offer, self._attempts = offer, attempts
        self._lines: dict[str, _Line] = {}
        self._seen: dict[str, object] = {}
        self._open = self._turn = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    def look(self) -> None:
        """Take up what has been parked since the last call, which lies at the end of the dictionary."""
        parked, seen = self.state.parked, self._seen
        new = list(itertools.takewhile(lambda row: seen.get(row[0]) is not row[1], reversed(parked.items())))
        if len(seen) > 2 * len(parked) + 1000:
            self._seen = {name: held for name, held in seen.items() if name in parked}
        for name, held in reversed(new):
            self._seen[name] = held
            if checks.lacks_dataset(self.state.world, held.given.event.spec):
                continue
            self._open += 1
            self.idle.clear()
            plugins = list(checks.validators(self.state.world, held.given.event.spec))
            self._advance(Case(name, held.given, held.since_ms, plugins))

    def stop(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        self.stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for line in self._lines.values():
            await line.caller.close()

    def _advance(self, case: Case) -> None:
        if self._closed:
            return
        if not case.ahead:
            self._offer([case.validation()])
            self._finish()
            return
        plugin = case.ahead[0]
        line = self._lines.get(plugin.name) or self._lines.setdefault(plugin.name, _Line(plugin))
        (line.retried if case.failures else line.fresh).append(case)
        if line.workers < CONCURRENCY:
            line.workers += 1
            self._spawn(self._work(line))

    def _finish(self) -> None:
        self._open -= 1
        if not self._open:
            self.idle.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _work(self, line: _Line) -> None:
        while line.fresh or line.retried:
            # Manifests on which a plugin always fails get a quarter of its calls while others wait.
            self._turn += 1
            case = ((line.fresh if self._turn % 4 else line.retried) or line.fresh or line.retried).popleft()
            held = self.state.parked.get(case.name)
            if held and held.given is case.given and line.given_up < GIVE_UP_ON_PLUGIN_AFTER:
                await self._ask(line, case)
            else:
                self._finish()
        line.workers -= 1

    async def _ask(self, line: _Line, case: Case) -> None:
        caller = line.caller
        try:
            case.hear(await caller.call(case.question(self.state.world)))
        except Exception as error:
            caller.failed(error)
            case.failures += 1
            if case.failures == self._attempts:
                line.given_up += 1
                self._finish()
            else:
                asyncio.get_running_loop().call_later(back_off_s(case.failures), self._advance, case)
            if caller.failures > CONCURRENCY and not self._attempts:
                await asyncio.sleep(min(MAX_PAUSE_S, back_off_s(caller.failures // CONCURRENCY)))
        else:
            caller.succeeded()
            line.given_up = 0
            self._advance(case)

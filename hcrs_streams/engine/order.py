"""Whose turn it is: priority, then work that is overdue, then fair share, then the shortest lease, then age."""

from collections.abc import Iterator

import numpy as np

from hcrs_streams.engine.holds import Hold
from hcrs_streams.engine.host_index import widened
from hcrs_streams.engine.lines import PATIENT
from hcrs_streams.engine.replicas import is_entangled
from hcrs_streams.engine.state import State
from hcrs_streams.events.models import NOTHING, Vector
from hcrs_streams.events.reasons import Rule
from hcrs_streams.policy.hosts import NEVER_MS, Workload, add
from hcrs_streams.solver.layout import Array

# Work for which room is held yields only to work this many times shorter, and not when it is about to start.
HOLDER_ADVANTAGE = 4
ABOUT_TO_START_MS = 600_000
_UNKNOWN = (-1, -1, -1, -1)
WANTS_ROOM = (None, Rule.CAPACITY, Rule.ISOLATION, Rule.HELD, Rule.GANG, Rule.SPREAD, Rule.APPROVAL)

# The rows of `Order.table`, which has a column for each line. They describe the line's first workload.
NEED = slice(0, 4)
LEASE, RANK, PRIORITY, SINCE, TENANT, SCORE, SERIAL, USED, HOLDABLE, OVER_ALLOWANCE, ORDINARY, HOPELESS = (
    range(4, 16)
)


class Order:
    def __init__(self, state: State) -> None:
        self.state = state
        self.holds: dict[Workload, Hold] = {}
        self.start_over()

    def start_over(self) -> None:
        self.policy = self.state.world.policy
        self.table = np.zeros((HOPELESS + 1, 0))
        self.lines: list[str] = []
        self.columns: dict[str, int] = {}
        self.tenants: dict[str, int] = {}
        self._unused: list[int] = []
        self._uses: list[Vector] = []
        self._shares = np.zeros(0)
        # What is left of each tenant's quota, a column for each.
        self.quota_left = np.zeros((len(NOTHING), 0))
        self._capacity = NOTHING
        self.state.queue.touched = set(self.state.queue)

    def set_holds(self, holds: dict[Workload, Hold]) -> None:
        self.state.queue.touched.update(w.line for w in (*self.holds, *holds) if w.line)
        self.holds = holds

    def sync(self) -> None:
        queue = self.state.queue
        if self.policy is not self.state.world.policy or len(self.tenants) > 2 * len(queue) + 1000:
            self.start_over()
        for line in queue.touched:
            if line in queue:
                self._column(line)
        self.refresh()

    def refresh(self) -> None:
        """Like `sync`, but new lines are left out, so that no column changes its meaning."""
        queue, changed = self.state.queue, []
        for line in queue.touched & self.columns.keys():
            if line in queue:
                changed.append((self.columns[line], self._facts(queue.head(line))))
            else:
                self._unused.append(self.columns.pop(line))
                self.table[:, self._unused[-1]] = 0
        queue.touched = {line for line in queue.touched if line in queue and line not in self.columns}
        if changed:
            columns, facts = zip(*changed, strict=True)
            self.table[:HOPELESS, columns] = np.array(facts, float).T
        self._count_tenants()

    def _count_tenants(self) -> None:
        world, count = self.state.world, len(self.tenants)
        if world.capacity != self._capacity or count > len(self._uses):
            self._capacity, self._uses = world.capacity, [_UNKNOWN] * count
            self._shares, self.quota_left = np.zeros(count), np.full((len(NOTHING), count), np.inf)
        for number, (tenant, known) in enumerate(zip(self.tenants, self._uses, strict=True)):
            if (used := world.tenant_use.get(tenant, NOTHING)) is not known:
                self._uses[number], self._shares[number] = used, self._share(tenant, used)
                if quota := world.tenant(tenant).quota:
                    self.quota_left[:, number] = np.array(add(quota.vector, used, -1), float)

    def _column(self, line: str) -> int:
        if line not in self.columns:
            if not self._unused:
                self._unused.append(len(self.lines))
                self.lines.append(line)
                self.table = widened(self.table, len(self.lines))
            self.columns[line] = self._unused.pop()
            self.lines[self.columns[line]] = line
        return self.columns[line]

    def _facts(self, workload: Workload) -> tuple[float, ...]:
        spec, world = workload.spec, self.state.world
        priority, lease = world.priority_of(spec), spec.terms.lease or NEVER_MS
        score: float = lease if self.policy.queue.order == "shortest" else 1
        # Work that cannot count on renting later has to compete like any other.
        is_patient = (workload.line or "").endswith(PATIENT) and workload.reason in (None, Rule.CAN_WAIT)
        if is_patient:
            score = workload.wake_ms or 0
        elif (hold := self.holds.get(workload)) and self.policy.queue.order == "shortest":
            score = (
                0
                if hold.start_ms <= self.state.now_ms + ABOUT_TO_START_MS
                else (score - 1) / HOLDER_ADVANTAGE
            )
        since_ms, tenant = (
            NEVER_MS if is_patient else workload.since_ms,
            self.tenants.setdefault(spec.tenant, len(self.tenants)),
        )
        holdable = workload.reason in WANTS_ROOM and not is_patient and spec.terms.max_wait != 0
        over_allowance = workload.reason in (Rule.QUOTA, Rule.BUDGET)
        is_ordinary = not (world.facts(spec).has_allowance or is_entangled(world, workload))
        rank = is_patient - 2 * priority
        return (
            *spec.need,
            lease,
            rank,
            priority,
            since_ms,
            tenant,
            score,
            workload.serial,
            1,
            holdable,
            over_allowance,
            is_ordinary,
        )

    def _share(self, tenant: str, used: Vector) -> float:
        world = self.state.world
        return world.dominant_share(used) / world.tenant(tenant).weight

    def first(self, columns: Array) -> int:
        table, overdue_ms = self.table, self.state.now_ms - self.policy.queue.overdue_after
        for row in (RANK, SINCE, TENANT, SCORE, SERIAL):
            if len(columns) == 1:
                break
            values = table[row].take(columns)
            if row == TENANT:
                values = self._shares.take(values.astype(np.intp))
            lowest = values.min()
            if row == SINCE and lowest < overdue_ms:
                return int(min(columns[values == lowest], key=table[SERIAL].__getitem__))
            if row != SINCE:
                columns = columns[values == lowest]
        return int(columns[0])

    def turns(self, columns: Array) -> Iterator[tuple[int, Workload]]:
        """The order in which these lines' workloads would start if each did. `refresh` undoes the supposing."""
        queue, rest = self.state.queue, {}
        while len(columns):
            column = self.first(columns)
            line = self.lines[column]
            if column not in rest:
                peers = iter(queue[line].values())
                rest[column] = (next(peers), peers)
            workload, peers = rest[column]
            yield column, workload
            tenant = self.tenants[workload.spec.tenant]
            self._uses[tenant] = add(self._uses[tenant], workload.spec.need)
            self._shares[tenant] = self._share(workload.spec.tenant, self._uses[tenant])
            queue.touched.add(line)
            if following := next(peers, None):
                rest[column], self.table[:HOPELESS, column] = (following, peers), self._facts(following)
            else:
                columns = columns[columns != column]

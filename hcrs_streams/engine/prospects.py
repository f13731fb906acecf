"""Quick tests over the whole queue, which spare the solver the lines that cannot start.

Each gives a mask over the columns of the order. It may pass a line that then fails, but never the reverse.
"""

from collections.abc import Collection

import numpy as np

from hcrs_streams.engine import order as lines
from hcrs_streams.engine.order import Order
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import NEVER_MS, Claim, Host, Workload, add
from hcrs_streams.solver.layout import Array

# With more hosts or priorities to look at than this, the solver is quicker than asking each.
FEW = 32


def _within(table: Array, room: tuple[int, ...]) -> Array:
    return np.asarray((table[lines.NEED] <= np.array([[max(0, n)] for n in room], float)).all(axis=0))


def might_fit(order: Order, hosts: Collection[Host], holds: dict[Host, list[Claim]]) -> Array:
    """Whether its sizes and its tenant allow a start on one of these hosts."""
    table, now_ms, world = order.table, order.state.now_ms, order.state.world
    found = np.full(table.shape[1], len(hosts) > FEW)
    for host in hosts if len(hosts) <= FEW else ():
        if host.state == "ready":
            fits = _within(table, add(add(host.capacity, host.used, -1), host.external, -1))
            if (claims := holds.get(host)) and fits.any():
                ends_first = table[lines.LEASE] + now_ms <= claims[0].start_ms
                fits &= ends_first | _within(table, host.room_at(claims[0].start_ms, claims).free)
            if host.tenants and world.isolated and fits.any():
                may_share = [checks.may_share(world, tenant, host.tenants) for tenant in order.tenants]
                fits &= np.array([*may_share, False]).take(table[lines.TENANT].astype(np.intp))
            found |= fits
    return np.asarray(found & (table[lines.USED] > 0))


def might_evict(order: Order, hosts: Collection[Host], lowest_priority: float) -> Array:
    """Whether it would fit on one of these hosts once all that it outranks there had left."""
    table = order.table
    # Work that waits by choice has no time in `SINCE`.
    is_keen = (table[lines.USED] > table[lines.OVER_ALLOWANCE]) & (table[lines.SINCE] < NEVER_MS)
    able = (table[lines.PRIORITY] > lowest_priority) & is_keen
    priorities = np.unique(table[lines.PRIORITY, able]).tolist()
    if len(hosts) * len(priorities) > FEW:
        return np.asarray(able)
    found = np.zeros_like(able)
    for host in hosts:
        for priority in priorities:
            room = host.capacity
            for workload in host.work.values():
                if workload.priority >= priority or not checks.is_evictable(workload):
                    room = add(room, workload.spec.need, -1)
            found |= (table[lines.PRIORITY] == priority) & _within(table, room)
    return np.asarray(found & able)


def within_quota(order: Order) -> Array:
    """False only for lines that have been told that they wait for their quota, and still do."""
    table = order.table
    if not (told := table[lines.OVER_ALLOWANCE] > 0).any():
        return ~told  # type: ignore[no-any-return]
    left = order.quota_left[:, table[lines.TENANT].astype(np.intp)]
    return np.asarray(~told | (table[lines.NEED] <= np.maximum(0, left)).all(axis=0))


def quota_is_kept(order: Order, workload: Workload) -> bool:
    """Whether its tenant's quota is being left to fill for work that outranks it or is overdue."""
    table, state = order.table, order.state
    if not (quota := state.world.tenant(workload.spec.tenant).quota):
        return False
    overdue_ms = min(workload.since_ms, state.now_ms - order.policy.queue.overdue_after)
    priority = state.world.priority_of(workload.spec)
    is_ahead = (table[lines.PRIORITY] > priority) | (
        (table[lines.PRIORITY] == priority) & (table[lines.SINCE] < overdue_ms)
    )
    is_ahead &= (table[lines.TENANT] == order.tenants[workload.spec.tenant]) & ~within_quota(order)
    return bool((is_ahead & _within(table, quota.vector)).any())

"""Every host's size and load as arrays, to shortlist hosts for holding room or for evicting."""

from collections.abc import Callable

import numpy as np

from hcrs_streams.events.codec import Spec
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import NEVER_MS, Family, Host, add
from hcrs_streams.policy.world import World
from hcrs_streams.solver.layout import Array
from hcrs_streams.solver.masks import Numbering

# The rows of `HostIndex.table`, which has a column for each host.
SIZE, FREE = slice(0, 4), slice(4, 8)
FAMILY, READY, OWNED, SERIAL, TENANT, WORKLOADS, FIRST_END, LAST_END, PRICE = range(8, 17)


def widened(table: Array, columns: int) -> Array:
    return table if columns <= table.shape[1] else np.pad(table, ((0, 0), (0, columns)))


def least(values: Array, ties: Array, count: int) -> Array:
    """The places of the `count` least values. Equal ones go by `ties`, which are unique."""
    if len(values) > count:
        bound = np.partition(values, count - 1)[count - 1]
        below, equal = np.flatnonzero(values < bound), np.flatnonzero(values == bound)
        wanted = count - len(below)
        return np.concatenate([below, equal[np.argpartition(ties[equal], wanted - 1)[:wanted]]])
    return np.arange(len(values))


class HostIndex:
    def __init__(self, world: World) -> None:
        self.world = world
        self._start_over()

    def _start_over(self) -> None:
        self.hosts: list[Host] = []
        self.columns: dict[Host, int] = {}
        self.table = np.zeros((PRICE + 1, 0))
        self.families = Numbering()
        self.tenants: dict[str, int] = {}
        # The columns that have changed, for each keeper of figures of its own. Starting over drops them.
        self.stale: dict[int, set[int]] = {}
        self._family = np.zeros(0, np.intp)

    def sync(self) -> None:
        world, changed = self.world, self.world.changed_hosts("index")
        if changed is None or max(len(self.hosts), len(self.tenants)) > 2 * len(world.hosts) + 1000:
            self._start_over()
            changed = list(world.hosts.values())
        if not changed:
            return
        for host in changed:
            if host not in self.columns:
                self.columns[host] = len(self.hosts)
                self.hosts.append(host)
        self.table, columns = widened(self.table, len(self.hosts)), [self.columns[host] for host in changed]
        self.table[:, columns] = np.array([self._facts(host) for host in changed], float).T
        self._family = self.table[FAMILY].astype(np.intp)
        for stale in self.stale.values():
            stale.update(columns)

    def _facts(self, host: Host) -> tuple[float, ...]:
        size, ends = (
            add(host.capacity, host.external, -1),
            [w.expires_ms or NEVER_MS for w in host.work.values()],
        )
        is_ready = host.state == "ready" and self.world.hosts.get(host.name) is host
        tenant = (
            self.tenants.setdefault(next(iter(host.work.values())).spec.tenant, len(self.tenants))
            if ends
            else -1
        )
        facts = (self.families[host.family], is_ready, host.rented_ms is None, host.serial, tenant, len(ends))
        return (
            *size,
            *add(size, host.used, -1),
            *facts,
            min(ends, default=0),
            max(ends, default=0),
            host.price,
        )

    def suitable(self, spec: Spec, also: Callable[[Family], bool] | None = None) -> Array:
        """The columns of the hosts that could take the workload if they were empty."""
        self.sync()
        allowed = [
            not checks.family_refusal(self.world, spec, f) and (not also or also(f)) for f in self.families
        ]
        mask = np.array([*allowed, False])[self._family] & (self.table[READY] > 0)
        for size, need in zip(self.table[SIZE], spec.need, strict=True):
            if need:
                mask &= size >= need
        return np.flatnonzero(mask)

    def is_foreign(self, spec: Spec, columns: Array) -> Array:
        """For each host: whether its oldest workload's tenant may not share with this one."""
        if not self.world.isolated:
            return np.zeros(len(columns), bool)
        clashes = [not checks.may_share(self.world, spec.tenant, [tenant]) for tenant in self.tenants]
        return np.asarray(np.array([*clashes, False])[self.table[TENANT].take(columns).astype(np.intp)])

    def shortfall(self, spec: Spec, columns: Array) -> Array:
        """The largest share of the request that each host lacks; all of it, if another tenant keeps it out."""
        lacking = [
            1 - free[columns] / need for free, need in zip(self.table[FREE], spec.need, strict=True) if need
        ]
        return np.maximum.reduce([*lacking, np.where(self.is_foreign(spec, columns), 1.0, -np.inf)])  # type: ignore[no-any-return]

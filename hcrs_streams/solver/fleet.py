"""The hosts as rows of `sites`. Idle nodes are instead counted by kind, like offers with a limit."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from hcrs_streams.events.models import DIMENSIONS, GPU, NOTHING, Offer, Vector
from hcrs_streams.events.quantities import HOUR_MS, MICRO
from hcrs_streams.policy.hosts import NEVER_MS, Claim, Family, Host, Workload, add
from hcrs_streams.policy.world import World
from hcrs_streams.solver.catalog import interruption_share, priced_machines
from hcrs_streams.solver.layout import CLAIMS, MIN_BILLED_HOURS, RUNS, Array, new_sites
from hcrs_streams.solver.masks import Masks, grown

# Idle nodes that no rule or price tells apart: family, capacity, price, others' use, named resources.
Kind = tuple[Family, Vector, int, Vector, tuple[tuple[str, int], ...]]
# Machines that share their shadow prices.
Pool = tuple[Family, Vector]
_BASE = len(DIMENSIONS)
_NO_RUN = (0.0, 0.0, 0.0)
_serial = attrgetter("serial")


def _kind_of(host: Host) -> Kind:
    named = tuple(sorted(host.machine.resources.named.items()))
    return (host.family, host.capacity, host.price, host.external, named)


class Fleet:
    """Rows stay in the order in which the hosts appeared, so that ties break alike after a restart."""

    def __init__(self, world: World, masks: Masks) -> None:
        self.world, self.masks = world, masks
        self.sites = new_sites(0, masks.dims)
        self.hosts: list[Host] = []
        self.rows: dict[Host, int] = {}
        self.idle: dict[Kind, list[Host]] = {}
        # Ready hosts, by the number of their family.
        self.ready: Counter[int] = Counter()
        self.shadows: dict[Pool, list[float]] = {}
        # Room held for work at the head of the queue. Reservations are on the hosts themselves.
        self.holds: dict[Host, list[Claim]] = {}
        # Set when a kind appears or goes, or the count of ready hosts or of a kind's nodes changes.
        self.kinds_changed = self.counts_changed = True
        self._listed: dict[Host, tuple[Family | None, Kind | None]] = {}
        self._described: dict[Host, tuple[object, ...]] = {}

    def idle_kind(self, host: Host) -> Kind | None:
        return self._listed[host][1]

    def make_room(self, planned: int) -> None:
        self.sites = grown(self.sites, len(self.hosts) + planned)

    def update(self, hosts: Iterable[Host]) -> None:
        busy, fresh, shut = [], [], []
        for host in sorted(hosts, key=_serial):
            exists = self.world.hosts.get(host.name) is host
            if exists and host not in self.rows:
                self.rows[host] = len(self.hosts)
                self.hosts.append(host)
                self.make_room(0)
            if host not in self.rows:
                continue
            if self._list(host, exists and host.state == "ready"):
                busy.append(host)
                if self._described.get(host) != (facts := (host.family, host.capacity, host.price)):
                    self._described[host] = facts
                    fresh.append(host)
            else:
                shut.append(self.rows[host])
                self._described.pop(host, None)
                if exists and host.work:
                    # It takes no more, but its work may have to move.
                    busy.append(host)
                    fresh.append(host)
            if not exists:
                del self.rows[host], self._listed[host]
        if fresh:
            self.sites[[self.rows[host] for host in fresh]] = self.describe(fresh)
        if busy:
            self._write_loads(busy)
        if shut:
            self.sites["open"][shut] = False
        if len(self.hosts) > 2 * len(self.rows) + 64:
            self.sites, self.hosts = self.sites[list(self.rows.values())], list(self.rows)
            self.rows = {host: row for row, host in enumerate(self.hosts)}

    def _list(self, host: Host, is_ready: bool) -> bool:
        """Count the host under its family and its kind; returns whether it needs a row of its own."""
        is_idle = is_ready and not (
            host.work or host.rented_ms is not None or host.booked or host in self.holds
        )
        family, kind = listing = (host.family if is_ready else None, _kind_of(host) if is_idle else None)
        former_family, former_kind = former = self._listed.get(host, (None, None))
        self._listed[host] = listing
        if listing != former:
            self.counts_changed = True
            self.ready.subtract([self.masks.families[former_family]] if former_family else [])
            self.ready.update([self.masks.families[family]] if family else [])
            if former_kind:
                peers = self.idle[former_kind]
                del peers[bisect_left(peers, host.serial, key=_serial)]
            if kind:
                self.kinds_changed |= kind not in self.idle
                insort(self.idle.setdefault(kind, []), host, key=_serial)
        return is_ready and not is_idle

    def describe(self, hosts: list[Host]) -> Array:
        """Rows with what does not change as work comes and goes."""
        capacity = self.masks.vectors((host.capacity, {}) for host in hosts)
        risk = [
            interruption_share(self.world, h.machine) if isinstance(h.machine, Offer) else 0 for h in hosts
        ]
        price = np.array([host.price for host in hosts], float)
        sites = priced_machines(self.masks, [host.family for host in hosts], capacity, price, np.array(risk))
        sites["running"] = True
        if self.shadows:
            self.write_shadows(
                sites, list(range(len(hosts))), [(host.family, host.capacity) for host in hosts]
            )
        return sites

    def write_shadows(self, sites: Array, rows: list[int], pools: list[Pool]) -> None:
        rents = np.array([self.shadows.get(pool, NOTHING) for pool in pools], float).reshape(-1, _BASE)
        sites["rent"][rows] = rents.sum(axis=1)
        sites["shadow"][rows, :_BASE] = rents * sites["inverse"][rows, :_BASE]

    def set_shadows(self, shadows: dict[Pool, list[float]]) -> None:
        if shadows or self.shadows:
            self.shadows, self.kinds_changed = shadows, True
            pools = [(host.family, host.capacity) for host in self.hosts]
            self.write_shadows(self.sites, list(range(len(pools))), pools)

    def write_room(self, sites: Array, rows: list[int], hosts: list[Host]) -> None:
        free = ((add(add(h.capacity, h.used, -1), h.external, -1), _named_free(h)) for h in hosts)
        sites["room"][rows, : self.masks.dims] = np.maximum(0, self.masks.vectors(free))
        gpu_free = sites["gpu_free"]
        for row, host in zip(rows, hosts, strict=True):
            if host.capacity[GPU]:
                devices = host.gpu_free()
                gpu_free[row, : len(devices)] = devices

    def _write_loads(self, hosts: list[Host]) -> None:
        rows, sites, sharing = [self.rows[host] for host in hosts], self.sites, self.masks.sharing
        self.write_room(sites, rows, hosts)
        sites["appraised"][rows] = sites["claims"][rows] = 0
        sites["weight"][rows] = [(host.weight(host.used) - 1) / MICRO for host in hosts]
        sites["group"][rows] = [
            sharing.groups.get(next(iter(h.tenants)), 0) if h.tenants else -1 for h in hosts
        ]
        if self.world.accounts:
            sites["leased_ms"][rows] = [host.leased_until_ms for host in hosts]
        if sharing.bits:
            sites["present"][rows] = [sharing.present(host.tenants) for host in hosts]
        sites["runs"][rows] = [_runs(host) for host in hosts]
        for row, host in zip(rows, hosts, strict=True):
            if host.booked or host in self.holds:
                self._write_claims(sites[row], host)

    def _write_claims(self, site: Any, host: Host) -> None:
        claims = [*(workload.claim for workload in host.booked.values()), *self.holds.get(host, ())]
        sharing, tenants = self.masks.sharing, set[str]()
        # Whatever reaches a later instant has passed the earlier ones, so only those that are tighter count.
        steps: list[tuple[int, Array, set[str]]] = []
        for at_ms in sorted({claim.start_ms for claim in claims}):
            room = host.room_at(at_ms, claims)
            spare = np.maximum(0, self.masks.vectors([(room.free, room.named)])[0])
            tenants = tenants | {claim.spec.tenant for claim in claims if claim.start_ms == at_ms}
            if not steps or (spare < steps[-1][1]).any() or (self.world.isolated and tenants != steps[-1][2]):
                spare = np.minimum(spare, steps[-1][1]) if steps else spare
                steps.append((steps.pop()[0] if len(steps) == CLAIMS else at_ms, spare, tenants))
        site["claims"] = len(steps)
        for n, (at_ms, spare, tenants) in enumerate(steps):
            groups = {sharing.groups.get(tenant, 0) for tenant in tenants}
            site["claim_ms"][n], site["spare"][n, : len(spare)] = at_ms, spare
            site["claim_group"][n] = groups.pop() if len(groups) == 1 else -1
            site["claim_present"][n] = sharing.present(tenants)


def _named_free(host: Host) -> dict[str, int]:
    offered = host.machine.resources.named
    return offered and {name: host.named_free(name) for name in offered}


def _expected_end(workload: Workload) -> int:
    return workload.since_ms + workload.expected_ms


def _runs(host: Host) -> list[tuple[float, float, float]]:
    last = sorted((w for w in host.work.values() if not w.is_leaving), key=_expected_end)[: -RUNS - 1 : -1]
    runs = [
        (w.since_ms / HOUR_MS, w.expected_ms / HOUR_MS, (w.expires_ms or NEVER_MS) / HOUR_MS) for w in last
    ]
    if host.rented_ms is not None:
        # Its first minute is paid for, whatever runs.
        runs.append((host.rented_ms / HOUR_MS, MIN_BILLED_HOURS, host.rented_ms / HOUR_MS + MIN_BILLED_HOURS))
    return (runs + [_NO_RUN] * RUNS)[:RUNS]

"""Finds the fewest and cheapest workloads whose eviction makes room for one of higher priority."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from hcrs_streams.engine import host_index as columns
from hcrs_streams.engine.gate import tightest_devices
from hcrs_streams.engine.host_index import HostIndex, least, widened
from hcrs_streams.engine.state import State
from hcrs_streams.events.models import NOTHING, Vector
from hcrs_streams.policy import checks, prices
from hcrs_streams.policy.hosts import REGION, Host, Workload, add, domain_of
from hcrs_streams.solver.layout import Array

# How many of the likeliest hosts are worked through in full for one workload, and how many more if none serves.
HOSTS_TRIED = 2
MOST_HOSTS_TRIED = 200
LEVELS_KEPT = 8
# The rows of a level's table, about each host's evictable work: its sum, largest sizes, count, lowest
# priority and latest start.
TOTAL, LARGEST, COUNT, LOWEST, LATEST = slice(0, 4), slice(4, 8), 8, 9, 10

# How many are evicted, the highest priority among them, and the core-milliseconds of work lost.
Harm = tuple[int, int, int]


class Eviction(NamedTuple):
    victims: list[Workload]
    places: list[tuple[Host, list[int]]]
    harm: Harm


class Preemptor:
    def __init__(self, state: State, index: HostIndex) -> None:
        self.state, self.world, self.index = state, state.world, index
        self._levels: dict[int, Array] = {}

    @property
    def lowest_priority(self) -> float:
        """Only work above this can evict anything."""
        is_allowed = self.world.policy.queue.evict != "never"
        return min(self.state.running_by_priority, default=np.inf) if is_allowed else np.inf

    def may_evict(self, priority: float) -> bool:
        return self.lowest_priority < priority

    def plan(self, workload: Workload, avoided: Collection[Host]) -> Eviction | None:
        """Room for the workload, or for all of its gang. Nothing is evicted unless all of it fits."""
        spec, world = workload.spec, self.world
        replicas = workload.peers if spec.terms.gang else [workload]
        self.index.sync()
        regions = {family[REGION] for family in self.index.families}
        regions = {
            r for r in regions if (room := checks.site_room(world, spec, r)) is None or room >= len(replicas)
        }
        plans = []
        for part in [{region} for region in sorted(regions)] if len(replicas) > 1 else [regions]:
            found = self.index.suitable(spec, lambda family, part=part: family[REGION] in part)  # type: ignore[misc]
            found = (
                np.setdiff1d(found, [self.index.columns[host] for host in avoided], True)
                if avoided
                else found
            )
            plans.append(self._plan_within(replicas, found))
        return min(filter(None, plans), key=lambda plan: plan.harm, default=None)

    def _plan_within(self, replicas: list[Workload], found: Array) -> Eviction | None:
        first, spread = replicas[0], replicas[0].spec.terms.spread
        priority = self.world.priority_of(first.spec)
        found, rank = self._rank(first, found, priority)
        trials: dict[Host, Host] = {}
        gone: dict[Workload, None] = {}
        places: list[tuple[Host, list[int]]] = []
        in_domain = Counter(first.job.domains if first.job else ())
        ranked = iter(self._in_order(found, rank, len(replicas)))
        open_hosts: list[Host] = []
        for replica in replicas:
            options: list[tuple[Harm, int, Host, dict[Workload, None], Host]] = []
            # A host that has served one replica may serve the next, so it is tried again before new ones.
            while len(options) < HOSTS_TRIED and (
                host := open_hosts.pop() if open_hosts else next(ranked, None)
            ):
                if spread and in_domain[domain_of(spread.over, host.name, host.family)] >= spread.max:
                    continue
                trial = _without(trials.get(host, host), gone)
                victims = self._victims(replica, trial, priority, len(replicas))
                if victims is None:
                    continue
                # The rest of a victim's gang leaves too, and then no longer shares the host's price.
                leaving = dict.fromkeys(mate for victim in victims for mate in checks.with_gang(victim))
                for mate in leaving.keys() & trial.work.values():
                    trial.hold(mate, -1)
                if len(leaving) == len(victims) or self._admits(replica, trial, len(replicas)):
                    options.append((self._harm(leaving), host.serial, host, leaving, trial))
            if not options:
                return None
            _, _, host, leaving, trial = min(options, key=lambda option: option[:2])
            open_hosts += [option[2] for option in options]
            trials[host], gone = trial, gone | leaving
            places.append((host, tightest_devices(trial, first.spec)))
            trial.hold(replica.standing_in(places[-1][1], self.state.now_ms, priority), +1)
            if spread:
                in_domain[domain_of(spread.over, host.name, host.family)] += 1
        return Eviction(list(gone), places, self._harm(gone))

    def _in_order(self, found: Array, rank: Array, count: int) -> Iterator[Host]:
        serial, done = self.index.table[columns.SERIAL, found], 0
        for wanted in (HOSTS_TRIED + count, MOST_HOSTS_TRIED + 2 * count):
            best = least(rank, serial, wanted)
            yield from (
                self.index.hosts[c]
                for c in found[best[np.lexsort((serial[best], rank[best]))]][done:].tolist()
            )
            done = wanted

    def _rank(self, workload: Workload, found: Array, priority: int) -> tuple[Array, Array]:
        """The hosts on which evictions could be enough, and a guess at the harm on each."""
        level, free = self._level(priority), self.index.table[columns.FREE]
        fewest = self.index.table[columns.WORKLOADS].take(found) * self.index.is_foreign(workload.spec, found)
        is_enough = fewest <= level[COUNT].take(found)
        for d, need in enumerate(workload.spec.need):
            if need:
                lacking = need - free[d].take(found)
                is_enough &= lacking <= level[TOTAL][d].take(found)
                np.maximum(fewest, np.ceil(lacking / level[LARGEST][d].take(found)), out=fewest)
        found, age_ms = found[is_enough], self.state.now_ms - level[LATEST].take(found[is_enough])
        levels_up = level[LOWEST].take(found) - min(self.state.running_by_priority)
        return found, fewest[is_enough] + (1 - 1 / (1 + levels_up + age_ms / (age_ms + 3.6e6)))

    def _level(self, priority: int) -> Array:
        index = self.index
        if priority not in index.stale:
            if len(index.stale) >= LEVELS_KEPT:
                index.stale.clear()
            self._levels = {p: table for p, table in self._levels.items() if p in index.stale}
            self._levels[priority], index.stale[priority] = (
                np.zeros((LATEST + 1, 0)),
                set(range(len(index.hosts))),
            )
        table = self._levels[priority] = widened(self._levels[priority], len(index.hosts))
        if stale := list(index.stale[priority]):
            table[:, stale] = np.array([_evictable_facts(index.hosts[c], priority) for c in stale], float).T
            index.stale[priority].clear()
        return table

    def _harm(self, victims: Collection[Workload]) -> Harm:
        lost = sum(w.spec.need[0] * (self.state.now_ms - w.since_ms + 1) for w in victims)
        return len(victims), max((w.priority for w in victims), default=0), lost

    def _admits(self, workload: Workload, host: Host, count: int) -> bool:
        world, spec, now_ms = self.world, workload.spec, self.state.now_ms
        if checks.placement_refusal(world, workload, host, tightest_devices(host, spec), now_ms):
            return False
        if spec.terms.max_cost_per_hour is None and spec.tenant not in world.accounts:
            return True
        # The host's other work may yet be evicted for the rest of a gang, so the whole price has to be affordable.
        cost = prices.hourly_cost(
            world, spec, host, host.weight(spec.need if count > 1 else add(host.used, spec.need))
        )
        charged = count * prices.budget_rate(world, workload, host, cost, now_ms)
        return not checks.over_ceiling(spec, cost) and checks.affords(
            world, spec.tenant, charged, now_ms, workload.lease_end_ms(now_ms)
        )

    def _victims(self, workload: Workload, host: Host, priority: int, count: int) -> list[Workload] | None:
        """`host` is a copy, from which the victims are taken."""
        spec, now_ms = workload.spec, self.state.now_ms

        def harm(w: Workload) -> tuple[int, int, int, int]:
            size = len(w.job.replicas) if w.job and w.spec.terms.gang else 1
            return size, w.priority, w.spec.need[0] * (now_ms - w.since_ms + 1), -w.serial

        rivals = {
            tenant for tenant in host.tenants if not checks.may_share(self.world, spec.tenant, [tenant])
        }
        anchor = spec.terms.near and spec.terms.near.workload and f"{spec.tenant}/{spec.terms.near.workload}"
        evictable = [w for w in _evictable(host, priority) if not anchor or w.name != anchor]
        forced = [w for w in evictable if w.spec.tenant in rivals]
        for victim in forced:
            host.hold(victim, -1)
        if not rivals.isdisjoint(host.tenants):
            return None
        if self._admits(workload, host, count):
            return forced
        lower, (cpu, memory, storage, gpu) = (
            [w for w in evictable if w.spec.tenant not in rivals],
            _lacking(host, spec.need),
        )
        enough = (
            w
            for w in lower
            if (n := w.spec.need)[0] >= cpu and n[1] >= memory and n[2] >= storage and n[3] >= gpu
        )
        for victim in sorted((w for w in enough if not (w.job and w.spec.terms.gang)), key=harm):
            host.hold(victim, -1)
            if self._admits(workload, host, count):
                return [*forced, victim]
            host.hold(victim, +1)
        victims: list[Workload] = []
        lower.sort(key=harm)
        while not victims or not self._admits(workload, host, count):
            if not lower:
                return None
            lacking = _lacking(host, spec.need)
            victims.append(max(lower, key=lambda w: _covered(w, lacking)) if any(lacking) else lower[0])
            lower.remove(victims[-1])
            host.hold(victims[-1], -1)
        # A later victim may have made an earlier one needless.
        for victim in victims[::-1]:
            host.hold(victim, +1)
            if self._admits(workload, host, count):
                victims.remove(victim)
            else:
                host.hold(victim, -1)
        return [*forced, *victims]


def _without(host: Host, leaving: Collection[Workload]) -> Host:
    return host.without(
        [workload for workload in host.work.values() if workload in leaving] if leaving else []
    )


def _evictable(host: Host, priority: int) -> list[Workload]:
    return [w for w in host.work.values() if w.priority < priority and checks.is_evictable(w)]


def _evictable_facts(host: Host, priority: int) -> tuple[int, ...]:
    lower = _evictable(host, priority)
    needs = list(zip(NOTHING, *(w.spec.need for w in lower), strict=True))
    lowest, latest_ms = (
        min((w.priority for w in lower), default=priority),
        max((w.since_ms for w in lower), default=0),
    )
    return (*map(sum, needs), *(max(1, *amounts) for amounts in needs), len(lower), lowest, latest_ms)


def _lacking(host: Host, need: Vector) -> Vector:
    short = add(add(add(need, host.used), host.external), host.capacity, -1)
    cpu, memory, storage, gpu = (
        max(0, amount) if wanted else 0 for amount, wanted in zip(short, need, strict=True)
    )
    return cpu, memory, storage, gpu


def _covered(workload: Workload, lacking: Vector) -> float:
    """How much of what is lacking its eviction gives, for each workload that has to leave with it."""
    gives = sum(
        min(1, amount / short) for amount, short in zip(workload.spec.need, lacking, strict=True) if short
    )
    return gives / (len(workload.peers) if workload.spec.terms.gang else 1)

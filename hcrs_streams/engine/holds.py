"""Room held for work at the head of the queue. Other work may use it if its lease ends first."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from hcrs_streams.engine import host_index as columns
from hcrs_streams.engine.host_index import HostIndex, least
from hcrs_streams.engine.state import State
from hcrs_streams.events.codec import Json, Spec
from hcrs_streams.events.models import NOTHING
from hcrs_streams.policy import checks, prices
from hcrs_streams.policy.hosts import NEVER_MS, REGION, Claim, Host, Workload, add, domain_of, lease_end
from hcrs_streams.solver.layout import Array


class Hold(NamedTuple):
    """`hosts` has an item for each replica."""

    start_ms: int
    hosts: list[Host]


def holds_of(state: State) -> dict[Workload, Hold]:
    """The recorded holds whose workloads still wait."""
    return {
        workload: Hold(held["start_ms"], [state.hosts[name] for name in held["hosts"]])
        for held in state.holds
        if (workload := state.workloads.get(held["key"]))
        and workload.line
        and workload.serial == held["serial"]
    }


def as_records(holds: dict[Workload, Hold]) -> list[Json]:
    return [
        {
            "key": w.key,
            "serial": w.serial,
            "start_ms": hold.start_ms,
            "hosts": [host.name for host in hold.hosts],
        }
        for w, hold in holds.items()
    ]


def as_claims(holds: dict[Workload, Hold]) -> dict[Host, list[Claim]]:
    claims: dict[Host, list[Claim]] = {}
    for workload, hold in holds.items():
        for host in hold.hosts:
            claim = Claim(hold.start_ms, lease_end(workload.spec, hold.start_ms), workload.spec)
            claims.setdefault(host, []).append(claim)
    return claims


class Forecaster:
    """Finds when owned nodes will have room, if every lease runs to its end."""

    def __init__(self, state: State, index: HostIndex) -> None:
        self.state, self.index = state, index

    def owned(self, spec: Spec) -> Array:
        found = self.index.suitable(spec)
        return found[self.index.table[columns.OWNED, found] > 0]  # type: ignore[no-any-return]

    def earliest(self, workload: Workload, found: Array, former: Hold | None = None) -> Hold | None:
        """Among these columns of the index. A former hold is kept unless it has slipped."""
        spec, index = workload.spec, self.index
        count = len(workload.peers) if spec.terms.gang else 1
        if former and np.isin([index.columns[host] for host in former.hosts], found, kind="table").all():
            kept = self._soonest(workload, list(dict.fromkeys(former.hosts)), count)
            if kept and kept.start_ms <= former.start_ms:
                return kept
        parts = [found]
        if count > 1:
            region_of = np.array([family[REGION] for family in index.families])[
                index.table[columns.FAMILY, found].astype(int)
            ]
            parts = [found[region_of == region] for region in np.unique(region_of)]
        holds = (self._soonest(workload, self._promising(spec, part, count), count) for part in parts)
        return min(filter(None, holds), key=lambda hold: hold.start_ms, default=None)

    def _promising(self, spec: Spec, found: Array, count: int) -> list[Host]:
        table, serial = self.index.table, self.index.table[columns.SERIAL, found]
        if len(found) > 16 + count:
            measures = (
                self.index.shortfall(spec, found),
                table[columns.FIRST_END, found],
                table[columns.LAST_END, found],
            )
            found = found[
                np.unique(np.concatenate([least(measure, serial, count + 1) for measure in measures]))
            ]
        return [self.index.hosts[column] for column in found.tolist()]

    def _soonest(self, workload: Workload, hosts: list[Host], count: int) -> Hold | None:
        spread, chosen = workload.spec.terms.spread, []
        in_domain = Counter(workload.job.domains if workload.job else ())
        slots = [
            (at_ms, host.serial, host) for host in hosts for at_ms in self._slots(workload.spec, host, count)
        ]
        for at_ms, _, host in sorted(slots, key=lambda slot: slot[:2]):
            domain = domain_of(spread.over, host.name, host.family) if spread else ""
            in_domain[domain] += 1
            if not spread or in_domain[domain] <= spread.max:
                chosen.append(host)
            if len(chosen) == count:
                return Hold(at_ms, chosen)
        return None

    def _slots(self, spec: Spec, host: Host, most: int) -> list[int]:
        """When the host will have room for one such workload, for two, and so on. Work with no lease never leaves."""
        world, now_ms, slots = self.state.world, self.state.now_ms, list[int]()
        if checks.over_ceiling(spec, prices.hourly_cost(world, spec, host, host.weight(host.capacity))):
            return slots
        claims, work = [workload.claim for workload in host.booked.values()], host.work.values()
        ends = [(now_ms, NOTHING), *((w.expires_ms, w.spec.need) for w in work if w.expires_ms)]
        rivals = {tenant for tenant in host.tenants if not checks.may_share(world, spec.tenant, [tenant])}
        from_ms = max([now_ms, *(w.expires_ms or NEVER_MS for w in work if w.spec.tenant in rivals)])
        free = add(add(host.capacity, host.external, -1), host.used, -1)
        for at_ms, need in sorted([*ends, *((claim.end_ms, NOTHING) for claim in claims)]):
            free = add(free, need)
            fitting = min(most, *(room // n for room, n in zip(free, spec.need, strict=True) if n))
            if fitting <= len(slots) or at_ms < from_ms:
                continue
            if slots or checks.fits_beside(world, spec, host, claims, None, at_ms, lease_end(spec, at_ms)):
                slots += [at_ms] * (fitting - len(slots))
            if len(slots) == most:
                break
        return slots

"""Moves that the solver proposes, held against the plain rules and priced."""

from collections import Counter
from dataclasses import dataclass, field, replace

from hcrs_streams.engine.asking import Allowances, Asker
from hcrs_streams.engine.gate import tightest_devices
from hcrs_streams.engine.moves import overlap_ms
from hcrs_streams.events.models import CPU, GPU, STORAGE
from hcrs_streams.events.quantities import HOUR_MS
from hcrs_streams.events.reasons import Cause
from hcrs_streams.policy import checks, prices
from hcrs_streams.policy.hosts import PURCHASE, REGION, Host, Workload, add
from hcrs_streams.solver.changes import Change
from hcrs_streams.solver.tuning import HORIZON_MS

Places = dict[Host, list[tuple[Workload, list[int]]]]


@dataclass(slots=True)
class Plan:
    """`places` has the moves that can start now. The rest of the change is found again once they have made room.

    It has none if the rules keep back some of its work, which is then `refused`.
    """

    change: Change
    places: Places = field(default_factory=dict)
    refused: list[Workload] = field(default_factory=list)

    @property
    def work(self) -> list[Workload]:
        return [workload for placed in self.places.values() for workload, _ in placed]

    @property
    def rents(self) -> bool:
        return any(not host.name and host.family[PURCHASE] != "reserved" for host in self.places)

    def cause(self, workload: Workload, to: Host) -> Cause:
        was = workload.host
        assert was
        if was.rented_ms is not None and to.rented_ms is None:
            return Cause.OWNED
        if was.rented_ms is None and was in self.change.places:
            return Cause.EXCHANGE
        return Cause.CONSOLIDATION if was.family[REGION] == to.family[REGION] else Cause.REGION


class Planner:
    def __init__(self, asker: Asker) -> None:
        self.asker, self.state, self.world = asker, asker.state, asker.state.world

    def plan(self, change: Change) -> Plan:
        """The rules have to allow all of it. Room made in vain would go back to those that left it."""
        work = [workload for coming in change.places.values() for workload in coming]
        if not self._may_rent([host for host in change.places if not host.name]):
            return Plan(change)
        if refused := self._over_allowance(work) or self._in_buffer(change, work) or self._over_site(change):
            return Plan(change, refused=refused)
        going, places, charges = set(work), Places(), dict[Workload, int]()
        for host, coming in change.places.items():
            if placed := self._seat(host.without([]), coming, charges):
                places[host] = placed
            if len(placed) < len(coming):
                emptier = host.without([w for w in host.work.values() if w.is_leaving or w in going])
                # Those with the most GPUs go first, as in the solver.
                by_size = sorted(coming, key=lambda workload: -workload.spec.need[GPU])
                seated = dict(self._seat(emptier, by_size, charges))
                refused += [workload for workload in coming if workload not in seated]
        refused += self._over_budget(charges)
        return Plan(change, {} if refused else places, refused)

    def _seat(
        self, trial: Host, work: list[Workload], charges: dict[Workload, int]
    ) -> list[tuple[Workload, list[int]]]:
        """Those that may go on a copy of a host, with their devices. `charges` gets what budgets would pay."""
        world, now_ms, placed = self.world, self.state.now_ms, []
        for workload in work:
            spec, gpus = workload.spec, tightest_devices(trial, workload.spec)
            cost = prices.hourly_cost(world, spec, trial, trial.weight(add(trial.used, spec.need)))
            if not (
                workload.key in trial.work
                or (trial.family[PURCHASE] == "spot" and not checks.is_evictable(workload))
                or checks.placement_refusal(world, workload, trial, gpus, now_ms)
                or checks.cost_refusal(world, workload, trial, cost, now_ms)
            ):
                if spec.tenant in world.accounts:
                    rate = prices.budget_rate(world, workload, trial, cost, now_ms)
                    charges[workload] = max(rate, charges.get(workload, 0))
                trial.hold(workload.standing_in(gpus, now_ms, workload.priority), +1)
                placed.append((workload, gpus))
        return placed

    def _over_allowance(self, work: list[Workload]) -> list[Workload]:
        allowances = Allowances(self.state)
        return [w for w in work if not (checks.is_movable(w) and allowances.take(w.spec, 1)[0])]

    def _over_site(self, change: Change) -> list[Workload]:
        """The work for which a resource that its new site shares would have run out."""
        world, taken, refused = self.world, Counter[tuple[str, str]](), []
        for host, workload in ((h, w) for h, coming in change.places.items() for w in coming if w.spec.named):
            named = workload.spec.named
            wanted = {
                (host.family[REGION], name): named[name] for name in named.keys() & world.site_resources
            }
            if any(taken[key] + amount > world.site_free(*key) for key, amount in wanted.items()):
                refused.append(workload)
            else:
                taken.update(wanted)
        return refused

    def _in_buffer(self, change: Change, work: list[Workload]) -> list[Workload]:
        """The work that would take the owned room which is kept for what spot may lose."""
        if not (buffer := self.asker.buffer()):
            return []
        freed = sum(w.spec.need[CPU] for w in work if w.host and w.host.family in buffer.families)
        coming = (w for host, some in change.places.items() if host.family in buffer.families for w in some)
        spare = freed + max(0, buffer.spare)
        return [workload for workload in coming if (spare := spare - workload.spec.need[CPU]) < 0]

    def _over_budget(self, charges: dict[Workload, int]) -> list[Workload]:
        """The second copies that no longer fit their budget once the earlier ones are charged."""
        world, now_ms, refused = self.world, self.state.now_ms, []
        tenants = {workload.spec.tenant for workload in charges}
        trials = {tenant: replace(world.accounts[tenant]) for tenant in tenants}
        for workload, rate in charges.items():
            account, budget = trials[workload.spec.tenant], world.tenant(workload.spec.tenant).budget
            if budget and not account.holds(budget, rate, now_ms, workload.lease_end_ms(now_ms)):
                refused.append(workload)
            else:
                account.charge(rate, now_ms, workload.lease_end_ms(now_ms))
        return refused

    def _may_rent(self, planned: list[Host]) -> bool:
        """Another plan of this round may have taken the last of an offer, or of the licences."""
        world, cores = self.world, sum(host.benefit_cores for host in planned)
        counts = Counter(host.offer_key for host in planned)
        has_licences = (
            not cores or world.benefit_cores_used + cores <= world.policy.pricing.hybrid_benefit_cores
        )
        return has_licences and all(
            checks.may_rent(world, world.offers[key].event, False, n) for key, n in counts.items()
        )

    def saving_per_hour(self, plan: Plan) -> int:
        """In micro-dollars, with the overhead of moving spread over the time in which it has to pay."""
        world, work = self.world, plan.work
        hours = min(HORIZON_MS, max(w.remaining_ms(self.state.now_ms) for w in work)) / HOUR_MS
        sources = {w.host for w in work if w.host} - plan.places.keys()
        emptied = [host for host in sources if all(w.is_leaving or w in work for w in host.work.values())]
        starting = [host for host in plan.places if not host.work]
        staying = -prices.added_rate(world, [], emptied)
        moving, copying = staying + prices.added_rate(world, starting, emptied), 0
        for host, placed in plan.places.items():
            for workload, _ in placed:
                assert workload.host
                was, spec = workload.host.family[REGION], workload.spec
                staying += prices.egress_rate(world, spec, was)
                moving += prices.egress_rate(world, spec, host.family[REGION])
                copying += spec.need[STORAGE] * world.egress_per_gb(was, host.family[REGION]) >> 30
        return round(staying - moving - (staying * overlap_ms(world) / HOUR_MS + copying) / hours)

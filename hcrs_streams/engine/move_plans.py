"""Moves that the solver proposes, held against the plain rules and priced."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from hcrs_streams.engine.asking import Allowances, Asker
from hcrs_streams.engine.gate import tightest_devices
from hcrs_streams.engine.moves import overlap_ms
from hcrs_streams.events.models import CPU, STORAGE
from hcrs_streams.events.quantities import HOUR_MS
from hcrs_streams.events.reasons import Cause
from hcrs_streams.policy import checks, prices
from hcrs_streams.policy.hosts import PURCHASE, REGION, Host, Workload, add
from hcrs_streams.solver.rearrange import Change
from hcrs_streams.solver.tuning import HORIZON_MS

Places = dict[Host, list[tuple[Workload, list[int]]]]


@dataclass(slots=True)
class Plan:
    """`places` has the moves that can start now. The rest of the change is found again once they have made room."""

    change: Change
    places: Places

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

    def plan(self, change: Change) -> Plan | None:
        """None unless the rules allow all of it. Room made in vain would go back to those that left it."""
        work = [workload for coming in change.places.values() for workload in coming]
        if not (self._may_double(work) and self._may_rent([host for host in change.places if not host.name])):
            return None
        owned_cpu = sum(
            w.spec.need[CPU] for h, coming in change.places.items() if h.rented_ms is None for w in coming
        ) - sum(w.spec.need[CPU] for w in work if w.host and w.host.rented_ms is None)
        if owned_cpu > 0 and self.asker.takes_buffer(owned_cpu):
            return None
        going, places, charges = set(work), Places(), dict[Workload, int]()
        for host, coming in change.places.items():
            if placed := self._seat(host.without([]), coming, charges):
                places[host] = placed
            if len(placed) < len(coming):
                emptier = host.without([w for w in host.work.values() if w.is_leaving or w in going])
                # Those with the most GPUs go first, as in the solver.
                by_size = sorted(coming, key=lambda workload: -workload.spec.need[-1])
                if len(self._seat(emptier, by_size, charges)) < len(coming):
                    return None
        return Plan(change, places) if places and self._affords(charges) else None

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
                or checks.cost_refusal(world, spec, trial, cost, now_ms)
            ):
                if spec.tenant in world.accounts:
                    rate = prices.budget_rate(world, spec, trial, cost, now_ms)
                    charges[workload] = max(rate, charges.get(workload, 0))
                trial.hold(workload.standing_in(gpus, now_ms, workload.priority), +1)
                placed.append((workload, gpus))
        return placed

    def _may_double(self, work: list[Workload]) -> bool:
        allowances = Allowances(self.state)
        return all(checks.is_movable(workload) and allowances.take(workload.spec, 1)[0] for workload in work)

    def _affords(self, charges: dict[Workload, int]) -> bool:
        """Whether each budget would hold all its second copies, were each as dear as the dearest."""
        world, now_ms, by_tenant = self.world, self.state.now_ms, defaultdict[str, list[Workload]](list)
        for workload in charges:
            by_tenant[workload.spec.tenant].append(workload)
        for tenant, work in by_tenant.items():
            spans = [(1, now_ms, checks.lease_end(workload.spec, now_ms)) for workload in work]
            budget = world.tenant(tenant).budget
            most = world.accounts[tenant].ceiling(budget, spans) if budget else None
            if most is not None and any(charges[workload] > most for workload in work):
                return False
        return True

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
        staying = sum(prices.marginal_rate(world, host) for host in emptied)
        moving, copying = sum(prices.marginal_rate(world, host) for host in plan.places if not host.work), 0
        for host, placed in plan.places.items():
            for workload, _ in placed:
                assert workload.host
                was, spec = workload.host.family[REGION], workload.spec
                staying += prices.egress_rate(world, spec, was)
                moving += prices.egress_rate(world, spec, host.family[REGION])
                copying += spec.need[STORAGE] * world.egress_per_gb(was, host.family[REGION]) >> 30
        return round(staying - moving - (staying * overlap_ms(world) / HOUR_MS + copying) / hours)

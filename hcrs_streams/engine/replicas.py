"""Places work whose replicas constrain each other: gangs, spreads, and resources that a site shares."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from hcrs_streams.engine.asking import Allowances, Asker
from hcrs_streams.engine.round import Round
from hcrs_streams.events.codec import Spec
from hcrs_streams.events.reasons import Rule
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import REGION, Family, Workload, domain_of, family_of
from hcrs_streams.policy.world import World
from hcrs_streams.solver.layout import Array
from hcrs_streams.solver.solver import Target

# A preview stops after so many, and the rest is previewed once those have started.
MOST_STEPS = 64


class Attempt(NamedTuple):
    targets: list[Target]
    count: int  # type: ignore[assignment]
    cost: float
    surveys: Array


def _joined(attempts: list[Attempt]) -> Attempt:
    targets = [target for attempt in attempts for target in attempt.targets]
    return Attempt(
        targets, sum(a.count for a in attempts), sum(a.cost for a in attempts), attempts[0].surveys
    )


def is_entangled(world: World, workload: Workload) -> bool:
    spec = workload.spec
    if workload.job and (spec.terms.gang or spec.terms.spread):
        return True
    return world.uses_site_resource(spec)


class ReplicaPlacer:
    def __init__(self, asker: Asker, round_: Round, line: str, owned_only: bool) -> None:
        self.asker, self.round, self.line = asker, round_, line
        self.state, self.world = round_.state, round_.state.world
        self.first = self.state.queue.head(line)
        self.spec: Spec = self.first.spec
        self.spread = self.spec.terms.spread if self.first.job else None
        self.is_gang = self.first.job and self.spec.terms.gang
        self.owned_only = [line] * owned_only
        # What earlier steps of a `preview` would take: workloads by region, and by domain.
        self._in_regions, self._in_domains = Counter[str](), Counter[str]()

    def preview(self, count: int) -> Attempt:
        """What placing that many would come to, in all its steps. Nothing is started."""
        if self.is_gang:
            return self._gang()
        steps = [self._some(count)]
        while steps[-1].count and (count := count - steps[-1].count) and len(steps) < MOST_STEPS:
            for target in steps[-1].targets:
                family = self._family_of(target)
                self._in_regions[family[REGION]] += len(target.work)
                if self.spread:
                    self._in_domains[domain_of(self.spread.over, "", family)] += len(target.work)
            steps.append(self._some(count))
        return _joined(steps)

    def _family_of(self, target: Target) -> Family:
        if target.offer:
            return family_of(self.world.offers[target.offer].event, self.world.selector_keys)
        assert target.host
        return target.host.family

    def place(self) -> Array | None:
        """Start what can start now. If nothing can, returns a survey that says why."""
        is_own_line = self.first.job and self.spread and self.spec.tenant not in self.world.accounts
        wanted = len(self.state.queue[self.line]) if is_own_line else 1
        attempt = self._gang() if self.is_gang else self._some(wanted)
        if not attempt.targets:
            return attempt.surveys
        with self.asker.explained(self.round, [self.spec], attempt.surveys):
            started = sum(
                self.asker.gate.commit(self.round, target, [self.line], [self.spec])
                for target in attempt.targets
            )
        if self.is_gang and 0 < started < attempt.count:
            raise RuntimeError(f"only {started} replicas of the gang {self.first.name} passed the rules")
        return None if started else attempt.surveys

    def _try(self, count: int, refusal: Callable[[Family], Rule | None], paid_for: int = 0) -> Attempt:
        """With `paid_for`, the budget has to cover that many."""
        solver = self.asker.solver
        _, problem = self.asker.pose([self.line], [max(count, paid_for)], self.owned_only)
        problem.classes["count"] = count
        per_host = self.spread.max if self.spread and self.spread.over == "host" else 0
        taken = self.first.job.domains if per_host and self.first.job else {}
        replicas = {self.state.hosts[name]: n for name, n in taken.items() if n}
        solution = solver.solve_narrowed(problem, refusal, per_host, replicas)
        targets = solver.targets(solution.jobs)
        return Attempt(
            targets, sum(len(t.work) for t in targets), float(problem.run["best_cost"][0]), solution.surveys
        )

    def _families(self) -> list[Family]:
        return self.asker.solver.open_families(self.asker.pose([self.line], [1])[1])

    def _domain_room(self, family: Family) -> int | None:
        if not self.spread or self.spread.over == "host" or not self.first.job:
            return None
        domain = domain_of(self.spread.over, "", family)
        return max(0, self.spread.max - self.first.job.domains[domain] - self._in_domains[domain])

    def _site_room(self, family: Family) -> int | None:
        room = checks.site_room(self.world, self.spec, family[REGION])
        return room and max(0, room - self._in_regions[family[REGION]])

    def _refusal(self, family: Family, wanted: int = 1) -> Rule | None:
        if (room := self._site_room(family)) is not None and room < wanted:
            return Rule.SITE_RESOURCE
        return Rule.SPREAD if self._domain_room(family) == 0 else None

    def _some(self, wanted: int) -> Attempt:
        """As many as every open site and domain could take, wherever the solver puts them."""
        count, _ = Allowances(self.state).take(self.spec, wanted)
        for family in self._families() if count > 1 else ():
            count = min(count, self._site_room(family) or count, self._domain_room(family) or count)
        return self._try(count, self._refusal)

    def _gang(self) -> Attempt:
        count, families = len(self.first.peers), self._families()
        regions = sorted({family[REGION] for family in families if not self._refusal(family, count)})
        whole = [
            found for region in regions if (found := self._in_region(region, families, count)).count == count
        ]
        if whole:
            return min(whole, key=lambda attempt: attempt.cost)
        return self._try(1, lambda family: self._refusal(family, count), count)._replace(targets=[])

    def _in_region(self, region: str, families: list[Family], count: int) -> Attempt:
        if not self.spread or self.spread.over == "host":
            return self._try(count, lambda family: None if family[REGION] == region else Rule.GANG)

        def in_zone(zone: str, wanted: int) -> Attempt:
            return self._try(
                wanted, lambda f: None if domain_of("zone", "", f) == zone else Rule.SPREAD, count
            )

        zones = sorted({domain_of("zone", "", family) for family in families if family[REGION] == region})
        tried = [(in_zone(zone, min(count, self.spread.max)), zone) for zone in zones]
        chosen: list[Attempt] = []
        for attempt, zone in sorted(tried, key=lambda pair: (pair[0].cost / max(1, pair[0].count), pair[1])):
            if left := count - sum(each.count for each in chosen):
                chosen.append(attempt if attempt.count <= left else in_zone(zone, left))
        return _joined(chosen)

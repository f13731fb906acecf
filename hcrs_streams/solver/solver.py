"""From classes of waiting work to proposed placements, with the reasons."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from hcrs_streams.events.codec import Json, Spec
from hcrs_streams.events.models import CPU, MAX_GPUS, OfferKey
from hcrs_streams.events.quantities import HOUR_MS, MICRO
from hcrs_streams.events.reasons import Rule
from hcrs_streams.forecast.history import History
from hcrs_streams.policy.hosts import Claim, Family, Host
from hcrs_streams.policy.world import World
from hcrs_streams.solver import tuning
from hcrs_streams.solver.layout import CODE, LIMIT, RULES, TERM_NAMES, Array, Problem
from hcrs_streams.solver.search import Solution, search
from hcrs_streams.solver.strategies import strategy_named
from hcrs_streams.solver.tables import Tables

# About how many hosts a round weighs in full, over all its classes.
HOSTS_WEIGHED = 2000
TALLY_NAMES = ("fit", *map(str, RULES), "outpriced")
CLASS_KEY_LENGTH = 12
_NO_OUTLOOK: Json = {}


@dataclass(slots=True)
class Target:
    """A host, or an offer to rent, and for each workload on it the index of its class and its GPUs."""

    host: Host | None
    offer: OfferKey | None = None
    with_benefit: bool = False
    work: list[tuple[int, list[int]]] = field(default_factory=list)


class Solver:
    def __init__(self, world: World, history: History) -> None:
        self.world, self.history = world, history
        self.holds: dict[Host, list[Claim]] = {}
        self._start_over()

    def _start_over(self) -> None:
        policy = self.world.policy
        self.strategy, self.tables = strategy_named(policy.strategy), Tables(self.world)
        weight = self.strategy.latency_weight
        self.tables.masks.latency_weight = policy.objective.latency / MICRO if weight is None else weight
        self._settings = self.strategy.settings()

    def looks_ahead(self) -> bool:
        if not self.tables.is_current:
            self._start_over()
        return self.strategy.looks_ahead

    def sync(self, now_ms: int, outlook: Json) -> Json:
        """Bring the tables up to date. Returns as much of the outlook as the strategy heeds."""
        outlook = outlook if self.looks_ahead() else _NO_OUTLOOK
        self.tables.sync(now_ms, outlook, self.holds)
        return outlook

    def pose_bare(self, now_ms: int, outlook: Json, specs: Sequence[Spec]) -> Problem:
        """With nothing to place, and no run times."""
        self.sync(now_ms, outlook)
        return self.tables.pose(now_ms, specs, [0] * len(specs), self._settings.copy())

    def pose(self, now_ms: int, outlook: Json, specs: Sequence[Spec], counts: Sequence[int]) -> Problem:
        outlook = self.sync(now_ms, outlook)
        problem = self.tables.pose(now_ms, specs, counts, self._settings.copy())
        classes, run = problem.classes, problem.run[0]
        expected_ms, errors = np.array([self.history.estimate(spec, now_ms) for spec in specs]).T
        run["discount"] = discount = ("demand" in outlook) / tuning.FAR_HOURS
        classes["ends_hours"] = (now_ms + expected_ms) / HOUR_MS
        classes["hours"] = hours = expected_ms / (HOUR_MS + expected_ms * discount)
        if self.strategy.looks_ahead and errors.any():
            stakes = hours * np.maximum(1, classes["count"]) * classes["need"][:, 0]
            run["spread"] = tuning.SPREAD * sum((stakes * errors).tolist()) / sum(stakes.tolist())
        run["scan"] = max(8, HOSTS_WEIGHED // len(specs))
        for name, default in (("load", 1), ("turnover_hours", 0), ("slivers", 0)):
            run[name] = outlook.get(name, default)
        if "movable" in outlook:
            run["reuse"] += (1 - run["reuse"]) * outlook["movable"]
        return problem

    def solve(self, problem: Problem, idle_ms: int, in_order: bool) -> Solution:
        """With `in_order`, an earlier class takes what it can before a later one gets anything."""
        run = problem.run[0]
        run["in_order"], run["most_work"] = (
            in_order,
            min(int(run["most_work"]), tuning.WORK_PER_IDLE_MS * idle_ms),
        )
        return self.strategy.solve(problem)

    def open_families(self, problem: Problem) -> list[Family]:
        """Those that the fixed rules leave the first class, and that have a host or an offer."""
        counts = problem.families["hosts"] + problem.families["offers"]
        is_open = (problem.terms[problem.classes["profile"][0]]["rule"] == 0) & (counts > 0)
        return sorted(family for family, number in self.tables.masks.families.items() if is_open[number])

    def _narrowed(self, problem: Problem, refusal: Callable[[Family], Rule | None]) -> Problem:
        """A problem of one class, with further families closed."""
        numbers, terms = self.tables.masks.families, problem.terms[problem.classes["profile"]]
        for family in self.open_families(problem):
            if rule := refusal(family):
                terms["rule"][0, numbers[family]] = CODE[rule]
        problem.classes["profile"] = 0
        return problem._replace(terms=terms)

    @contextmanager
    def closing(self, problem: Problem, hosts: Iterable[Host]) -> Iterator[None]:
        """Keep work off these hosts for a while."""
        rows = [self.tables.fleet.rows[host] for host in hosts]
        were_open, problem.sites["open"][rows] = problem.sites["open"][rows], False
        try:
            yield
        finally:
            problem.sites["open"][rows] = were_open

    @contextmanager
    def renting_only(self, problem: Problem) -> Iterator[None]:
        problem.pools[problem.supply["pool"][: len(self.tables.kinds), LIMIT]] = 0
        with self.closing(problem, self.tables.fleet.rows):
            yield

    def has_hosts(self, family: Family) -> bool:
        return self.tables.fleet.ready[self.tables.masks.families[family]] > 0

    def free_cpu(self, families: Collection[Family]) -> float:
        """Millicores on the ready hosts, as of the last `sync`."""
        fleet, numbers = self.tables.fleet, [self.tables.masks.families[family] for family in families]
        sites = fleet.sites[: len(fleet.hosts)]
        busy = sites["room"][:, CPU][sites["open"] & np.isin(sites["family"], numbers)].sum()
        idle = ((kind, hosts) for kind, hosts in fleet.idle.items() if kind[0] in families)
        return float(busy) + sum(len(hosts) * (kind[1][CPU] - kind[3][CPU]) for kind, hosts in idle)

    def as_last_resort(
        self, problem: Problem, is_avoided: Callable[[Family], bool], rows: list[int]
    ) -> Problem:
        """These classes avoid such machines. That is a price and no rule, so nothing waits because of it."""
        terms = problem.terms[problem.classes["profile"]]
        avoided = [number for family, number in self.tables.masks.families.items() if is_avoided(family)]
        terms["rate"][np.ix_(rows, avoided)] += tuning.LAST_RESORT
        problem.classes["profile"] = np.arange(len(terms))
        return problem._replace(terms=terms)

    def solve_narrowed(
        self,
        problem: Problem,
        refusal: Callable[[Family], Rule | None],
        per_host: int,
        replicas: Mapping[Host, int],
    ) -> Solution:
        """Place one class under further rules: some families are closed, and each host takes only so many."""
        problem = self._narrowed(problem, refusal)
        problem.classes["per_site"] = per_host
        problem.run["most_work"] = problem.run["least_work"]
        rows = [self.tables.fleet.rows[host] for host in replicas]
        problem.sites["replicas"][rows] = list(replicas.values())
        solution = search(problem)
        problem.sites["replicas"][rows] = 0
        return solution

    def targets(self, jobs: Array) -> list[Target]:
        """Where these rows of a solution go. It must be called before the next `pose`."""
        tables, targets = self.tables, {}
        taken = [0] * len(tables.kinds)
        for kind, site, origin, gpus, licensed, _ in jobs.tolist():
            if site < 0:
                continue
            if site not in targets:
                if origin < 0:
                    targets[site] = Target(tables.fleet.hosts[site])
                elif origin < len(taken):
                    targets[site] = Target(tables.fleet.idle[tables.kinds[origin]][taken[origin]])
                    taken[origin] += 1
                else:
                    targets[site] = Target(None, tables.offer_keys[origin - len(taken)], bool(licensed))
            devices = [device for device in range(MAX_GPUS) if gpus >> device & 1] if gpus else []
            targets[site].work.append((kind, devices))
        return list(targets.values())

    def explain(self, specs: Sequence[Spec], surveys: Array) -> Iterator[Json]:
        """Records of what each rule removed and of the best places, a row for each class."""
        for start in range(0, len(specs), 500):
            part = surveys[start : start + 500]
            hosts, offers, terms = part["hosts"], part["offers"], part["terms"]
            rules = np.flatnonzero((hosts + offers).any(axis=0))
            parts = np.flatnonzero(terms.any(axis=(0, 1)))
            yield {
                "type": "survey",
                "classes": [spec.key[:CLASS_KEY_LENGTH] for spec in specs[start : start + 500]],
                "rules": [TALLY_NAMES[rule] for rule in rules.tolist()],
                "hosts": hosts.take(rules, axis=1).tolist(),
                "offers": offers.take(rules, axis=1).tolist(),
                "places": [
                    [self._name(place) for place in best if place != -1] for best in part["best"].tolist()
                ],
                "terms": [TERM_NAMES[term] for term in parts.tolist()],
                "costs": terms.take(parts, axis=2).tolist(),
            }

    def _name(self, place: int) -> str:
        tables = self.tables
        if place >= 0:
            return tables.fleet.hosts[place].name
        if -2 - place < len(tables.kinds):
            return tables.fleet.idle[tables.kinds[-2 - place]][0].name
        return "|".join(tables.offer_keys[-2 - place - len(tables.kinds)])

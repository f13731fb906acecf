"""Puts lines of waiting work to the solver, within their tenants' quotas and budgets."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from hcrs_streams.engine.gate import Gate
from hcrs_streams.engine.lines import PATIENT as PATIENT_LINE
from hcrs_streams.engine.lines import URGENT
from hcrs_streams.engine.round import Round
from hcrs_streams.engine.state import State
from hcrs_streams.events.codec import Spec
from hcrs_streams.events.models import CPU, STORAGE
from hcrs_streams.events.quantities import MICRO, MILLI
from hcrs_streams.events.reasons import Rule
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import OWNED, Workload, lease_end
from hcrs_streams.solver import tuning
from hcrs_streams.solver.layout import OWNED_ONLY, PATIENT, UNAPPROVED, Array, Problem
from hcrs_streams.solver.solver import Solver

# Work that can wait rents early if the rent falls to this part of what it was.
BARGAIN = 0.9


class Allowances:
    """What tenants' quotas and token budgets hold, as a batch is drawn up."""

    def __init__(self, state: State) -> None:
        self.world = state.world
        self._promised: dict[str, list[int]] = defaultdict(lambda: [0] * 5)

    def take(self, spec: Spec, wanted: int) -> tuple[int, Rule]:
        """How many of those wanted may start, and the rule that stops the rest."""
        if not self.world.facts(spec).has_allowance:
            return wanted, Rule.QUOTA
        promised = self._promised[spec.tenant]
        count, rule = checks.allowance(self.world, spec, promised)
        count = min(count, wanted)
        for n, amount in enumerate((*spec.need, spec.terms.tokens or 0)):
            promised[n] += count * amount
        return count, rule


class Asker:
    def __init__(self, state: State) -> None:
        self.state, self.gate = state, Gate(state.world)
        # The line for which an operator has just approved renting.
        self._approved: str | None = None
        # Whether this round has work that was interrupted, which is what the owned buffer is for.
        self.is_recovering = False

    @contextmanager
    def approving(self, line: str) -> Iterator[None]:
        self._approved = line
        try:
            yield
        finally:
            self._approved = None

    @cached_property
    def solver(self) -> Solver:
        return Solver(self.state.world, self.state.history)

    def is_patient(self, line: str) -> bool:
        """Under a quota or a budget, work that waited for the last moment might then not all be allowed."""
        if not line.endswith(PATIENT_LINE) or (head := self.state.queue.head(line)).wake_ms is None:
            return False
        return not (self.state.world.facts(head.spec).has_allowance or head.spec.named)

    def pose(
        self, lines: Sequence[str], counts: Sequence[int], owned_only: Collection[str] = ()
    ) -> tuple[list[Spec], Problem]:
        state = self.state
        specs = [state.queue.head(line).spec for line in lines]
        problem = self.solver.pose(state.now_ms, state.outlook, specs, counts)
        is_advisory = "purchases" in state.world.policy.advisory
        if state.movable_running and "moves" not in state.world.policy.advisory:
            self._shorten_stays(problem, [state.queue.head(line) for line in lines])
        for row, line in enumerate(lines):
            if is_advisory and line != self._approved:
                problem.classes[row]["renting"] = UNAPPROVED
            elif line in owned_only:
                problem.classes[row]["renting"] = OWNED_ONLY
            elif self.is_patient(line):
                problem.classes[row]["renting"] = PATIENT
                problem.classes[row]["bargain"] = BARGAIN * state.queue.head(line).cost / MICRO
        if state.world.accounts:
            self._cap_by_budget(problem, specs, counts)
        if not self.is_recovering and self.takes_buffer(
            sum(n * spec.need[CPU] for n, spec in zip(counts, specs, strict=True))
        ):
            problem = self.solver.as_last_resort(problem, OWNED, list(range(len(lines))))
        if rows := [row for row, line in enumerate(lines) if URGENT in line]:
            problem = self.solver.as_last_resort(problem, "spot", rows)
        return specs, problem

    def _shorten_stays(self, problem: Problem, work: list[Workload]) -> None:
        """Work that is cheap to move is placed for the near future alone."""
        rows = [n for n, w in enumerate(work) if checks.is_movable(w) and not w.spec.need[STORAGE]]
        if rows and self.state.world.policy.rebalance.max_moving:
            hours = problem.classes["hours"]
            hours[rows] = np.minimum(hours[rows], tuning.STAY_HOURS)

    def takes_buffer(self, cpu: int) -> bool:
        """Whether so much work would leave less owned room than spot is expected to lose within the hour."""
        world = self.state.world
        if not (world.hears_instances and world.policy.spot.buffer):
            return False
        spot = ((key, hosts) for key, hosts in world.rented.items() if key[3] == "spot")
        losses = (
            len(hosts)
            * next(iter(hosts.values())).capacity[CPU]
            * world.pools.expected_loss(key, self.state.now_ms)
            for key, hosts in spot
        )
        buffer = sum(losses) // MICRO // MILLI * MILLI
        return bool(buffer) and self.solver.owned_room() - cpu < buffer

    def _cap_by_budget(self, problem: Problem, specs: list[Spec], counts: Sequence[int]) -> None:
        """What is left of a budget becomes an hourly rate, at which the whole batch stays within it."""
        world, now_ms = self.state.world, self.state.now_ms
        for tenant in {spec.tenant for spec in specs} & world.accounts.keys():
            rows = [row for row, spec in enumerate(specs) if spec.tenant == tenant]
            spans = [(counts[row], now_ms, lease_end(specs[row], now_ms)) for row in rows]
            budget = world.tenant(tenant).budget
            if budget and (most := world.accounts[tenant].ceiling(budget, spans)) is not None:
                problem.classes["budget"][rows] = float(most)

    @contextmanager
    def explained(self, round_: Round, specs: Sequence[Spec], surveys: Array) -> Iterator[None]:
        """Record the survey ahead of the decisions made inside, if there are any."""
        start, records = len(round_.records), list(self.solver.explain(specs, surveys))
        yield
        if len(round_.records) > start:
            round_.records[start:start] = records
